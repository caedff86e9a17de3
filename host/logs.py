"""Reads the logs that both drivers write, and deletes the old logs of removed attempts."""

import codecs
import contextlib
import itertools
import os
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from ..schemas.messages.relay import Stream
from ..schemas.task import Logs
from .containers.log_parts import HARD_LINK_NAME
from .driver import LOG_NAME
from .errors import SetupError
from .files import remove_tree
from .monitor import LogWriter

KEEP_SECONDS = 7 * 86400
KEEP_BYTES = 1024**3
_BLOCK = 128 * 1024
# A longer line is returned in several pieces.
_LONGEST_LINE = 1024**2
# How far back from a tail to look for the start of its first line. A record holds up to 8 KiB.
_RECORDS_PER_LINE = 256

# Output of one stream, or the text of a mark between two runs.
Source = Stream | Literal["mark"]
Piece = tuple[Source, bytes]
_SOURCES: dict[bytes, Source] = {b"stdout": "stdout", b"stderr": "stderr", b"mark": "mark"}


def parse(line: bytes) -> Piece | None:
    """Parses one record, given without its newline. Returns None if it is damaged."""
    fields = line.split(b" ", 3)
    if len(fields) < 4 or fields[1] not in _SOURCES:
        return None
    return _SOURCES[fields[1]], fields[3] + (b"\n" if fields[2] == b"F" else b"")


def mark_end_of_run(log_file: Path, limits: Logs, reason: str) -> None:
    """Call it only between two runs, while nothing else writes to the log."""
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    with contextlib.closing(LogWriter(str(log_file), limits.max_size, limits.max_files)) as log:
        log.partly_written = True  # The run's monitor may have been killed within a record.
        log.write(b"mark", f"{moment} {' '.join(reason.split())}\n".encode())


def _whole_characters(data: bytearray) -> int:
    """Returns the length of `data` without an unfinished UTF-8 character at its end."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    return len(data) - len(decoder.getstate()[0])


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
    """Returns a log's lines whole, even if records of the other stream lie between their parts.

    It keeps the log's files open, so that a rotation cannot make it repeat or skip output.
    """

    def __init__(self, folder: Path, stream: Stream | None = None) -> None:
        self._folder = folder
        self._stream = stream
        self._files: list[BinaryIO] = []  # The oldest first.
        self._rest = b""
        self._unfinished_lines: dict[Source, bytearray] = {}
        self._stop_at_mark = self._stopped = False
        self._open_newer()

    def _open_newer(self) -> bool:
        known = {os.fstat(file.fileno()).st_ino for file in self._files}
        newer: dict[int, BinaryIO] = {}
        rotated = (f"{LOG_NAME}.{age}" for age in itertools.count(1))
        missing = 0
        for name in itertools.chain((LOG_NAME, HARD_LINK_NAME), rotated):
            try:
                file = (self._folder / name).open("rb")
            except FileNotFoundError:
                # A rotation under way leaves a gap in the names, and the hard link may be absent.
                if (missing := missing + 1) > 3:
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
        return piece if piece and (piece[0] == "mark" or self._stream in (None, piece[0])) else None

    def _records_backwards(self) -> Iterator[tuple[BinaryIO, int, Piece]]:
        """Yields each record with its file and the offset at which it ends."""
        for file in reversed(self._files):
            # What follows the last newline is empty, or a record that is still being written.
            for offset, line in itertools.islice(_lines_backwards(file), 1, None):
                if piece := self._parse_if_wanted(line):
                    yield file, offset + len(line) + 1, piece

    def skip_to_last(self, count: int | None, previous: bool = False) -> None:
        """Skips all but the last `count` lines. An unfinished last line counts as a line.

        With `previous`, reads only from the run that ended at the last mark.
        """
        records = self._records_backwards()
        if previous and not any(source == "mark" for _, _, (source, _) in records):
            raise SetupError("its log holds no earlier run: that may have been rotated away")
        self._stop_at_mark = previous
        left = float("inf") if count is None else count
        counted: set[Source] = set()
        for record in records:
            source, data = record[2]
            if source == "mark":
                if previous or not left:
                    break
                counted.clear()
            elif data.endswith(b"\n") or source not in counted:
                if not left:
                    break
                left -= 1
                counted.add(source)
        else:
            for file in self._files:
                file.seek(0)
            return
        self._restore_line_starts(counted, itertools.chain([record], records))
        first, offset, _ = record
        while self._files[0] is not first:
            self._files.pop(0).close()
        for file in self._files:
            file.seek(offset if file is first else 0)

    def _restore_line_starts(
        self, streams: set[Source], skipped: Iterator[tuple[BinaryIO, int, Piece]]
    ) -> None:
        """A line of the tail may begin before the other stream's last skipped line."""
        for _, _, (source, data) in itertools.islice(skipped, _RECORDS_PER_LINE):
            if source == "mark" or not streams:
                return
            if data.endswith(b"\n"):
                streams.discard(source)
            elif source in streams:
                self._unfinished_lines.setdefault(source, bytearray())[:0] = data

    def read(self) -> list[Piece]:
        """Returns the next pieces of output, or an empty list at the current end of the log."""
        while not self._stopped and (self._files or self._open_newer()):
            file = self._files[0]
            if block := file.read(_BLOCK):
                *lines, self._rest = (self._rest + block).split(b"\n")
                if pieces := list(self._join(lines)):
                    return pieces
            elif len(self._files) > 1:
                self._files.pop(0).close()
                self._rest = b""
            elif os.fstat(file.fileno()).st_size < file.tell():  # Truncated in place.
                file.seek(0)
                self._rest = b""
            elif not self._open_newer():
                break
        return self._take_unfinished()

    def _join(self, lines: list[bytes]) -> Iterator[Piece]:
        for source, data in filter(None, map(self._parse_if_wanted, lines)):
            if source == "mark":
                # The next run must not continue a line of this one.
                yield from ((stream, rest + b"\n") for stream, rest in self.finish())
                if self._stop_at_mark:
                    self._stopped = True
                    return
                yield source, data.removesuffix(b"\n")
            elif data.endswith(b"\n"):
                yield source, bytes(self._unfinished_lines.pop(source, b"")) + data
            else:
                line = self._unfinished_lines.setdefault(source, bytearray())
                line += data
                if len(line) > _LONGEST_LINE:
                    yield from self._take_unfinished()

    def _take_unfinished(self) -> list[Piece]:
        pieces = []
        for source, line in self._unfinished_lines.items():
            if length := _whole_characters(line):
                pieces.append((source, bytes(line[:length])))
                del line[:length]
        return pieces

    def finish(self) -> list[Piece]:
        """Returns what `read` is keeping back. Call it when the run can write nothing more."""
        lines, self._unfinished_lines = self._unfinished_lines, {}
        return [(source, bytes(line)) for source, line in lines.items()]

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
                stats = [path.stat() for path in (folder, *folder.rglob("*"))]
                newest = max(stat.st_mtime for stat in stats)
                found.append((newest, sum(stat.st_size for stat in stats), folder))
    for newest, used, folder in sorted(found, reverse=True):
        size -= used
        if size < 0 or time.time() - newest > seconds:
            remove_tree(folder)
