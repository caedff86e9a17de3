"""The listener of a server or a broker: HTTP, and agents' WebSockets on the same port."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from picows import WSAutoPingStrategy
from picows.picows import WSProtocol  # type: ignore[attr-defined]
from starlette.types import ASGIApp

from ..formats.certificates import Renewed, check_pair
from ..host.sockets import READ_BUFFER_BYTES, library_log
from ..schemas.addresses import is_loopback
from ..schemas.errors import BadInput, Conflict
from ..schemas.settings import Settings
from ..web.broker.agents import Agents
from ..web.streams import STREAM_PATHS, Streams
from .http_connection import HttpConnection

# The kernel closes a connection whose peer has been gone for about this many seconds.
_DEAD_PEER = 120


def listen(address: str, setting: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise BadInput(f"{setting} must look like 127.0.0.1:7700, not {address}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise Conflict(f"cannot listen on {address}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_PEER // 2)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER * 1000)
    return listener


def _tls_context(settings: Settings) -> ssl.SSLContext:
    """Each handshake uses the certificate that is in the files by then."""

    def build(chain: bytes | None, key: bytes | None) -> ssl.SSLContext:
        check_pair("TW_TLS", chain, key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(str(settings.tls_cert), settings.tls_key, password="")
        except OSError as error:
            raise BadInput(f"cannot use TW_TLS_CERT and TW_TLS_KEY: {error}") from None
        return context

    def use_current(connection: Any, *_: object) -> None:
        connection.context = renewed.current()

    renewed = Renewed({"TW_TLS_CERT": settings.tls_cert, "TW_TLS_KEY": settings.tls_key}, build)
    # It has no certificate, so an old one of another key type cannot be chosen over the new one.
    listening = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    listening.sni_callback = use_current
    return listening


def check_tls(settings: Settings, *addresses: str) -> None:
    if settings.tls_cert or settings.tls_key:
        _tls_context(settings)
        return
    for address in addresses:
        host, _, port = address.rpartition(":")
        if port.isdecimal() and not (settings.allow_plaintext or is_loopback(host)):
            raise BadInput(
                f"tokens would reach {address} unencrypted: "
                "set TW_TLS_CERT and TW_TLS_KEY, or TW_ALLOW_PLAINTEXT=true"
            )


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # The process has its own handlers, and long polls are not worth waiting for.
        yield


def _upgrade_to(agents: Agents, streams: Streams | None) -> type[asyncio.Protocol]:
    class Upgrade(asyncio.Protocol):
        """Takes a WebSocket from uvicorn and gives it to picows, or to aiohttp if it is a stream.

        Through ASGI, each heartbeat would cost several times as much.
        """

        def __init__(self, **_: Any) -> None:
            pass

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            self._transport = transport

        def data_received(self, request: bytes) -> None:
            if streams and request.partition(b" ")[2].decode("latin-1").startswith(STREAM_PATHS):
                handler = streams.protocol()
                self._transport.set_protocol(handler)
                handler.connection_made(self._transport)
                handler.data_received(request)
                return
            protocol = WSProtocol(
                host_port=None,
                ws_path=None,
                is_client_side=False,
                ws_listener_factory=agents.accept,
                logger=library_log,
                disconnect_on_exception=True,
                websocket_handshake_timeout=None,
                enable_auto_ping=False,
                auto_ping_idle_timeout=0,
                auto_ping_reply_timeout=0,
                auto_ping_strategy=WSAutoPingStrategy.PING_WHEN_IDLE,
                enable_auto_pong=True,
                max_frame_size=agents.broker.settings.max_request_size,
                extra_headers=None,
                read_buffer_init_size=READ_BUFFER_BYTES,
            )
            self._transport.set_protocol(protocol)
            protocol.connection_made(self._transport)
            while request and not self._transport.is_closing():
                room = protocol.get_buffer(len(request))
                size = min(len(room), len(request))
                room[:size], request = request[:size], request[size:]
                protocol.buffer_updated(size)

    return Upgrade


async def serve_http(
    app: ASGIApp, agents: Agents, listener: socket.socket, streams: Streams | None = None
) -> None:
    settings = agents.broker.settings
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(HttpConnection, settings)),
        ws=cast(Any, _upgrade_to(agents, streams)),
        log_config=None,
        access_log=False,
        lifespan="off",
        server_header=False,
        backlog=4096,
        ssl_context_factory=(lambda *_: _tls_context(settings)) if settings.tls_cert else None,
    )
    await _HttpServer(config).serve([listener])
