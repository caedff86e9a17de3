"""The program that reads or writes a task's files for `tw cp`. The image needs no tar or shell.

It runs on the host, with the user, groups and capabilities of the task. For a container, the kernel
resolves the path inside the container's root and mounts. The program never changes its own root,
so it cannot be made to load a library or a module from the image.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import struct
import sys
from typing import Any

from ..formats.archive import CopyError, OpenPath, pack, unpack
from .monitor import process_fields

# An archive's header says how much memory its reader must take for a long name.
_MOST_MEMORY = 1024**3
_START_TIME = 19
_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _become(uid: int, gid: int, groups: list[int]) -> None:
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)


def _keep_capabilities(mask: int) -> None:
    low, high = mask & 0xFFFFFFFF, mask >> 32
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _checked(_libc.capset(header, struct.pack("6I", low, low, 0, high, high, 0)))


def _enter_container(pid: int, started: int, bundle: str) -> OpenPath:
    with open(f"{bundle}/config.json", "rb") as config:
        process = json.load(config)["process"]
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    with open(f"/proc/{pid}/status", "rb") as status:
        capabilities = int(status.read().rpartition(b"\nCapBnd:")[2].split()[0], 16)
    # Another process may have been given the pid.
    if process_fields(pid)[_START_TIME : _START_TIME + 1] != [b"%d" % started]:
        raise CopyError("the task is not running")
    user = process["user"]
    _become(user["uid"], user["gid"], user["additionalGids"])
    if user["uid"] == 0:
        _keep_capabilities(capabilities)

    def open_path(path: str, flags: int) -> int:
        how = struct.pack("QQQ", flags, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
        whole = os.fsencode(os.path.join(process["cwd"], path))
        while True:
            # The kernel asks for a retry if anything was renamed while it resolved a `..`.
            with contextlib.suppress(BlockingIOError):
                size = ctypes.c_size_t(len(how))
                return _checked(_libc.syscall(_SYS_OPENAT2, root, whole, how, size))

    return open_path


def _copy(request: dict[str, Any], access: dict[str, Any]) -> None:
    open_path: OpenPath = os.open
    if "bundle" in access:
        open_path = _enter_container(**access)
    else:
        if access["owner"]:
            _become(access["owner"][0], access["owner"][1], [])
        os.chdir(access["folder"])
    if request["kind"] == "upload":
        unpack(sys.stdin.buffer, request["path"], request["name"], open_path)
    else:
        pack(request["path"], sys.stdout.buffer, _say, open_path)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def main() -> None:
    """The last two arguments are JSON: a `Copy`, and the driver's `file_access`."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    # An exception, unlike the signal's default action, removes the unfinished file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        _copy(*map(json.loads, sys.argv[-2:]))
    except (CopyError, OSError, MemoryError, RecursionError) as error:
        _say(str(error) or "the archive needs too much memory")
        sys.exit(1)
