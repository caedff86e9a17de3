"""`ShardMigration`: brings a moved entitlement's `JobControl`s over to its new shard."""

from temporalio import workflow

from ..schemas.messages import shards
from ..schemas.names import LOOK_SIGNAL
from .looking import Looker


@workflow.defn(name=shards.WORKFLOW)
class ShardMigration:
    def __init__(self) -> None:
        self._looker = Looker()

    @workflow.run
    async def run(self, entitlement: str) -> None:
        await self._looker.until_done(shards.HAND_OVER_JOBS, entitlement)

    @workflow.signal(name=LOOK_SIGNAL)
    def look(self) -> None:
        self._looker.wake()
