"""`HostProfileSwitch`'s and `ElasticHandoff`'s activities."""

from temporalio import activity

from ..schemas.messages import pool_steps as p
from ..store.pooling import handoffs, switches
from .context import Control


class Pools:
    def __init__(self, control: Control) -> None:
        self._control = control

    @activity.defn(name=p.REVIEW_PROFILES)
    async def review_profiles(self, given: p.SwitchInput) -> p.SwitchResult:
        control = self._control
        return await control.in_thread(
            switches.review_for, control.database, control.settings, given
        )

    @activity.defn(name=p.REVIEW_LOANS)
    async def review_loans(self, pool: str) -> p.HandoffResult:
        control = self._control
        return await control.in_thread(
            handoffs.review_for, control.database, control.settings, pool
        )
