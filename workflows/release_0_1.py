"""The loops that release 0.1.0 ran, so that the runs which it began still replay.

Each of its activities now only answers "hand over". The run then continues as today's workflow,
which finds its phase in the database.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from ..schemas.messages.host_steps import APPLY_PROFILE, RUN_ACTION, ActionOutcome, ProfileOutcome
from ..schemas.messages.rollout import Progress
from . import calls

# Workflow type to its one activity, and to the type that takes over from it.
_LOOPS = {
    "JobRollout": ("CheckRollout", "JobRollout"),
    "Maintenance": ("AdvanceMaintenance", "Maintenance"),
    "HostProfileSwitch": ("ReviewProfiles", "ProfileRollout"),
    "ElasticHandoff": ("ReviewLoans", "OfferHosts"),
    "HostSwap": ("advance_swap", "HostSwap"),
    "GlobalRollout": ("AdvanceGlobalRollout", "GlobalRollout"),
    "ShardMigration": ("HandOverJobs", "ShardMigration"),
}


class _Result(BaseModel):
    hand_over: bool = False
    again: float | None = None
    history_limit: int | None = None
    progress: Progress | None = None
    actions: list[dict[str, Any]] = []
    orders: list[dict[str, Any]] = []


def activities() -> list[Callable[..., Any]]:
    def answer(name: str) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def hand_over(_: Any) -> _Result:
            return _Result(hand_over=True)

        return hand_over

    return [answer(name) for name, _ in _LOOPS.values()]


class _Run:
    def __init__(self, argument: Any) -> None:
        self.kind, self.argument = workflow.info().workflow_type, argument
        self.instance = workflow.instance()

    async def check(self) -> _Result:
        name, successor = _LOOPS[self.kind]
        self.instance.signalled = False
        result = await calls.control(name, _Result, None, summary="hand over to this release")
        if result.hand_over:
            await workflow.wait_condition(workflow.all_handlers_finished)
            workflow.continue_as_new(args=[self.argument], workflow=successor)
        return result

    async def wait(self, seconds: float | None) -> None:
        await calls.wait(lambda: self.instance.signalled, seconds, "poll")

    def renew_if_long(self, result: _Result) -> None:
        if calls.history_is_long(result.history_limit):
            workflow.continue_as_new(self.argument)

    async def loop(self) -> None:
        while True:
            result = await self.check()
            if result.again is None and not self.instance.signalled:
                return
            if result.again:
                await self.wait(result.again)
            self.renew_if_long(result)

    async def rollout(self) -> Any:
        submission = await self.instance.record_revision(self.argument, locally=False)
        self.argument, again = {"resume": submission.rollout}, 5.0 if submission.changed else 0.01
        while submission.rollout:
            await self.wait(again)
            result = await self.check()
            self.instance.latest = result.progress
            if result.again is None:
                break
            again = result.again
            if calls.history_is_long(result.history_limit):
                await workflow.wait_condition(workflow.all_handlers_finished)
                workflow.continue_as_new(self.argument)
        return await self.instance.result()

    async def maintenance(self) -> None:
        checked = False
        while (result := await self.check()).again is not None or self.instance.signalled:
            if checked:
                self.renew_if_long(result)
            polls = (_ask(each, RUN_ACTION, ActionOutcome) for each in result.actions)
            outcomes, checked = await asyncio.gather(*polls), True
            if not any(each and each.state != "running" for each in outcomes):
                await self.wait(result.again)

    async def profile_switch(self) -> None:
        in_flight: dict[str, asyncio.Task[None]] = {}

        async def apply(command: dict[str, Any]) -> None:
            outcome = await _ask(command, APPLY_PROFILE, ProfileOutcome)
            if outcome is None or outcome.state == "working":
                await workflow.sleep(2)
            del in_flight[command["host"]]
            self.instance.signalled = True

        while True:
            result = await self.check()
            for command in result.orders:
                in_flight[command["host"]] = asyncio.create_task(apply(command))
            if result.again is not None:
                await self.wait(result.again)
            else:
                await workflow.wait_condition(lambda: self.instance.signalled or not in_flight)
                if not self.instance.signalled:
                    return
            if calls.history_is_long(result.history_limit):
                await workflow.wait_condition(lambda: not in_flight)
                await self.check()
                self.renew_if_long(result)


async def _ask(command: dict[str, Any], name: str, reply: type[calls.Reply]) -> calls.Reply | None:
    with suppress(calls.NoReply):
        return await calls.on_host(command["host"], name, reply, command["request"], summary=name)
    return None


class _Inbound(WorkflowInboundInterceptor):
    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        kind = workflow.info().workflow_type
        if kind not in _LOOPS or workflow.patched("procedures"):
            return await super().execute_workflow(input)
        run = _Run(input.args[0])
        loops: dict[str, Callable[[], Awaitable[Any]]] = {
            "JobRollout": run.rollout,
            "Maintenance": run.maintenance,
            "HostProfileSwitch": run.profile_switch,
        }
        return await loops.get(kind, run.loop)()


class EarlierRuns(Interceptor):
    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return _Inbound
