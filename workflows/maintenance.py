"""`Maintenance`: gives notice, drains hosts domain by domain, hands them over, takes them back."""

import asyncio

from temporalio import workflow

from ..schemas.messages import maintenance_steps as m
from ..schemas.messages.host_steps import RUN_ACTION, ActionOutcome
from ..schemas.names import LOOK_SIGNAL
from . import steps


@workflow.defn(name=m.WORKFLOW)
class Maintenance:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=LOOK_SIGNAL)
    def look(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, name: str) -> None:
        reports: list[m.ActionReport] = []
        looked = False
        while True:
            self._woken = False
            step = await steps.control(m.ADVANCE, m.Advanced, m.Advance(name=name, reports=reports))
            if step.again is None and not self._woken:
                return
            # After a first look, so that however low the limit, every run gets something done.
            if looked and steps.history_is_long(step.history_limit):
                workflow.continue_as_new(name)
            ended = await asyncio.gather(*map(_poll, step.actions))
            reports, looked = [report for report in ended if report], True
            if not reports:
                await steps.wait(lambda: self._woken, step.again)


async def _poll(action: m.HostAction) -> m.ActionReport | None:
    """Starts the action, or asks after it. Silence is expected: the host may be rebooting."""
    try:
        outcome = await steps.on_host(action.host, RUN_ACTION, ActionOutcome, action.request)
    except steps.NoReply:
        return None
    if outcome.state == "running":
        return None
    return m.ActionReport(host=action.host, request=action.request, outcome=outcome)
