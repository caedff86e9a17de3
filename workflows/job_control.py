"""`JobControl` carries out a job's operations. Nothing else starts or stops a task.

It is a loop, and runs only while the job has work pending. Each round of the gate commits what
should happen next, and returns the calls that follow: to the allocator, to the job's controller
(TaskControl) and to hosts. Their results go into the next round.
"""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any, NoReturn

from temporalio import workflow

from ..planning.gate.state import name_tasks
from ..schemas import names, taskcontrol
from ..schemas.messages import host_steps as h
from ..schemas.messages import job_control as c
from . import calls

_FETCH_TIMEOUT = 3600.0
_LONGEST_ERROR = 500


class _Refused(calls.NoReply):
    """The host has answered a command with an error."""


@workflow.defn(name="JobControl")
class JobControl:
    @workflow.init
    def __init__(self, given: c.JobControlInput) -> None:
        self._job = given.job
        self._results = given.results
        self._signalled = False
        self._calling = False
        self._held_back = False
        # The commands of an earlier run may have been lost with it.
        self._resend = True
        self._fetching: set[str] = set()
        self._busy: Counter[str] = Counter()
        self._in_flight: list[asyncio.Task[None]] = []

    @workflow.signal(name=names.CHANGED_SIGNAL)
    def changed(self) -> None:
        self._signalled = True

    @workflow.run
    async def run(self, given: c.JobControlInput) -> None:
        result = await self._run_round(given)
        while True:
            if result.moved_to:
                await self._continue_as_new(result.moved_to)
            calls.set_details(result.details)
            self._make_calls(result)
            if result.allocate:
                result = await self._allocate(given)
                continue
            if calls.history_is_long(result.history_limit):
                await self._continue_as_new(c.Shard(name=given.shard, epoch=given.shard_epoch))
            if result.again is not None:
                await calls.wait(lambda: self._signalled, result.again, result.details)
            else:
                await workflow.wait_condition(lambda: self._signalled or self._is_idle())
                if not self._signalled:
                    return
            result = await self._run_round(given)

    async def _run_round(self, given: c.JobControlInput) -> c.RoundResult:
        return await self._decide(c.RUN_ROUND, given, f"decide what {self._job} needs next")

    async def _allocate(self, given: c.JobControlInput) -> c.RoundResult:
        """Reserves hosts for the tasks that need one, and then runs a round."""
        return await self._decide(c.ALLOCATE, given, f"find hosts for {self._job}")

    async def _decide(self, name: str, given: c.JobControlInput, summary: str) -> c.RoundResult:
        request, result = self._next_input(given), None
        if given.local_rounds:
            result = await calls.try_locally(name, c.RoundResult, request, summary=summary)
            # A try that has failed may still have committed, and lost its commands.
            request.resend = True
        result = result or await calls.control(name, c.RoundResult, request, summary=summary)
        # A replay may mean that a process died during a round, with the same effect.
        self._resend = workflow.unsafe.is_replaying()
        return result

    def _next_input(self, given: c.JobControlInput) -> c.RoundInput:
        results, self._results, self._signalled = self._results, c.Results(), False
        return c.RoundInput(
            job=given.job,
            shard=given.shard,
            shard_epoch=given.shard_epoch,
            results=results,
            calling=self._calling,
            fetching=sorted(self._fetching),
            busy=sorted(self._busy),
            resend=self._resend,
        )

    def _is_idle(self) -> bool:
        return not (self._calling or self._fetching or self._busy)

    async def _continue_as_new(self, shard: c.Shard) -> NoReturn:
        # Do not wait for fetches, which may take minutes. The next run asks for them again.
        await workflow.wait_condition(lambda: not self._calling and not self._busy)
        workflow.continue_as_new(
            c.JobControlInput(
                job=self._job,
                shard=shard.name,
                shard_epoch=shard.epoch,
                local_rounds=True,
                results=self._results,
            ),
            task_queue=names.shard_queue(shard.name),
        )

    def _make_calls(self, result: c.RoundResult) -> None:
        """Starts the calls without waiting, so that a slow host or controller delays no other."""
        self._held_back = result.held_back
        self._in_flight = [call for call in self._in_flight if not call.done()]
        for stop in result.stops:
            self._command(stop.host, self._stop(stop))
        for start in result.starts:
            self._command(start.host, self._start(start))
        for reload in result.reloads:
            self._command(reload.host, self._reload(reload))
        for cleanup in result.cleanups:
            self._command(cleanup.host, self._tear_down(cleanup))
        for fetch in result.fetches:
            self._fetching.add(fetch.host)
            self._in_flight.append(asyncio.create_task(self._fetch(fetch)))
        if result.offer:
            self._calling = True
            self._in_flight.append(asyncio.create_task(self._ask_controller(result.offer)))

    def _command(self, host: str, command: Coroutine[Any, Any, None]) -> None:
        async def send() -> None:
            try:
                await command
            except calls.NoReply as error:
                results = self._results
                results.unreached.append(host)
                errors = results.refusals if isinstance(error, _Refused) else results.silences
                errors[host] = str(error)[:_LONGEST_ERROR]
                self._signalled = True
            self._busy -= Counter([host])
            self._signalled |= self._held_back

        self._busy[host] += 1
        self._in_flight.append(asyncio.create_task(send()))

    async def _start(self, start: c.Start) -> None:
        attempts, where = h.Attempts(job=self._job, attempts=start.attempts), _where(start)
        if start.containers:
            summary = f"make the root filesystem of {where}"
            await calls.on_host(
                start.host,
                h.MAKE_ROOT_FILESYSTEM,
                h.StepDone,
                attempts,
                summary=summary,
                timeout=30,
            )
        _require(
            await calls.on_host(
                start.host, h.START_TASKS, h.StepDone, attempts, summary=f"start {where}"
            )
        )

    async def _reload(self, reload: c.Reload) -> None:
        attempts = h.Attempts(job=self._job, attempts=reload.attempts)
        summary = f"reload {_where(reload)}"
        _require(
            await calls.on_host(reload.host, h.RELOAD_TASKS, h.StepDone, attempts, summary=summary)
        )

    async def _stop(self, stop: c.Stop) -> None:
        attempts = h.StopAttempts(job=self._job, attempts=stop.attempts, kill_after=stop.kill_after)
        _require(
            await calls.on_host(
                stop.host, h.STOP_TASKS, h.StepDone, attempts, summary=f"stop {_where(stop)}"
            )
        )

    async def _tear_down(self, cleanup: c.Cleanup) -> None:
        request = h.TearDown(leftovers=cleanup.leftovers)
        tasks = name_tasks(each.index for each in cleanup.leftovers)
        summary = f"clean up after {tasks} on {cleanup.host}"
        reply = await calls.on_host(
            cleanup.host, h.TEAR_DOWN_TASKS, h.TornDown, request, summary=summary
        )
        gone = [each for each in cleanup.leftovers if each in reply.gone]
        self._results.cleaned.append(c.Cleanup(host=cleanup.host, leftovers=gone))
        self._signalled |= bool(gone)

    async def _fetch(self, fetch: c.Fetch) -> None:
        answered = True
        try:
            result = await calls.on_host(
                fetch.host,
                h.FETCH_IMAGE,
                h.FetchedImage,
                fetch.request,
                summary=f"fetch {fetch.request.image} on {fetch.host}",
                timeout=_FETCH_TIMEOUT,
                heartbeat=20,
            )
        except calls.NoReply as error:
            result, answered = h.FetchedImage(error=f"its agent {error}"), False
        self._results.fetched.append(
            c.Fetched(host=fetch.host, revision=fetch.revision, result=result, answered=answered)
        )
        self._fetching.discard(fetch.host)
        self._signalled = True

    async def _ask_controller(self, offer: c.Offer) -> None:
        answer = c.Answer(sequence=offer.request.sequence)
        try:
            answer.response = await calls.call(
                taskcontrol.ACTIVITY if offer.queue else c.BUILTIN_TASK_CONTROL,
                offer.queue,
                taskcontrol.Response,
                offer.request,
                summary=_question(offer.request),
                timeout=offer.timeout,
                heartbeat=None if offer.queue else 5,
            )
        except calls.NoReply as error:
            answer.fault = str(error)
        self._results.answer, self._calling, self._signalled = answer, False, True


def _where(command: c.Start | c.Reload | c.Stop) -> str:
    return f"{name_tasks(each.index for each in command.attempts)} on {command.host}"


def _question(request: taskcontrol.Request) -> str:
    if not request.pending:
        return "tell the controller what has changed"
    return f"ask the controller about {name_tasks(op.task for op in request.pending)}"


def _require(step: h.StepDone) -> None:
    if step.error:
        raise _Refused(step.error)
