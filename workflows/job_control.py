"""`JobControl`: one per job with work pending, and the only thing that carries operations out."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any, NoReturn

from temporalio import workflow

from ..schemas import names, taskcontrol
from ..schemas.messages import host_steps as h
from ..schemas.messages import job_control as c
from . import steps

_FETCH_TIMEOUT = 3600.0


@workflow.defn(name="JobControl")
class JobControl:
    @workflow.init
    def __init__(self, given: c.JobControlInput) -> None:
        self._job = given.job
        self._news = given.news
        self._woken = False
        self._calling = False
        self._held_back = False
        self._fetching: set[str] = set()
        self._busy: Counter[str] = Counter()
        self._errands: list[asyncio.Task[None]] = []

    @workflow.signal(name=names.LOOK_SIGNAL)
    def look(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, given: c.JobControlInput) -> None:
        step, resend = c.RUN_ROUND, True
        while True:
            result = await steps.control(step, c.RoundResult, self._next_input(given, resend))
            if result.moved_to:
                await self._start_afresh(result.moved_to)
            self._carry_out(result)
            if steps.history_is_long(result.history_limit) and not result.allocate:
                await self._start_afresh(c.Shard(name=given.shard, epoch=given.shard_epoch))
            step, resend = c.ALLOCATE if result.allocate else c.RUN_ROUND, False
            if result.allocate:
                continue
            if result.again is not None:
                await steps.wait(lambda: self._woken, result.again)
                continue
            await workflow.wait_condition(lambda: self._woken or self._is_idle())
            if not self._woken:
                return

    def _next_input(self, given: c.JobControlInput, resend: bool) -> c.RoundInput:
        news, self._news, self._woken = self._news, c.News(), False
        return c.RoundInput(
            job=given.job,
            shard=given.shard,
            shard_epoch=given.shard_epoch,
            news=news,
            calling=self._calling,
            fetching=sorted(self._fetching),
            busy=sorted(self._busy),
            resend=resend,
        )

    def _is_idle(self) -> bool:
        return not (self._calling or self._fetching or self._busy)

    async def _start_afresh(self, shard: c.Shard) -> NoReturn:
        # Fetches may take minutes; the next run asks for them again and the hosts merge the two.
        await workflow.wait_condition(lambda: not self._calling and not self._busy)
        workflow.continue_as_new(
            c.JobControlInput(
                job=self._job, shard=shard.name, shard_epoch=shard.epoch, news=self._news
            ),
            task_queue=names.shard_queue(shard.name),
        )

    def _carry_out(self, result: c.RoundResult) -> None:
        """Nothing here is waited for: a slow host or controller holds up only its own part."""
        self._held_back = result.held_back
        self._errands = [errand for errand in self._errands if not errand.done()]
        for stop in result.stops:
            self._command(stop.host, self._stop(stop))
        for start in result.starts:
            self._command(start.host, self._start(start))
        for cleanup in result.cleanups:
            self._command(cleanup.host, self._tear_down(cleanup))
        for fetch in result.fetches:
            self._fetching.add(fetch.host)
            self._errands.append(asyncio.create_task(self._fetch(fetch)))
        if result.offer:
            self._calling = True
            self._errands.append(asyncio.create_task(self._ask_controller(result.offer)))

    def _command(self, host: str, command: Coroutine[Any, Any, None]) -> None:
        async def send() -> None:
            try:
                await command
            except steps.NoReply:
                self._news.unreached.append(host)
                self._woken = True
            self._busy -= Counter([host])
            self._woken |= self._held_back

        self._busy[host] += 1
        self._errands.append(asyncio.create_task(send()))

    async def _start(self, start: c.Start) -> None:
        attempts = h.Attempts(job=self._job, attempts=start.attempts)
        if start.containers:
            await steps.on_host(
                start.host, h.MAKE_ROOT_FILESYSTEM, h.StepDone, attempts, timeout=30
            )
        _require(await steps.on_host(start.host, h.START_TASKS, h.StepDone, attempts))

    async def _stop(self, stop: c.Stop) -> None:
        attempts = h.StopAttempts(job=self._job, attempts=stop.attempts, kill_after=stop.kill_after)
        _require(await steps.on_host(stop.host, h.STOP_TASKS, h.StepDone, attempts))

    async def _tear_down(self, cleanup: c.Cleanup) -> None:
        request = h.TearDown(leftovers=cleanup.leftovers)
        reply = await steps.on_host(cleanup.host, h.TEAR_DOWN_TASKS, h.TornDown, request)
        gone = [each for each in cleanup.leftovers if each in reply.gone]
        self._news.cleaned.append(c.Cleanup(host=cleanup.host, leftovers=gone))
        self._woken |= bool(gone)

    async def _fetch(self, fetch: c.Fetch) -> None:
        answered = True
        try:
            result = await steps.on_host(
                fetch.host,
                h.FETCH_IMAGE,
                h.FetchedImage,
                fetch.request,
                timeout=_FETCH_TIMEOUT,
                heartbeat=20,
            )
        except steps.NoReply as silence:
            result, answered = h.FetchedImage(error=f"its agent {silence}"), False
        self._news.fetched.append(
            c.Fetched(host=fetch.host, revision=fetch.revision, result=result, answered=answered)
        )
        self._fetching.discard(fetch.host)
        self._woken = True

    async def _ask_controller(self, offer: c.Offer) -> None:
        answer = c.Answer(sequence=offer.request.sequence)
        try:
            answer.response = await steps.call(
                taskcontrol.ACTIVITY if offer.queue else c.BUILTIN_TASK_CONTROL,
                offer.queue,
                taskcontrol.Response,
                offer.request,
                timeout=offer.timeout,
                heartbeat=None if offer.queue else 5,
            )
        except steps.NoReply as silence:
            answer.fault = str(silence)
        self._news.answer, self._calling, self._woken = answer, False, True


def _require(step: h.StepDone) -> None:
    if step.error:
        raise steps.NoReply(step.error)
