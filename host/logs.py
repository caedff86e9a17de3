"""Reads the logs that both drivers write, and deletes the old logs of removed attempts."""

import contextlib
import itertools
import os
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import BinaryIO

from ..schemas.messages.relay import Stream
from .containers.log_parts import HARD_LINK_NAME
from .driver import LOG_NAME
from .folder import remove_tree

KEEP_SECONDS = 7 * 86400
KEEP_BYTES = 1024**3
_BLOCK = 128 * 1024
_STREAMS: dict[bytes, Stream] = {b"stdout": "stdout", b"stderr": "stderr"}

Piece = tuple[Stream, bytes]


def parse(line: bytes) -> Piece | None:
    """Parses one record, given without its newline. Returns None if it is damaged."""
    fields = line.split(b" ", 3)
    if len(fields) < 4 or fields[1] not in _STREAMS:
        return None
    return _STREAMS[fields[1]], fields[3] + (b"\n" if fields[2] == b"F" else b"")


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yields each line with its offset, starting from the end of the file."""
    position = file.seek(0, os.SEEK_END)
    rest = b""
    while position:
        size = min(_BLOCK, position)
        position = file.seek(position - size)
        block = file.read(size) + rest
        offset = position + len(block) + 1
        rest, *lines = block.split(b"\n")
        for line in reversed(lines):
            offset -= len(line) + 1
            yield offset, line
    yield 0, rest


class LogReader:
    """Keeps the log's files open, so that a rotation cannot make it repeat or skip output."""

    def __init__(self, folder: Path, stream: Stream | None = None) -> None:
        self._folder = folder
        self._stream = stream
        self._files: list[BinaryIO] = []  # The oldest first.
        self._rest = b""
        self._open_newer()

    def _open_newer(self) -> bool:
        known = {os.fstat(file.fileno()).st_ino for file in self._files}
        newer: dict[int, BinaryIO] = {}
        newest = (LOG_NAME, HARD_LINK_NAME)
        for name in itertools.chain(newest, (f"{LOG_NAME}.{age}" for age in itertools.count(1))):
            try:
                file = (self._folder / name).open("rb")
            except FileNotFoundError:
                if name not in newest:
                    break
                continue
            inode = os.fstat(file.fileno()).st_ino
            if inode in known:
                file.close()
                break
            if newer.setdefault(inode, file) is not file:  # It was rotated during this loop.
                file.close()
        self._files += reversed(newer.values())
        return bool(newer)

    def _parse_if_wanted(self, line: bytes) -> Piece | None:
        piece = parse(line)
        return piece if piece and self._stream in (None, piece[0]) else None

    def skip_to_last(self, count: int) -> None:
        """Skips all but the last `count` lines. An unfinished last line counts as a line."""
        lines = 0
        for place in reversed(range(len(self._files))):
            file = self._files[place]
            for offset, line in _lines_backwards(file):
                piece = self._parse_if_wanted(line)
                lines += bool(piece and (piece[1].endswith(b"\n") or not lines))
                if lines > count:
                    file.seek(offset + len(line) + 1)
                    for older in self._files[:place]:
                        older.close()
                    del self._files[:place]
                    return
            file.seek(0)

    def read(self) -> list[Piece]:
        """Returns the next pieces of output, or an empty list at the current end of the log."""
        while self._files or self._open_newer():
            file = self._files[0]
            if block := file.read(_BLOCK):
                *lines, self._rest = (self._rest + block).split(b"\n")
                if pieces := [piece for piece in map(self._parse_if_wanted, lines) if piece]:
                    return pieces
            elif len(self._files) > 1:
                self._files.pop(0).close()
                self._rest = b""
            elif os.fstat(file.fileno()).st_size < file.tell():  # Truncated in place.
                file.seek(0)
                self._rest = b""
            elif not self._open_newer():
                break
        return []

    def close(self) -> None:
        for file in self._files:
            file.close()


def collect_logs(
    logs: Path, live: Container[str], seconds: float = KEEP_SECONDS, size: int = KEEP_BYTES
) -> None:
    """Deletes the oldest logs beyond the age and size limits, except those named in `live`."""
    found = []
    for folder in logs.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if folder.name not in live:
                stats = [path.stat() for path in (folder, *folder.iterdir())]
                newest = max(stat.st_mtime for stat in stats)
                found.append((newest, sum(stat.st_size for stat in stats), folder))
    for newest, used, folder in sorted(found, reverse=True):
        size -= used
        if size < 0 or time.time() - newest > seconds:
            remove_tree(folder)
