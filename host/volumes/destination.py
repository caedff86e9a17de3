"""The destination's side of a move: it pulls the volumes, and verifies the last copy."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from ...schemas.messages.volumes import Instructions, WorkReply
from ..errors import SetupError
from . import snapshots, storage, tunnel
from .programs import Outcome, command_for, run_program

# With --fsync, a file that has its final name and time also has its contents after a power cut.
_OPTIONS = [
    "--archive",
    "--hard-links",
    "--acls",
    "--xattrs",
    "--sparse",
    "--numeric-ids",
    "--modify-window=-1",
    "--fsync",
    "--no-inc-recursive",
    "--exclude=/.*",
    "--no-motd",
    f"--timeout={tunnel.SILENCE}",
]
_PROGRESS = re.compile(rb"\s*([\d,]+)\s+(\d+)%")
# rsync's exit codes for files that vanished, or could not be read, while it ran.
_FILES_CHANGED = (23, 24)


async def pull(volume_set: Path, given: Instructions, progress: WorkReply) -> None:
    """One pass. The last one returns only once the copy equals its source and is on the disk."""
    await storage.begin_filling(volume_set, given.volumes)
    allowed = () if given.is_last else _FILES_CHANGED

    def note_progress(line: bytes) -> None:
        if others and (found := _PROGRESS.match(line)):
            progress.bytes = int(found[1].replace(b",", b""))
            progress.percent = min(int(found[2]), 100)

    sent = [n for n in given.volumes if await snapshots.receive(volume_set / n, given, progress)]
    if others := [name for name in given.volumes if name not in sent]:
        await asyncio.to_thread(_mark_as_changed, volume_set, await _changed_files(given, others))
    # In place, only the blocks that differ are written, and a large file needs no room twice.
    options = ["--delete-before", "--inplace", "--info=progress2"]
    # A snapshot lacks the subvolumes that a task has made, so the last pass covers every volume.
    options += [f"--exclude=/{name}" for name in sent if not given.is_last]
    (await _rsync(volume_set, given, *options, on_line=note_progress)).require(*allowed)
    if given.is_last:
        await _verify(volume_set, given)
    await storage.flush(volume_set)


def _mark_as_changed(volume_set: Path, names: list[bytes]) -> None:
    """Makes rsync compare these files' contents, since size and mtime miss some changes."""
    root = volume_set.resolve()
    for path in (root / os.fsdecode(name) for name in names):
        # What is a folder at the source may have been a link to anywhere at the pass before.
        if os.path.realpath(path) != str(path) or root not in path.parents or not path.is_file():
            continue
        if path.stat().st_nlink > 1:
            # Its names may be separate files by now, and a write in place would change them all.
            path.unlink()
        else:
            os.utime(path)


async def _verify(volume_set: Path, given: Instructions) -> None:
    differences: list[bytes] = []
    options = ("--dry-run", "--delete", "--itemize-changes")
    (await _rsync(volume_set, given, *options, on_line=differences.append)).require()
    # The set's own folder is not part of any volume.
    if first := next((line for line in differences if line[12:] != b"./"), None):
        raise SetupError(f"the copy differs from its source: {first.decode(errors='replace')}")


async def _changed_files(given: Instructions, volumes: list[str]) -> list[bytes]:
    reader, writer = await tunnel.connect(given, " ".join(["changes", *volumes]))
    with contextlib.closing(writer):
        listing = bytearray()
        while data := await tunnel.read(reader):
            listing += data
    *names, end = bytes(listing).split(b"\0")
    if end != tunnel.ACCEPTED:
        raise SetupError("the source could not list the files that have changed")
    return names


async def _rsync(
    volume_set: Path,
    given: Instructions,
    *options: str,
    on_line: Callable[[bytes], None] = lambda line: None,
) -> Outcome:
    """rsync has no TLS, so it connects to a port on loopback that leads into the tunnel."""
    source = await tunnel.connect(given, "rsync")

    async def forward(*local: *tunnel.Streams) -> None:
        server.close()
        await tunnel.join(local, source)

    server = await asyncio.start_server(forward, "127.0.0.1", 0, limit=tunnel.BUFFER)
    with contextlib.closing(server), contextlib.closing(source[1]):
        url = f"rsync://agent@127.0.0.1:{server.sockets[0].getsockname()[1]}/volumes/"
        rate = [f"--bwlimit={given.bytes_per_second}B"] if given.bytes_per_second else []
        argv = ["rsync", *_OPTIONS, *rate, *options, url, f"{volume_set}/"]
        # The daemon asks for the token too, since any process on this host can reach that port.
        env = {"RSYNC_PASSWORD": given.token, "RSYNC_PROXY": ""}
        return await run_program(command_for(argv, env), on_line)
