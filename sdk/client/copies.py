"""Copies files to and from a task, as an archive over a stream."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from ...formats.archive import CopyError, name_of, pack, unpack
from ...formats.stream import CHUNK_BYTES
from ...schemas.errors import Refusal
from .streams import TaskStream

# The last of a copy's messages are kept, up to this many bytes.
_MOST_MESSAGES = 64 * 1024


class _Ended(Exception):
    """The task's side has ended, and its output says why."""


class _Transfer(io.RawIOBase):
    """A stream as a file. Writing sends input, and reading takes standard output."""

    def __init__(self, stream: TaskStream) -> None:
        self._stream, self._output = stream, self._read_output(stream)
        self._unread = self._messages = b""

    def _read_output(self, stream: TaskStream) -> Iterator[bytes]:
        for source, data in stream:
            if source == "stdout":
                yield data
            else:
                self._messages = (self._messages + data)[-_MOST_MESSAGES:]

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or next(self._output, b"")
        if not self._unread:
            self.finish()
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def write(self, data: Any) -> int:
        if not self._stream.write(bytes(data)):
            raise _Ended
        return len(data)

    def finish(self) -> list[str]:
        """Waits for the task's side. Raises its error, or returns its warnings."""
        for _ in self._output:
            pass
        messages = self._messages.decode(errors="replace").splitlines()
        if self._stream.exit_code != 0:
            cause = messages[-1] if messages else f"the copy ended with {self._stream.exit_code}"
            raise Refusal(f"in the task: {cause}")
        return messages


def upload(stream: TaskStream, source: str) -> list[str]:
    transfer, warnings = _Transfer(stream), list[str]()
    buffered = io.BufferedWriter(transfer, CHUNK_BYTES)
    try:
        with contextlib.suppress(_Ended):
            pack(source, buffered, warnings.append)
    except CopyError as error:
        raise Refusal(str(error)) from None
    finally:
        # After a failure, what is left in the buffer must not be sent.
        transfer.close()
    stream.close_input()
    return warnings + transfer.finish()


def download(stream: TaskStream, source: str, destination: str) -> list[str]:
    transfer = _Transfer(stream)
    # A link that the user names is followed, unlike those inside the copy.
    resolved = os.path.realpath(destination) if os.path.islink(destination) else destination
    try:
        unpack(io.BufferedReader(transfer, CHUNK_BYTES), resolved, name_of(source))
    except CopyError as error:
        raise Refusal(str(error)) from None
    return transfer.finish()
