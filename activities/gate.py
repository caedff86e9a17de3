"""`JobControl`'s activities."""

from temporalio import activity

from ..schemas.messages.job_control import ALLOCATE, RUN_ROUND, RoundInput, RoundResult
from ..store.gate import rounds
from .context import Control


class Gate:
    def __init__(self, control: Control) -> None:
        self._control = control

    @activity.defn(name=RUN_ROUND)
    async def run_round(self, given: RoundInput) -> RoundResult:
        control = self._control
        # An earlier try may have committed, and its commands been lost with its result.
        given.resend |= activity.info().attempt > 1
        return await control.in_thread(rounds.round_for, control.database, control.settings, given)

    @activity.defn(name=ALLOCATE)
    async def allocate(self, given: RoundInput) -> RoundResult:
        """Reserves destinations, then runs the round that they make possible."""
        control = self._control
        await control.in_thread(
            rounds.allocate_for, control.database, control.settings, control.fleet, given
        )
        return await self.run_round(given)
