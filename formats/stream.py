"""One end of a stream. The SDK and the agent both use it; see `schemas/messages/streams.py`.

A text frame is a `Control`. A binary frame is data, after one byte that is 0 for standard input,
1 for standard output or 2 for standard error.

An end sends at most `WINDOW_BYTES` that the other has not reported as taken. So memory is bounded,
and each end can always read its socket: it sees a resize or a disconnection at once, even while
the reader of the data is stuck.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import aiohttp

from ..schemas.errors import Unavailable
from ..schemas.messages.streams import SILENCE_SECONDS, Control

STDIN, STDOUT, STDERR = range(3)
CHUNK_BYTES = 128 * 1024
WINDOW_BYTES = 16 * CHUNK_BYTES
# A request with the longest command line that Linux allows fits too.
MAX_FRAME_BYTES = 4 * 1024**2
TIMEOUTS = aiohttp.ClientWSTimeout(ws_receive=SILENCE_SECONDS, ws_close=5)


class StreamEnd:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._in_flight = self._unread = self._unreported = 0
        self._has_room = asyncio.Event()
        self._received: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._closed = False
        # Whether the client has ended its input, as opposed to having disconnected.
        self.input_is_complete = False

    async def controls(self) -> AsyncGenerator[Control, None]:
        """Reads the socket until it closes. The other methods work only while this runs."""
        try:
            with contextlib.suppress(TimeoutError, ConnectionError):
                async for frame in self._socket:
                    if frame.type == aiohttp.WSMsgType.BINARY:
                        self._keep(frame.data)
                    elif frame.type == aiohttp.WSMsgType.TEXT:
                        control = Control.model_validate_json(frame.data)
                        self._in_flight -= control.taken
                        self._has_room.set()
                        if control.end_of_input:
                            self.input_is_complete = True
                            self._received.put_nowait(None)
                        yield control
        finally:
            self._closed = True
            self._has_room.set()
            self._received.put_nowait(None)

    def _keep(self, frame: bytes) -> None:
        if len(frame) > 1:
            self._unread += len(frame) - 1
            if self._unread > WINDOW_BYTES:
                raise Unavailable("the other end of the stream sent more than it may")
            self._received.put_nowait(frame)

    async def read(self) -> tuple[int, bytes] | None:
        """The next data, with the number of its standard stream. None at the end."""
        frame = await self._received.get()
        if frame is None:
            self._received.put_nowait(None)
            return None
        self._unread -= len(frame) - 1
        self._unreported += len(frame) - 1
        if self._unreported >= WINDOW_BYTES // 4:
            taken, self._unreported = self._unreported, 0
            await self.send(Control(taken=taken))
        return frame[0], frame[1:]

    async def write(self, number: int, data: bytes) -> bool:
        """Waits until the other end has room. Returns False if the stream has closed."""
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            while self._in_flight + len(chunk) > WINDOW_BYTES and not self._closed:
                self._has_room.clear()
                await self._has_room.wait()
            if self._closed:
                return False
            self._in_flight += len(chunk)
            # `controls` notices a broken connection.
            with contextlib.suppress(ConnectionError):
                await self._socket.send_bytes(bytes([number]) + chunk)
        return not self._closed

    async def send(self, control: Control) -> None:
        with contextlib.suppress(ConnectionError):
            await self._socket.send_str(control.encode())
