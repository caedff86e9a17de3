"""Short POSTs over a few kept connections, for simulated hosts.

A thousand of them send a thousand heartbeats a second, which through httpx takes two whole cores.
"""

import asyncio
import ssl
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

import httptools

from .link import IDLE_SECONDS

_CALLS_IN_FLIGHT = 16


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    last_used: float


class _Response:
    def __init__(self) -> None:
        self.body = b""
        self.complete = False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


class LightHttp:
    def __init__(self, trust: ssl.SSLContext) -> None:
        self._trust = trust
        self._turns = asyncio.Semaphore(_CALLS_IN_FLIGHT)
        self._idle: dict[str, list[_Connection]] = defaultdict(list)

    async def post(
        self, url: str, body: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, bytes]:
        target = urlsplit(url)
        fields = {**headers, "Host": target.netloc, "Content-Length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        response = _Response()
        parser = httptools.HttpResponseParser(response)  # type: ignore[arg-type,unused-ignore]
        async with self._turns, asyncio.timeout(timeout):
            reader, writer, _ = await self._connection(target)
            try:
                writer.write(f"POST {target.path} HTTP/1.1\r\n{head}\r\n".encode() + body)
                while not response.complete and (data := await reader.read(256 * 1024)):
                    parser.feed_data(data)
            except httptools.HttpParserError:
                raise ConnectionError("the answer is not HTTP") from None
            finally:
                if not response.complete:
                    writer.close()
        if not response.complete:
            raise ConnectionError("the server hung up")
        self._idle[target.netloc].append(_Connection(reader, writer, time.monotonic()))
        return parser.get_status_code(), response.body

    async def _connection(self, target: SplitResult) -> _Connection:
        idle = self._idle[target.netloc]
        while idle:
            kept = idle.pop()
            if time.monotonic() - kept.last_used < IDLE_SECONDS and not kept.reader.at_eof():
                return kept
            kept.writer.close()
        trust = self._trust if target.scheme == "https" else None
        port = target.port or (443 if trust else 80)
        return _Connection(*await asyncio.open_connection(target.hostname, port, ssl=trust), 0)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().writer.close()
