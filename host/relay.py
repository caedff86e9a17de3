"""Takes requests from the broker (logs, exec and HTTP probes), and streams the answers back."""

import asyncio
import base64
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

import aiohttp

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_socket import FromAgent, FromBroker
from ..schemas.messages.relay import (
    MAX_CHUNK_BYTES,
    Answer,
    Ask,
    Chunk,
    Exec,
    HttpProbe,
    LookUpImage,
    OpenStream,
    Question,
    ReadLogs,
    ReadUsage,
    Stream,
)
from ..schemas.units import check_name, format_duration
from .attempt import Attempt
from .commands import exit_code, running, while_running
from .containers.images import ImageStore
from .errors import SetupError, describe
from .folder import AgentFolder
from .health import request_to_task
from .heartbeat import Session
from .logs import LogReader, Piece, Source
from .streams import Streams
from .supervisor import Supervisor
from .usage import UsageMeter
from .waiting import wait_for_event

log = logging.getLogger(__name__)

MAX_QUESTIONS = 256
MAX_PROBE_BYTES = 4 * 1024**2
_KEEPALIVE_SECONDS = 2.0
_FOLLOW_PAUSE = 0.1
# How long an answer waits for a new connection. By then its asker has given up.
_RECONNECT_SECONDS = 15.0

Emit = Callable[[Source, bytes], Awaitable[None]]
# Carries out a request, emits its output, and returns its exit code or HTTP status.
Answerer = Callable[[Ask, Emit], Awaitable[int | None]]


class _OutputBuffer:
    """Buffers about one answer's worth of output. When it is full, `emit` waits."""

    def __init__(self) -> None:
        self.ready = asyncio.Event()
        self._room = asyncio.Event()
        self._pieces: list[Piece] = []
        self._size = 0

    async def emit(self, stream: Source, data: bytes) -> None:
        step = MAX_CHUNK_BYTES // 4
        for part in (data[start : start + step] for start in range(0, len(data), step)):
            while (self._size + len(part)) * 4 // 3 >= MAX_CHUNK_BYTES:
                self._room.clear()
                await self._room.wait()
            self._pieces.append((stream, part))
            self._size += len(part)
            self.ready.set()

    def take(self) -> list[Chunk]:
        pieces, self._pieces, self._size = self._pieces, [], 0
        self.ready.clear()
        self._room.set()
        chunks = []
        for source, run in itertools.groupby(pieces, key=lambda piece: piece[0]):
            parts = [data for _, data in run]
            if source == "mark":
                chunks += [Chunk(data="", mark=text.decode(errors="replace")) for text in parts]
            else:
                chunks.append(Chunk(stream=source, data=base64.b64encode(b"".join(parts)).decode()))
        return chunks


class Questions:
    """A listener of a `Session`. It answers each question in a task of its own."""

    def __init__(self, session: Session, answerer: Answerer) -> None:
        self._session, self._answerer = session, answerer
        self._active: set[asyncio.Task[None]] = set()

    def __call__(self, message: FromBroker) -> None:
        if message.question:
            answerer = self._answerer if len(self._active) < MAX_QUESTIONS else _refuse
            task = asyncio.create_task(_answer(self._session, message.question, answerer))
            self._active.add(task)
            task.add_done_callback(self._active.discard)

    def stop(self) -> None:
        for task in self._active:
            task.cancel()


async def _refuse(ask: Ask, emit: Emit) -> None:
    raise SetupError(f"the host is answering {MAX_QUESTIONS} requests already")


async def _send(session: Session, answer: Answer) -> bool:
    """Returns whether it was wanted. If the broker fails, it goes through the next one."""
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        if session.connected and session.broker:
            with contextlib.suppress(Unavailable):
                return bool((await session.broker.call(FromAgent(answer=answer))).wanted)
        deadline = deadline or time.monotonic() + _RECONNECT_SECONDS
        await asyncio.sleep(_FOLLOW_PAUSE)
    raise Unavailable("no broker answers")


async def _answer(session: Session, question: Question, answerer: Answerer) -> None:
    buffer = _OutputBuffer()
    work = asyncio.ensure_future(answerer(question.ask, buffer.emit))
    work.add_done_callback(lambda _: buffer.ready.set())
    try:
        for number in itertools.count(1):
            await wait_for_event(buffer.ready, _KEEPALIVE_SECONDS)
            answer = Answer(host=session.host, id=question.id, number=number, chunks=buffer.take())
            if work.done():
                error = work.exception()
                answer.done = True
                answer.error = describe(error) if error else None
                answer.code = None if error else work.result()
            if not await _send(session, answer) or answer.done:
                return
    except Refusal as error:
        log.warning("cannot send an answer about %s: %s", question.ask.job, error)
    finally:
        work.cancel()


