"""Streams tasks' logs and commands' output from their agents."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..schemas.access import Caller
from ..schemas.errors import BadInput, NotFound, Refusal, Unavailable
from ..schemas.messages.relay import Ask, ReadLogs, Stream
from ..schemas.views.output import Output
from ..store.db import Transaction
from ..store.directory import tokens
from ..store.views.attempts import LogSources, Target, log_sources
from .context import Services
from .relay import ask_agent

MOST_FOLLOWED = 100
_ATTEMPTS_POLL_PERIOD = 1.0

# None is a keep-alive: there is no new output, but the stream is still open.
Outputs = AsyncGenerator[Output | None, None]


async def relay_output(services: Services, target: Target, ask: Ask) -> Outputs:
    """Ends with an Output that is `done`, whatever goes wrong."""
    about = Output(task=target.task, attempt=target.generation)
    try:
        if target.host_is_lost:
            raise Unavailable(f"its host, {target.host}, is lost")
        async with aclosing(ask_agent(services, target.host, ask)) as answers:
            async for answer in answers:
                for chunk in answer.chunks:
                    yield about.model_copy(update=dict(chunk))
                if answer.done:
                    end = {"done": True, "exit_code": answer.code, "error": answer.error}
                    yield about.model_copy(update=end)
                elif not answer.chunks:
                    yield None
    except Refusal as refusal:
        yield about.model_copy(update={"done": True, "error": str(refusal)})


class Logs:
    """One request for logs: of a job's tasks, of one task, or of one attempt."""

    def __init__(
        self,
        services: Services,
        caller: Caller,
        job: str,
        *,
        task: int | None = None,
        attempt: int | None = None,
        stream: Stream | None = None,
        previous: bool = False,
        part: str | None = None,
    ) -> None:
        self._services, self._caller = services, caller
        self._job, self._task, self._attempt, self._stream = job, task, attempt, stream
        self._previous, self._part = previous, part

    async def open(self, *, tail: int | None, follow: bool) -> Outputs:
        """Raises any error now, before the first byte of the reply is sent."""
        sources = await self._services.run(self._sources)
        if not follow:
            return self._one_by_one(sources.targets, tail)
        if len(sources.targets) > MOST_FOLLOWED:
            raise BadInput(f"at most {MOST_FOLLOWED} tasks can be followed at once: name a task")
        return self._follow(sources, tail)

    def _sources(self, tx: Transaction) -> LogSources:
        # A stream must not outlive its token.
        caller = tokens.caller_by_id(tx, self._caller.token_id)
        return log_sources(tx, caller, self._job, self._task, self._attempt, self._part)

    def _read(self, target: Target, tail: int | None, follow: bool) -> Outputs:
        ask = ReadLogs(
            job=self._job,
            index=target.task,
            generation=target.generation,
            tail=tail,
            follow=follow,
            stream=self._stream,
            previous=self._previous,
            part=self._part,
        )
        return relay_output(self._services, target, ask)

    async def _one_by_one(self, targets: list[Target], tail: int | None) -> Outputs:
        for target in targets:
            async with aclosing(self._read(target, tail, follow=False)) as outputs:
                async for output in outputs:
                    yield output

    async def _follow(self, sources: LogSources, tail: int | None) -> Outputs:
        # The queue is small, so that a slow reader slows the agents down.
        queue: asyncio.Queue[Output | None] = asyncio.Queue(8)
        leader = asyncio.create_task(self._lead(sources, tail, queue))
        try:
            while not (leader.done() and queue.empty()):
                yield await queue.get()
            leader.result()
        finally:
            leader.cancel()

    async def _lead(
        self, sources: LogSources, tail: int | None, queue: asyncio.Queue[Output | None]
    ) -> None:
        """Reads each attempt as it appears, until none runs and none is to come."""

        async def copy(target: Target, tail: int | None) -> None:
            async with aclosing(self._read(target, tail, follow=True)) as outputs:
                async for output in outputs:
                    await queue.put(output)

        begun: set[tuple[int, int]] = set()
        readers: set[asyncio.Task[None]] = set()
        try:
            while True:
                for target in sources.targets:
                    if target[:2] not in begun and len(readers) < MOST_FOLLOWED:
                        begun.add(target[:2])
                        readers.add(asyncio.create_task(copy(target, tail)))
                if not readers and not sources.goes_on:
                    return
                await asyncio.sleep(_ATTEMPTS_POLL_PERIOD)
                await queue.put(None)
                tail, readers = None, {reader for reader in readers if not reader.done()}
                try:
                    sources = await self._services.run(self._sources)
                except NotFound:
                    sources = LogSources([], goes_on=False)
                except Unavailable:
                    continue
        except Refusal as refusal:
            await queue.put(Output(task=self._task or 0, attempt=0, done=True, error=str(refusal)))
        finally:
            for reader in readers:
                reader.cancel()
            if queue.empty():
                queue.put_nowait(None)
