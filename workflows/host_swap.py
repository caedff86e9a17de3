"""`HostSwap`: waits until two held hosts are drained, then has them trade owners and tasks."""

from temporalio import workflow

from ..schemas import names
from ..schemas.messages import scheduled
from . import steps


@workflow.defn(name=scheduled.HOST_SWAP)
class HostSwap:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=names.LOOK_SIGNAL)
    def look(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, key: str) -> None:
        while True:
            self._woken = False
            progress = await steps.control(scheduled.ADVANCE_SWAP, scheduled.SwapProgress, key)
            if progress.again is None and not self._woken:
                return
            await steps.wait(lambda: self._woken, progress.again)
            if steps.history_is_long(progress.history_limit):
                workflow.continue_as_new(key)