class TaskAnswers:
    def __init__(
        self,
        supervisor: Supervisor,
        folder: AgentFolder,
        images: ImageStore,
        streams: Streams,
        meter: UsageMeter,
    ) -> None:
        self._streams, self._meter = streams, meter
        self._images = images
        self._supervisor = supervisor
        self._folder = folder

    async def __call__(self, ask: Ask, emit: Emit) -> int | None:
        if isinstance(ask, LookUpImage):
            await emit("stdout", (await self._images.look_up(ask.image)).encode())
            return None
        attempt = self._supervisor.find(ask.job, ask.index, ask.generation)
        if isinstance(ask, ReadLogs):
            await self._logs(ask, attempt, emit)
            return None
        if isinstance(ask, OpenStream | ReadUsage):
            if attempt is None:
                raise SetupError(f"task {ask.index} of {ask.job} is no longer on its host")
            if isinstance(ask, OpenStream):
                await self._streams.open(ask, attempt)
            else:
                await emit("stdout", self._meter.history_of(attempt).model_dump_json().encode())
            return None
        if attempt is None or attempt.record.handle is None:
            raise SetupError(f"task {ask.index} of {ask.job} is not running")
        try:
            async with asyncio.timeout(ask.timeout):
                if isinstance(ask, Exec):
                    return await self._exec(ask, attempt, emit)
                return await self._probe(ask, attempt, emit)
        except TimeoutError:
            limit = format_duration(ask.timeout or 0)
            raise SetupError(f"it did not finish within {limit}") from None

    async def _logs(self, ask: ReadLogs, attempt: Attempt | None, emit: Emit) -> None:
        folders = self._folder.of_attempt(check_name(ask.job), ask.index, ask.generation)
        if attempt is None and not folders.logs.exists():
            raise SetupError("this host has no logs of that attempt: they may have expired")
        folder = (folders.of_part(ask.part) if ask.part else folders).logs
        with contextlib.closing(LogReader(folder, ask.stream)) as reader:
            if ask.tail is not None or ask.previous:
                tail = ask.tail and max(0, ask.tail)
                await asyncio.to_thread(reader.skip_to_last, tail, ask.previous)
            while True:
                ended = ask.previous or attempt is None or attempt.exited.is_set()
                while pieces := await asyncio.to_thread(reader.read):
                    for piece in pieces:
                        await emit(*piece)
                for piece in reader.finish() if ended else ():
                    await emit(*piece)
                if ended or not ask.follow:
                    return
                await asyncio.sleep(_FOLLOW_PAUSE)

    async def _exec(self, ask: Exec, attempt: Attempt, emit: Emit) -> int:
        if not ask.command:
            raise SetupError("there is no command to run")
        command = await (attempt.in_task if ask.substitute else attempt.exec_command)(ask.command)

        async def copy(source: asyncio.StreamReader, stream: Stream) -> None:
            while data := await source.read(64 * 1024):
                await emit(stream, data)

        async def run() -> int:
            async with running(command) as process:
                assert process.stdin and process.stdout and process.stderr
                process.stdin.write(base64.b64decode(ask.stdin))
                process.stdin.close()
                await asyncio.gather(copy(process.stdout, "stdout"), copy(process.stderr, "stderr"))
                return await exit_code(process)

        return await while_running(attempt.run_ended, run())

    async def _probe(self, ask: HttpProbe, attempt: Attempt, emit: Emit) -> int:
        launch = attempt.launch
        if ask.port not in launch.ports:
            raise SetupError(f"the task has no port {ask.port!r}")
        request = (ask.method, launch.address, launch.ports[ask.port], ask.path, ask.body)
        try:
            async with request_to_task(*request) as response:
                async for data in response.content.iter_any():
                    if response.content.total_bytes > MAX_PROBE_BYTES:
                        raise SetupError(f"its response is over {MAX_PROBE_BYTES // 1024**2} MiB")
                    await emit("stdout", data)
                return response.status
        except aiohttp.ClientError as error:
            raise SetupError(f"{ask.method} {ask.path} failed: {describe(error)}") from None
