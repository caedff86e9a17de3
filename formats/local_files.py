"""Reads the text of a file, or of all files in a folder, to put into a job."""

import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# What a file's path and mode add to a job, so that a folder of empty files has a limit too.
_OVERHEAD = 100


class Unreadable(Exception):
    """Says which file cannot be taken, and why."""


class LocalFile(NamedTuple):
    # Its path inside the folder that was read. Empty if the file itself was read.
    name: str
    text: str
    executable: bool

    def under(self, target: str) -> str:
        return f"{target.rstrip('/')}/{self.name}" if self.name else target


def read_local(path: Path, limit: int) -> list[LocalFile]:
    """The text is exact, with its line ends. `limit` is for the bytes of all files together."""
    found = []
    try:
        for file, mode in _walk(path):
            with file.open("rb") as opened:
                data = opened.read(max(limit, 0) + 1)
            if (limit := limit - len(data) - _OVERHEAD) < 0:
                raise Unreadable(f"{path} is too large for a job file: put it into an image")
            name = "" if file == path else file.relative_to(path).as_posix()
            found.append(LocalFile(name, _text(data, file), bool(mode & stat.S_IXUSR)))
    except OSError as error:
        raise Unreadable(f"{error.filename or path} cannot be read: {error.strerror}") from None
    return found


def _walk(path: Path) -> Iterator[tuple[Path, int]]:
    """Follows links. The kernel ends a loop of links with an error."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        for child in sorted(path.iterdir()):
            yield from _walk(child)
    elif stat.S_ISREG(mode):
        yield path, mode
    else:
        raise Unreadable(f"{path} is neither a file nor a folder")


def _text(data: bytes, file: Path) -> str:
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    raise Unreadable(f"{file} is not UTF-8 text: save it as that, or put it into an image")
