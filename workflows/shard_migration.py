"""Moves the workflows of an entitlement's jobs to its new shard."""

from temporalio import workflow

from ..activities.shards import finish_move, old_shard_hands_over, restart_the_rest_on_new_shard
from ..schemas import names
from .procedure import Procedure


@workflow.defn
class ShardMigration(Procedure):
    """`tw entitlement move` has raised the epoch, so the old shard commits nothing."""

    kind = names.SHARD_MIGRATION

    @workflow.run
    async def run(self, entitlement: str) -> None:
        if epoch := await self.until(old_shard_hands_over):
            await self.step(restart_the_rest_on_new_shard, epoch)
        await self.finish(finish_move, epoch)
