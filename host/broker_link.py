"""The agent's end of its connection to a broker, and its choice of broker."""

import asyncio
import hashlib
import itertools
from collections.abc import Callable, Sequence

import picows
from pydantic import ValidationError

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import BrokerAddress
from ..schemas.messages.agent_socket import SOCKET_PATH, FromAgent, FromBroker
from .link import ServerLink
from .sockets import READ_BUFFER_BYTES, Socket, library_log

_CONNECT_TIMEOUT = 4.0
# The endpoints of a job with a hundred thousand tasks fit.
_MOST_BYTES = 64 * 1024**2


def rank_brokers(
    brokers: Sequence[BrokerAddress], host: str, datacenter: str
) -> list[BrokerAddress]:
    """Those of the host's data center first, then those of none, then the others.

    Among equals each host has an order of its own (rendezvous hashing). So a dead broker's hosts
    spread over the others, and only they go back when it returns.
    """

    def rank(broker: BrokerAddress) -> tuple[int, bytes]:
        distance = 0 if broker.datacenter == datacenter else 2 if broker.datacenter else 1
        return distance, hashlib.sha256(f"{host} {broker.url}".encode()).digest()

    return sorted(brokers, key=rank)


class BrokerLink(Socket):
    """`on_message` gets every message, replies included. `on_close` is called once."""

    def __init__(
        self, url: str, on_message: Callable[[FromBroker], None], on_close: Callable[[], None]
    ) -> None:
        super().__init__(_MOST_BYTES)
        self.url, self._on_message, self._on_close = url, on_message, on_close
        # Why the connection has ended, once it has.
        self.failure: Refusal | None = None
        # Heartbeat intervals that have begun since the broker last said anything.
        self.silent_intervals = 0
        self._calls: dict[int, asyncio.Future[FromBroker]] = {}
        self._numbers = itertools.count()

    async def open(self, server: ServerLink) -> None:
        try:
            async with server.http.turn, asyncio.timeout(_CONNECT_TIMEOUT):
                await picows.ws_connect(
                    lambda: self,
                    "ws" + self.url.removeprefix("http") + SOCKET_PATH,
                    ssl_context=server.http.tls,
                    extra_headers=server.authorization,
                    websocket_handshake_timeout=_CONNECT_TIMEOUT,
                    logger_name=library_log,
                    max_frame_size=_MOST_BYTES,
                    max_redirects=0,
                    read_buffer_init_size=READ_BUFFER_BYTES,
                    use_aiofastnet=False,
                )
        except (picows.WSError, OSError) as error:
            said = (getattr(error, "raw_body", None) or b"").decode(errors="replace")[:200]
            why = said or str(error) or type(error).__name__
            self.fail(Unavailable(f"{self.url}: {why}"))
        # The library raises nothing if the connection ends during the handshake.
        if not hasattr(self, "transport"):
            self.fail(Unavailable(f"{self.url} closed the connection"))
        if self.failure:
            raise self.failure

    @property
    def has_calls(self) -> bool:
        """Whether any call still waits for its reply."""
        return bool(self._calls)

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        super().on_ws_connected(transport)
        if self.failure:
            self.close()

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        self.fail(Unavailable(f"{self.url} closed the connection"))

    def fail(self, failure: Refusal) -> None:
        """Ends the connection, and every call on it."""
        if self.failure:
            return
        self.failure = failure
        if hasattr(self, "transport"):
            self.close()
        for call in self._calls.values():
            call.cancel()
        self._on_close()

    def on_binary(self, data: bytes) -> None:
        self.silent_intervals = 0

    def on_text(self, data: bytes) -> None:
        try:
            message = FromBroker.model_validate_json(data)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"])) or "a message"
            return self.fail(Unavailable(f"{self.url}: this release cannot read {field}"))
        if failure := message.failure:
            return self.fail((Unavailable if failure.temporary else Refusal)(failure.message))
        self.silent_intervals = 0
        if message.call is not None and (call := self._calls.pop(message.call, None)):
            call.set_result(message)
        return self._on_message(message)

    def send(self, message: FromAgent) -> None:
        if not self.failure:
            self.send_text(message.encode())

    async def call(self, message: FromAgent) -> FromBroker:
        """Waits for the reply. Raises `failure` if the connection ends first."""
        if self.failure:
            raise self.failure
        number = message.call = next(self._numbers)
        reply: asyncio.Future[FromBroker] = asyncio.get_running_loop().create_future()
        self._calls[number] = reply
        self.send(message)
        try:
            await asyncio.wait([reply])
        finally:
            self._calls.pop(number, None)
        if reply.cancelled():
            raise self.failure or Unavailable("the call was cancelled")
        return reply.result()
