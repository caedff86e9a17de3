"""Makes, limits, measures and deletes the folders of volumes.

A slot's volumes are folders in one parent, called their set. On btrfs each is a subvolume, and on
XFS a project, so that the filesystem can enforce its size. No volume's name begins with a dot.
"""

import asyncio
import contextlib
import logging
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..containers.mounts import is_subvolume, on_btrfs, on_xfs
from ..containers.tools import ToolError, run_tool
from ..driver import VolumeMount
from ..errors import SetupError
from ..files import flush_folder, make_folder, remove_tree

log = logging.getLogger(__name__)

# Marks a set that is being filled. The start of a task removes it, and nothing fills the set again.
_UNUSED = ".unused"
# The folders in a set that hold snapshots: for a backup, and at either end of a move.
BACKED_UP, SENT, RECEIVED = ".snapshots", ".sent", ".received"
# For commands whose time depends on the amount of data.
NO_LIMIT = 30 * 86400.0


def volumes_in(volume_set: Path) -> list[Path]:
    return sorted(volume_set.glob("[!.]*"))


def is_unused(volume_set: Path) -> bool:
    # The mark is made just after the folder, and before anything else in it.
    return (volume_set / _UNUSED).exists() or not any(volume_set.glob("*"))


async def begin_filling(volume_set: Path, names: Iterable[str]) -> None:
    if not is_unused(volume_set):
        raise SetupError("a task has used the copy that was to be filled, so it is left as it is")
    make_folder(volume_set, 0o700)
    (volume_set / _UNUSED).touch()
    for name in names:
        await _make(volume_set / name)


async def provide(volumes: Sequence[VolumeMount]) -> None:
    """Makes a task's volumes if they are missing, and applies their sizes."""
    for volume in volumes:
        make_folder(volume.source.parent, 0o700)
        await _make(volume.source)
        try:
            await _limit(volume.source, volume.size)
        except ToolError as error:
            log.warning("cannot limit the size of %s: %s", volume.source, error)
    if volumes and (mark := volumes[0].source.with_name(_UNUSED)).exists():
        mark.unlink()
        await asyncio.to_thread(flush_folder, mark.parent)


async def _make(volume: Path) -> None:
    if volume.exists():
        return
    # If the filesystem cannot limit it, the volume is a plain folder whose use is only reported.
    with contextlib.suppress(ToolError):
        if on_btrfs(volume.parent):
            await run_tool("btrfs", "subvolume", "create", volume)
            volume.chmod(0o755)
        elif on_xfs(volume.parent):
            volume.mkdir(0o755)
            volume.chmod(0o755)
            await run_tool("xfs_io", "-c", f"chproj {_project(volume)}", "-c", "chattr +P", volume)
    make_folder(volume, 0o755)


def _project(volume: Path) -> int:
    """Above the small numbers that operators give their own projects."""
    return zlib.crc32(os.fsencode(volume.relative_to(volume.parents[1]))) % 2**30 + 2**30


async def _limit(volume: Path, size: int) -> None:
    """A volume that is larger already gets no lower limit, which would fail all of its writes."""
    if is_subvolume(volume):
        if size:
            await run_tool("btrfs", "quota", "enable", volume)
            await run_tool("btrfs", "quota", "rescan", "-W", volume)
        used, limit = await _qgroup(volume, "--sync") or (0, 0)
        if size != limit and (not size or used <= size):
            await run_tool("btrfs", "qgroup", "limit", str(size or "none"), volume)
    elif on_xfs(volume):
        mount_point = next(path for path in volume.parents if path.is_mount())
        project = _project(volume)

        async def quota(command: str) -> bytes:
            return await run_tool("xfs_quota", "-x", "-c", command, mount_point)

        row = (await quota(f"quota -p -b -N -v {project}")).split()
        if row and (not size or int(row[1]) * 1024 <= size):
            await quota(f"limit -p bhard={size} {project}")


async def _qgroup(volume: Path, *options: str) -> tuple[int, int] | None:
    """The subvolume's use and its limit, which is 0 if it has none. None if quotas are off."""
    try:
        table = await run_tool("btrfs", "qgroup", "show", "-r", "-f", "--raw", *options, volume)
    except ToolError:
        return None
    rows = (line.split() for line in table.splitlines() if line.startswith(b"0/"))
    return next(((int(row[1]), 0 if row[3] == b"none" else int(row[3])) for row in rows), None)


async def measure(volume: Path) -> tuple[int, bool]:
    """The bytes that it uses, and whether the filesystem limits them."""
    if is_subvolume(volume) and (found := await _qgroup(volume)):
        return found[0], found[1] > 0
    own, whole = os.statvfs(volume), os.statvfs(volume.parent)
    if on_xfs(volume) and own.f_blocks != whole.f_blocks:
        # XFS shows a project that has a limit as a filesystem of that size.
        return (own.f_blocks - own.f_bfree) * own.f_frsize, True
    # `du` fails if a file vanishes meanwhile, but it still prints the sum.
    script = 'du --summarize --block-size=1 -- "$0" || true'
    output = await run_tool("sh", "-c", script, volume, timeout=NO_LIMIT)
    return int(output.partition(b"\t")[0] or 0), False


async def flush(path: Path) -> None:
    """Writes everything on the path's filesystem to its disk."""
    await run_tool("sync", "--file-system", path, timeout=NO_LIMIT)


async def delete(folder: Path) -> None:
    """Deletes a set, or a folder of snapshots."""
    for snapshots in filter(Path.exists, (folder / name for name in (BACKED_UP, SENT, RECEIVED))):
        await delete(snapshots)
    for volume in volumes_in(folder):
        await delete_volume(volume)
    await asyncio.to_thread(remove_tree, folder)


async def delete_volume(volume: Path) -> None:
    if is_subvolume(volume):
        # This is quick, but fails if the task has made subvolumes of its own inside.
        with contextlib.suppress(ToolError):
            await run_tool("btrfs", "subvolume", "delete", volume)
    await asyncio.to_thread(remove_tree, volume)
