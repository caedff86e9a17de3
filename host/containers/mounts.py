"""Mounts and btrfs subvolumes in the agent's folder."""

import ctypes
import errno
import os
from pathlib import Path

from .tools import ToolError, run_tool

MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND = 2, 4, 32, 4096
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_BTRFS_MAGIC, _XFS_MAGIC = 0x9123683E, 0x58465342
_SUBVOLUME_INODE = 256

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: Path, kind: str, flags: int = 0, options: str = "") -> None:
    """Always mounts with nosuid and nodev."""
    names = (os.fsencode(text) for text in (source, target, kind))
    if _libc.mount(*names, ctypes.c_ulong(flags | MS_NOSUID | MS_NODEV), os.fsencode(options)):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot mount {kind}: {os.strerror(code)}", str(target))


def unmount(target: Path) -> None:
    """Does nothing if nothing is mounted there."""
    if not target.exists():
        return
    while _libc.umount2(os.fsencode(target), _MNT_DETACH | _UMOUNT_NOFOLLOW) == 0:
        pass
    code = ctypes.get_errno()
    if code not in (errno.EINVAL, errno.ENOENT):
        raise OSError(code, f"cannot unmount: {os.strerror(code)}", str(target))


def _is_on(path: Path, magic: int) -> bool:
    answer = (ctypes.c_long * 32)()
    return _libc.statfs(os.fsencode(path), answer) == 0 and answer[0] & 0xFFFFFFFF == magic


def on_btrfs(path: Path) -> bool:
    return _is_on(path, _BTRFS_MAGIC)


def on_xfs(path: Path) -> bool:
    return _is_on(path, _XFS_MAGIC)


def is_subvolume(path: Path) -> bool:
    return path.exists() and path.lstat().st_ino == _SUBVOLUME_INODE and on_btrfs(path)


async def remove_tree(path: Path) -> None:
    """Removes a folder or subvolume, whatever a task or an image has put in it."""
    if is_subvolume(path):
        # `btrfs subvolume delete` fails if the task has created subvolumes inside, but `rm` works.
        try:
            await run_tool("btrfs", "subvolume", "delete", path)
        except ToolError:
            await _remove(path)
    elif os.path.lexists(path):
        await _remove(path)


async def _remove(path: Path) -> None:
    # Unlike shutil.rmtree, `rm` copes with folders nested to any depth.
    await run_tool("rm", "-rf", "--", path, timeout=1800)
