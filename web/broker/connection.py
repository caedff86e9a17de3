"""The broker's end of one agent's WebSocket. `agent_socket.py` has the protocol."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from picows import WSTransport
from pydantic import ValidationError

from ...formats.json_size import ValueCounter
from ...host.sockets import Socket
from ...schemas.errors import BadInput, Refusal, Unauthenticated, Unavailable
from ...schemas.messages.agent_api import Heartbeat, HeartbeatReply, KnownNames
from ...schemas.messages.agent_socket import Directions, Failure, FromAgent, FromBroker
from ...schemas.messages.relay import Answer
from ...store.broker import relay
from ..context import NO_TOKEN
from ..errors import first_problem
from .broker import CheckIn
from .endpoints import Watcher
from .leases import Lease

if TYPE_CHECKING:
    from .agents import Agents

log = logging.getLogger(__name__)

# An agent has one heartbeat under way, and one answer for each of up to 256 questions.
_MOST_CALLS = 300
_CHECK_IN_TIMEOUT = 60.0
_TIME_TO_READ_REFUSAL = 2.0
# The usage of several thousand tasks fits.
_MOST_USAGE_BYTES = 1024**2
# A larger message is validated in a thread, so that heartbeats are answered meanwhile.
_MOST_VALUES_IN_LOOP = 10_000
_SEND_FULL = FromBroker(send_full=True).encode()


class AgentConnection(Socket):
    def __init__(self, agents: "Agents", bearer: str) -> None:
        super().__init__(agents.broker.settings.max_request_size)
        self._agents, self._broker, self._bearer = agents, agents.broker, bearer
        # These are set by the first check-in.
        self.host = self.token_id = ""
        self._lease: Lease | None = None
        self._directions: Directions | None = None
        self._watcher: Watcher | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._waiting_for_names: asyncio.Task[object] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def on_ws_connected(self, transport: WSTransport) -> None:
        super().on_ws_connected(transport)
        self._agents.connections.add(self)
        self._close_after(_CHECK_IN_TIMEOUT)
        transport.underlying_transport.pause_reading()
        self._start(self._admit())

    async def _admit(self) -> None:
        """Nothing is read until the token has been checked, in one query for many agents."""
        try:
            if not self._bearer:
                raise Unauthenticated(NO_TOKEN)
            await self._broker.token_checks.submit(self._bearer)
        except Refusal as refusal:
            self.send_text(_failure(refusal).encode())
            # Closing with unread data resets the connection, so the agent gets time to read first.
            self._close_after(_TIME_TO_READ_REFUSAL)
        else:
            self.transport.underlying_transport.resume_reading()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        call = asyncio.create_task(work)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    def _close_after(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        loop = asyncio.get_running_loop()
        self._deadline = None if seconds is None else loop.call_later(seconds, self.close)

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self._close_after(None)
        self._agents.remove(self)
        for call in self._calls:
            call.cancel()
        if self._lease:
            self._broker.leases.end(self._lease)
        if self._watcher:
            self._agents.endpoints.watch(self._watcher, {})
            self._watcher = None

    def pause_writing(self) -> None:
        # An agent that does not read must not make replies pile up here.
        self.transport.underlying_transport.pause_reading()

    def resume_writing(self) -> None:
        self.transport.underlying_transport.resume_reading()

    def on_binary(self, data: bytes) -> None:
        """All that an idle host costs the control plane."""
        lease = self._lease
        if lease is None or len(data) > _MOST_USAGE_BYTES:
            self.close()
            return
        lease.seen_at, lease.usage = time.monotonic(), data or lease.usage
        if lease.stale:
            self.send_text(_SEND_FULL)
        elif self._directions is not self._broker.directions:
            self._directions = self._broker.directions
            self.send_text(self._broker.directions_message)
        else:
            self.send_binary(b"")

    def on_text(self, data: bytes) -> None:
        if sum(not call.done() for call in self._calls) >= (_MOST_CALLS if self.host else 1):
            self.close()
            return
        self._start(self._serve(data))

    async def _serve(self, data: bytes) -> None:
        call = None
        try:
            message = await _parse(data)
            call = message.call
            reply = await self._reply_to(message)
        except Refusal as refusal:
            reply = _failure(refusal)
        except Exception:
            log.exception("cannot serve the agent of %s", self.host)
            failure = Failure(message="the broker failed; its log has the details", temporary=True)
            reply = FromBroker(failure=failure)
        if call is not None or reply.failure:
            reply.call = call
            self.send_text(reply.encode())
        if reply.failure and not reply.failure.temporary:
            self.close(flush=True)

    async def _reply_to(self, message: FromAgent) -> FromBroker:
        if message.heartbeat:
            reply = await self._take(message.heartbeat)
            if self._watcher:
                self._agents.endpoints.check_again(self._watcher)
            if self._directions is self._broker.directions:
                return FromBroker(reply=reply)
            self._directions = self._broker.directions
            return FromBroker(reply=reply, directions=self._directions)
        if not self.host:
            raise BadInput("the first message must be a full heartbeat")
        if message.answer:
            return FromBroker(wanted=await self._deliver(message.answer))
        if message.watch is not None:
            self._watcher = self._watcher or Watcher(self.host, self.send_text)
            self._agents.endpoints.watch(self._watcher, message.watch)
        if message.known_names is not None:
            await self._send_names(message.known_names)
        return FromBroker()

    async def _send_names(self, known: dict[str, KnownNames]) -> None:
        if self._waiting_for_names:
            self._waiting_for_names.cancel()
        self._waiting_for_names = asyncio.current_task()
        if known:
            updates = await self._agents.names.wait(self.host, known)
            self.send_text(FromBroker(names=updates).encode())

    async def _take(self, beat: Heartbeat) -> HeartbeatReply:
        if not beat.full:
            if beat.host != self.host:
                raise BadInput(f"{beat.host} has not sent a full heartbeat on this connection")
            return await self._broker.take(beat)
        check_in = CheckIn(beat, self._bearer)
        reply = await self._broker.check_ins.submit(check_in)
        assert check_in.caller
        self.host, self.token_id, self._lease = beat.host, check_in.caller.token_id, check_in.lease
        self._close_after(check_in.token_lasts)
        # After the reply, so that the agent has checked in before it is given any work.
        asyncio.get_running_loop().call_soon(self._agents.add, self)
        return reply

    async def _deliver(self, answer: Answer) -> bool:
        if answer.host != self.host:
            raise BadInput(f"this is the connection of {self.host}, not of {answer.host}")
        return await relay.pass_on(self._broker.database, answer)


def _failure(refusal: Refusal) -> FromBroker:
    temporary = isinstance(refusal, Unavailable)
    return FromBroker(failure=Failure(message=str(refusal), temporary=temporary))


async def _parse(data: bytes) -> FromAgent:
    counter = ValueCounter()
    counter.add(data)
    try:
        if counter.values > _MOST_VALUES_IN_LOOP:
            return await asyncio.to_thread(FromAgent.model_validate_json, data)
        return FromAgent.model_validate_json(data)
    except ValidationError as error:
        raise first_problem(error) from None
