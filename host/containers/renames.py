"""Notices at once when a file is renamed in a folder, with inotify."""

import asyncio
import contextlib
import ctypes
import os
import struct
from collections.abc import Callable
from pathlib import Path

_IN_MOVED_TO = 0x80
# The watch, the kind of event, a cookie, and the length of the name that follows.
_EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None)


class RenameWatcher:
    """Uses one inotify instance for all folders, because a user may have only 128 by default.

    If the kernel refuses an instance or a watch, there are no callbacks. So callers must poll too.
    """

    def __init__(self) -> None:
        self._inotify = -1
        self._watches: dict[Path, int] = {}
        self._callbacks: dict[int, Callable[[], None]] = {}

    def watch(self, folder: Path, callback: Callable[[], None]) -> None:
        if self._inotify < 0:
            self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._inotify < 0:
                return
            asyncio.get_running_loop().add_reader(self._inotify, self._dispatch)
        watch = _libc.inotify_add_watch(self._inotify, bytes(folder), _IN_MOVED_TO)
        if watch >= 0:
            self._watches[folder], self._callbacks[watch] = watch, callback

    def forget(self, folder: Path) -> None:
        if folder in self._watches:
            watch = self._watches.pop(folder)
            del self._callbacks[watch]
            _libc.inotify_rm_watch(self._inotify, watch)
        if self._inotify >= 0 and not self._watches:
            asyncio.get_running_loop().remove_reader(self._inotify)
            os.close(self._inotify)
            self._inotify = -1

    def _dispatch(self) -> None:
        with contextlib.suppress(BlockingIOError):
            events, position = os.read(self._inotify, 65536), 0
            while position < len(events):
                watch, _, _, name_length = _EVENT.unpack_from(events, position)
                position += _EVENT.size + name_length
                if callback := self._callbacks.get(watch):
                    callback()
