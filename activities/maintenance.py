"""`Maintenance`'s activity."""

from temporalio import activity

from ..schemas.messages.maintenance_steps import ADVANCE, Advance, Advanced
from ..store.maintenance import progress
from .context import Control


class Maintenances:
    def __init__(self, control: Control) -> None:
        self._control = control

    @activity.defn(name=ADVANCE)
    async def advance(self, given: Advance) -> Advanced:
        control = self._control
        return await control.in_thread(progress.look, control.database, control.settings, given)
