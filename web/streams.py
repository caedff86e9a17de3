"""Joins a client's WebSocket to an agent's. `schemas/messages/streams.py` has the protocol."""

import asyncio
import contextlib
import secrets
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from aiohttp import WSMsgType, web
from pydantic import ValidationError

from ..formats.json_size import ValueCounter
from ..formats.stream import MAX_FRAME_BYTES
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Refusal, Unavailable
from ..schemas.messages.relay import OpenStream
from ..schemas.messages.streams import (
    AGENT_PATH,
    CLIENT_PATH,
    PING_SECONDS,
    Control,
    NoStream,
    StreamRequest,
)
from ..store.directory import tokens
from .context import Services
from .errors import first_problem
from .limits import Allowances
from .relay import ask_agent
from .task_access import admit_stream

STREAM_PATHS = (CLIENT_PATH, AGENT_PATH)
# On each server. One may hold a few megabytes while its reader is slow.
MAX_STREAMS = 1000
_REQUEST_SECONDS = 10.0


@dataclass
class _WaitingClient:
    """A client that waits for the agent of `host`."""

    host: str
    agent: asyncio.Future[web.WebSocketResponse] = field(default_factory=asyncio.Future)
    over: asyncio.Event = field(default_factory=asyncio.Event)


def _socket() -> web.WebSocketResponse:
    return web.WebSocketResponse(max_msg_size=MAX_FRAME_BYTES, compress=False, timeout=5)


class Streams:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._waiting: dict[str, _WaitingClient] = {}
        self._allowances = Allowances(services.settings.requests_per_second)
        # Makes the protocol for a connection whose request is for one of `STREAM_PATHS`.
        self.protocol = web.Server(self._handle, access_log=None)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        now, bearer = time.monotonic(), request.headers.get("Authorization", "").partition(" ")[2]
        if self._allowances.wait(request.remote, now):
            return _refuse(429)
        self._allowances.charge(request.remote, now)
        if not _socket().can_prepare(request):
            return _refuse(400)
        if request.path == CLIENT_PATH:
            return await self._serve_client(request, bearer)
        try:
            return await self._serve_agent(request, bearer)
        except Refusal as refusal:
            return _refuse(refusal.status)

    async def _serve_agent(self, request: web.BaseRequest, bearer: str) -> web.StreamResponse:
        caller = await self._services.authenticate(bearer)
        waiting = self._waiting.get(request.path.removeprefix(AGENT_PATH))
        if waiting is None or waiting.agent.done():
            return _refuse(404)
        caller.require_host(waiting.host)
        socket = _socket()
        await socket.prepare(request)
        if not waiting.agent.done():
            waiting.agent.set_result(socket)
            await waiting.over.wait()
        await socket.close()
        return socket

    async def _serve_client(self, request: web.BaseRequest, bearer: str) -> web.StreamResponse:
        """Errors go in a frame, since clients cannot read the body of a refused handshake."""
        client = _socket()
        await client.prepare(request)
        with contextlib.suppress(ConnectionError):
            try:
                caller = await self._services.authenticate(bearer)
                await self._join(client, caller, await _read_request(client))
            except Refusal as refusal:
                await client.send_str(Control(error=str(refusal), code=refusal.code).encode())
        await client.close()
        return client

    async def _join(
        self, client: web.WebSocketResponse, caller: Caller, request: StreamRequest
    ) -> None:
        services = self._services
        if len(self._waiting) >= MAX_STREAMS:
            raise Unavailable(f"this server has {MAX_STREAMS} streams open already")
        target = await services.run(admit_stream, caller, request)
        ask = OpenStream(
            job=request.job,
            index=request.task,
            generation=target.generation,
            stream=secrets.token_hex(16),
            server=services.settings.server_url.rstrip("/"),
            action=request.action,
        )
        waiting = self._waiting[ask.stream] = _WaitingClient(target.host)
        try:
            agent = await self._call_agent(waiting, ask)
            await client.send_str(Control(connected=True).encode())
            await self._pass_frames(client, agent, caller, target.host)
        finally:
            del self._waiting[ask.stream]
            waiting.agent.cancel()
            waiting.over.set()

    async def _call_agent(self, waiting: _WaitingClient, ask: OpenStream) -> web.WebSocketResponse:
        async def hear_answer() -> None:
            async with aclosing(ask_agent(self._services, waiting.host, ask)) as answers:
                async for answer in answers:
                    if answer.error:
                        raise NoStream(answer.error)

        asking = asyncio.create_task(hear_answer())
        try:
            either: list[asyncio.Future[Any]] = [asking, waiting.agent]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not waiting.agent.done():
                asking.result()
                raise Unavailable(f"the agent on {waiting.host} did not connect")
            return waiting.agent.result()
        finally:
            asking.cancel()

    async def _pass_frames(
        self, client: web.WebSocketResponse, agent: web.WebSocketResponse, caller: Caller, host: str
    ) -> None:
        """Returns when the client has gone. It closes the stream once it has the last frame."""
        from_agent = asyncio.create_task(_copy(agent, client))
        tasks = [
            from_agent,
            asyncio.create_task(_copy(client, agent)),
            asyncio.create_task(self._watch_token(caller)),
            *(asyncio.create_task(_ping(socket)) for socket in (client, agent)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if from_agent in done:
                raise Unavailable(f"the connection to the agent on {host} broke")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _watch_token(self, caller: Caller) -> None:
        """A stream must not outlive its token. It does outlive an outage of the database."""
        while True:
            await asyncio.sleep(PING_SECONDS)
            with contextlib.suppress(Unavailable):
                await self._services.run(tokens.caller_by_id, caller.token_id)


def _refuse(status: int) -> web.Response:
    response = web.Response(status=status)
    # A proxy must not send other requests over this connection, which only serves streams now.
    response.force_close()
    return response


async def _read_request(client: web.WebSocketResponse) -> StreamRequest:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            text = await client.receive_str()
        ValueCounter().add(text.encode())
        return await asyncio.to_thread(StreamRequest.model_validate_json, text)
    except ValidationError as error:
        raise first_problem(error) from None
    except (TimeoutError, TypeError):
        raise BadInput("the first frame must be a request, as JSON text") from None


async def _copy(source: web.WebSocketResponse, destination: web.WebSocketResponse) -> None:
    """Returns when the source closes."""
    async for frame in source:
        if frame.type in (WSMsgType.BINARY, WSMsgType.TEXT):
            data = frame.data.encode() if frame.type == WSMsgType.TEXT else frame.data
            # The copy in the other direction notices a broken destination.
            with contextlib.suppress(ConnectionError):
                await destination.send_frame(data, frame.type)


async def _ping(socket: web.WebSocketResponse) -> None:
    while True:
        await asyncio.sleep(PING_SECONDS)
        with contextlib.suppress(ConnectionError):
            await socket.ping()
