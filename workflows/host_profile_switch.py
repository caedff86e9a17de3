"""`HostProfileSwitch`: gives a pool's hosts its profile. It runs only while some host lacks it."""

import asyncio

from temporalio import workflow

from ..schemas.messages import pool_steps as p
from ..schemas.messages.host_steps import APPLY_PROFILE, ProfileOutcome
from ..schemas.names import LOOK_SIGNAL
from . import steps

_ASK_AGAIN = 2.0


@workflow.defn(name="HostProfileSwitch")
class HostProfileSwitch:
    def __init__(self) -> None:
        self._woken = False
        self._reports: list[p.SwitchReport] = []
        self._calls: dict[str, asyncio.Task[None]] = {}

    @workflow.signal(name=LOOK_SIGNAL)
    def look(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, pool: str) -> None:
        while True:
            result = await self._review(pool)
            for order in result.orders:
                self._calls[order.host] = asyncio.create_task(self._apply(order))
            if result.again is not None:
                await steps.wait(lambda: self._woken, result.again)
            else:
                await workflow.wait_condition(lambda: self._woken or not self._calls)
                if not self._woken:
                    return
            if steps.history_is_long(result.history_limit):
                await workflow.wait_condition(lambda: not self._calls)
                # What this review orders is in PostgreSQL, and the next run sends it.
                await self._review(pool)
                workflow.continue_as_new(pool)

    async def _review(self, pool: str) -> p.SwitchResult:
        """Records the answers so far, empties hosts through the gate, and says whom to ask."""
        given = p.SwitchInput(pool=pool, reports=self._reports, busy=sorted(self._calls))
        self._reports, self._woken = [], False
        return await steps.control(p.REVIEW_PROFILES, p.SwitchResult, given)

    async def _apply(self, order: p.SwitchOrder) -> None:
        """The host applies the profile and reads it back, and rolls back if that fails."""
        report = p.SwitchReport(host=order.host, generation=order.request.generation)
        try:
            report.outcome = await steps.on_host(
                order.host, APPLY_PROFILE, ProfileOutcome, order.request, timeout=20
            )
        except steps.NoReply as silence:
            report.silence = str(silence)
        if report.outcome is None or report.outcome.state == "working":
            await workflow.sleep(_ASK_AGAIN)
        self._reports.append(report)
        del self._calls[order.host]
        self._woken = True
