"""`GlobalRollout`: takes a job through its regions, as `planning/regions.py` decides."""

from temporalio import workflow

from ..schemas.messages import regions
from ..schemas.names import LOOK_SIGNAL
from .looking import Looker


@workflow.defn(name=regions.WORKFLOW)
class GlobalRollout:
    """One for each job, so that a newer spec's orders never overtake an older one's."""

    def __init__(self) -> None:
        self._looker = Looker()

    @workflow.run
    async def run(self, job: str) -> None:
        await self._looker.until_done(regions.ADVANCE, job)

    @workflow.signal(name=LOOK_SIGNAL)
    def look(self) -> None:
        self._looker.wake()
