"""One HTTP connection, with the limits that uvicorn lacks: on time, and on a request's head."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..schemas.settings import Settings
from ..schemas.units import KIB, format_bytes, format_duration

MAX_HEAD_BYTES = 64 * KIB
# A request gets one more second for each this many bytes of its body.
SLOWEST_RATE = 16 * KIB
# Data is parsed in slices of this size, so that a long head is noticed within one read too.
_SLICE = 16 * KIB


class HttpConnection(HttpToolsProtocol):
    """It has a deadline whenever the server waits for the client, and none while it answers."""

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._is_receiving = self._is_upgraded = False
        # The bytes since the last end of a head, or piece of a body.
        self._head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self._settings.request_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE):
            if self._is_upgraded or self.transport.is_closing():
                return
            piece = data[start : start + _SLICE]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(
                    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                    f"the address and the headers are larger than {format_bytes(MAX_HEAD_BYTES)}",
                )

    def handle_websocket_upgrade(self) -> None:
        self._is_upgraded = True
        self._close_after(None)
        super().handle_websocket_upgrade()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        # The first request's time began with the connection.
        if self.cycle is not None:
            self._close_after(self._settings.request_timeout)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        # The body of a request that has been refused is only discarded, and earns no time.
        if self._is_answering:
            self._deadline += len(body) / SLOWEST_RATE
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_receiving = False
        self._close_after(None if self._is_answering else self._settings.idle_timeout)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # uvicorn's own timer ends for good with any byte from the client, such as an empty line.
        self._unset_keepalive_if_required()
        if not (self._is_receiving or self._is_answering or self.transport.is_closing()):
            self._close_after(self._settings.idle_timeout)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _close_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds is not None:
            self._deadline = self.loop.time() + seconds
            self._timer = self.loop.call_at(self._deadline, self._expire, self._deadline)

    def _expire(self, deadline: float) -> None:
        if self._deadline > deadline:
            self._timer = self.loop.call_at(self._deadline, self._expire, self._deadline)
        elif self._is_receiving:
            limit = format_duration(self._settings.request_timeout)
            self._refuse(
                HTTPStatus.REQUEST_TIMEOUT,
                f"the request did not arrive within {limit} (TW_REQUEST_TIMEOUT)",
            )
        else:
            self.transport.close()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Closes the connection. It says why, unless the request has had another answer."""
        cycle = self.cycle
        is_answered = cycle is not None and cycle.scope is self.scope and cycle.response_started
        if not (is_answered or self.transport.is_closing()):
            body = json.dumps({"error": {"code": status.name.lower(), "message": message}})
            self.transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()
