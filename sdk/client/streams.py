"""A two-way stream to a command in a task. A thread of its own keeps the connection alive."""

import asyncio
import contextlib
import ssl
import threading
import urllib.request
from collections.abc import Coroutine, Iterator
from typing import Any, Self, TypeVar

import aiohttp
import yarl

from ...formats.stream import MAX_FRAME_BYTES, STDERR, STDIN, TIMEOUTS, StreamEnd
from ...schemas.addresses import is_loopback
from ...schemas.errors import Refusal, Unavailable
from ...schemas.messages.relay import Stream
from ...schemas.messages.streams import CLIENT_PATH, Control, NoStream, StreamRequest, WindowSize
from .transport import Transport

Result = TypeVar("Result")

_CONNECT_SECONDS = 5.0
_REFUSALS = {kind.code: kind for kind in Refusal.__subclasses__()} | {NoStream.code: NoStream}


class TaskStream:
    """Use it in a `with` block. Leaving the block ends the command, if it still runs.

    Iterate over it for the output. Each side waits while the other is behind, so a command that
    prints while it reads needs one thread that writes and another that iterates.
    """

    def __init__(self, transport: Transport, request: StreamRequest) -> None:
        # Set when the iteration has ended.
        self.exit_code: int | None = None
        self._task = request.task
        self._last: Control | None = None
        self._closed = False
        self._closing = threading.RLock()
        self._resources = contextlib.AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._call(self._open(transport, request))
        except BaseException:
            self.close()
            raise

    def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        with self._closing:
            if self._closed:
                work.close()
                raise Unavailable("the stream is closed")
            result = asyncio.run_coroutine_threadsafe(work, self._loop)
        return result.result()

    async def _open(self, transport: Transport, request: StreamRequest) -> None:
        socket = await self._connect(transport.urls, transport.token, transport.tls)
        self._resources.push_async_callback(socket.close)
        self._end = StreamEnd(socket)
        await socket.send_str(request.model_dump_json())
        connected = asyncio.Event()
        self._reading = asyncio.create_task(self._read_controls(connected))
        self._reading.add_done_callback(lambda _: connected.set())
        await connected.wait()
        if self._reading.done() and not self._is_connected:
            self._finish()

    async def _connect(
        self, urls: list[str], token: str, tls: ssl.SSLContext
    ) -> aiohttp.ClientWebSocketResponse:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls),
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS, sock_read=30),
        )
        await self._resources.enter_async_context(session)
        failures, answered = [], False
        for url in urls:
            try:
                return await session.ws_connect(
                    url + CLIENT_PATH,
                    timeout=TIMEOUTS,
                    max_msg_size=MAX_FRAME_BYTES,
                    proxy=_proxy_for(url),
                )
            except aiohttp.ClientResponseError as error:
                answered = True
                failures.append(
                    f"{url} answered {error.status} and opened no WebSocket: "
                    "is it of release 0.1.0, or behind a proxy that does not pass them on?"
                )
            except (aiohttp.ClientError, OSError) as error:
                failures.append(f"cannot reach {url}: {str(error) or type(error).__name__}")
        raise (NoStream if answered else Unavailable)("; ".join(failures))

    async def _read_controls(self, connected: asyncio.Event) -> None:
        self._is_connected = False
        async with contextlib.aclosing(self._end.controls()) as controls:
            async for control in controls:
                if control.connected:
                    self._is_connected = True
                    connected.set()
                if control.error is not None or control.exit_code is not None:
                    self._last = control
                    return

    def _finish(self) -> None:
        last = self._last
        if last is None:
            raise Unavailable("the connection to the server broke")
        if last.error is not None:
            about = f"task {self._task}: " if last.code in (Refusal.code, NoStream.code) else ""
            raise _REFUSALS.get(last.code, Refusal)(about + last.error)
        self.exit_code = last.exit_code

    def __iter__(self) -> Iterator[tuple[Stream, bytes]]:
        """Yields output until the command exits. Raises `Refusal` if it did not run to its end."""
        while frame := self._call(self._end.read()):
            yield "stderr" if frame[0] == STDERR else "stdout", frame[1]
        self._finish()

    def write(self, data: bytes) -> bool:
        """Sends input. Returns False if the command has ended."""
        return self._call(self._end.write(STDIN, data))

    def close_input(self) -> None:
        self._call(self._end.send(Control(end_of_input=True)))

    def resize(self, rows: int, columns: int) -> None:
        """It does not wait, so a signal handler may call it."""
        control = Control(resize=WindowSize(rows=rows, columns=columns))
        if not self._closed:
            asyncio.run_coroutine_threadsafe(self._end.send(control), self._loop)

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._resources.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _proxy_for(url: str) -> str | None:
    """The proxy that the client's other requests use."""
    address = yarl.URL(url)
    host = address.host or ""
    if is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    proxies = urllib.request.getproxies()
    return proxies.get(address.scheme) or proxies.get("all")
