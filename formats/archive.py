"""Packs a file or a folder into a tar stream, and unpacks one, for `tw cp`.

The first member is the file or folder itself, and is named `.`. The receiver alone chooses where
it goes. Only the path that the user gave is resolved, by `open_path`. Below it, each step is taken
from an open folder and follows no symbolic link, so neither a hostile archive nor a task that
changes its files meanwhile can lead a copy elsewhere.

The agent runs this without site-packages, so it imports only the standard library.
"""

import contextlib
import os
import secrets
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator
from typing import IO

# Like `os.open`.
OpenPath = Callable[[str, int], int]

_BUFFER_BYTES = 128 * 1024
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_TO_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
_SUBFOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class CopyError(Exception):
    """Its text names the file and the cause."""


@contextlib.contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, tarfile.TarError) as error:
        raise CopyError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def name_of(source: str) -> str:
    """The name of its copy inside a folder. As for `cp`, `FOLDER/.` means the contents."""
    name = os.path.basename(source.rstrip("/"))
    return "." if name in ("", "..") else name


def pack(
    source: str, into: IO[bytes], warn: Callable[[str], None], open_path: OpenPath = os.open
) -> None:
    """Devices, sockets and named pipes in a folder are left out, each with a warning."""

    def add(descriptor: int, name: str, shown: str) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISDIR(status.st_mode):
            with open(descriptor, "rb", closefd=False) as file:
                return write(name, status, tarfile.REGTYPE, file)
        write(name, status, tarfile.DIRTYPE)
        for child in sorted(os.listdir(descriptor)):
            with _about(path := os.path.join(shown, child)):
                add_child(descriptor, child, f"{name}/{child}", path)
        return None

    def add_child(folder: int, child: str, name: str, shown: str) -> None:
        try:
            status = os.lstat(child, dir_fd=folder)
            if stat.S_ISLNK(status.st_mode):
                write(name, status, tarfile.SYMTYPE, target=os.readlink(child, dir_fd=folder))
            elif _can_be_copied(status):
                with _closing(os.open(child, _TO_READ | os.O_NOFOLLOW, dir_fd=folder)) as opened:
                    add(opened, name, shown)
            else:
                warn(f"{shown} was left out: it is not a file, a folder or a link")
        except FileNotFoundError:
            warn(f"{shown} was left out: it was deleted during the copy")

    def write(
        name: str,
        status: os.stat_result,
        kind: bytes,
        file: IO[bytes] | None = None,
        target: str = "",
    ) -> None:
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.size = kind, target, status.st_size if file else 0
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        into.write(member.tobuf(tarfile.GNU_FORMAT, "utf-8"))
        left = member.size
        while file and left:
            if not (data := file.read(min(left, _BUFFER_BYTES))):
                raise OSError("it became shorter during the copy")
            into.write(data)
            left -= len(data)
        into.write(bytes(-member.size % tarfile.BLOCKSIZE))

    with _about(source):
        with _closing(open_path(source, getattr(os, "O_PATH", _TO_READ))) as found:
            if not _can_be_copied(os.fstat(found)):
                raise OSError("it is not a file or a folder")
        with _closing(open_path(source, _TO_READ)) as opened:
            add(opened, ".", source)
        into.write(bytes(2 * tarfile.BLOCKSIZE))
        into.flush()


def _can_be_copied(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)


def unpack(archive: IO[bytes], destination: str, name: str, open_path: OpenPath = os.open) -> None:
    """The copy is `destination/name` if `destination` is a folder, and else `destination`.

    Folders are merged. A file is replaced only once all of its new content has arrived.
    """
    with _about(destination), tarfile.open(fileobj=archive, mode="r|", encoding="utf-8") as tar:
        member, shown = tar.next(), destination
        try:
            top, shown = open_path(destination, os.O_DIRECTORY), os.path.join(destination, name)
        except (FileNotFoundError, NotADirectoryError):
            if destination.endswith("/") and not (member and member.isdir()):
                raise
            parent, name = os.path.split(destination.rstrip("/"))
            top = open_path(parent or ".", os.O_DIRECTORY)
        with _closing(top):
            while member:
                first, *steps = member.name.split("/")
                if first != "." or {"", ".", ".."} & set(steps):
                    raise CopyError(f"the archive has a member outside the copy: {member.name!r}")
                *folders, last = name, *steps
                with _about(os.path.join(shown, *steps)), contextlib.ExitStack() as opened:
                    folder = top
                    for step in folders:
                        folder = os.open(step, _SUBFOLDER, dir_fd=folder)
                        opened.callback(os.close, folder)
                    _create(member, tar, folder, last)
                # It would otherwise remember every member.
                tar.members.clear()  # type: ignore[attr-defined]
                member = tar.next()


def _create(member: tarfile.TarInfo, tar: tarfile.TarFile, folder: int, name: str) -> None:
    kinds = {
        tarfile.REGTYPE: (stat.S_IFREG, "a file"),
        tarfile.DIRTYPE: (stat.S_IFDIR, "a folder"),
        tarfile.SYMTYPE: (stat.S_IFLNK, "a link"),
    }
    if member.type not in kinds:
        raise OSError("it is not a file, a folder or a link")
    kind, called = kinds[member.type]
    with contextlib.suppress(FileNotFoundError):
        if stat.S_IFMT(os.lstat(name, dir_fd=folder).st_mode) != kind:
            raise OSError(f"it exists, and is not {called}")
        if member.isdir():
            return
    if member.isdir():
        os.mkdir(name, 0o700, dir_fd=folder)
        with _closing(os.open(name, _SUBFOLDER, dir_fd=folder)) as made:
            os.fchmod(made, member.mode & 0o777 | 0o700)
        return
    unfinished = f".tw-cp-{secrets.token_hex(8)}"
    try:
        if member.issym():
            os.symlink(member.linkname, unfinished, dir_fd=folder)
        else:
            flags, content = os.O_WRONLY | os.O_CREAT | os.O_EXCL, tar.extractfile(member)
            assert content
            with open(os.open(unfinished, flags, 0o600, dir_fd=folder), "wb") as file:
                shutil.copyfileobj(content, file, _BUFFER_BYTES)
                file.flush()
                os.fchmod(file.fileno(), member.mode & 0o777)
                os.utime(file.fileno(), (member.mtime, member.mtime))
        os.rename(unfinished, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(unfinished, dir_fd=folder)
        raise
