"""Moves an entitlement's jobs and their workflows to its new shard."""

from temporalio import workflow

from ..activities import store_moves
from ..activities.shards import finish_move, old_shard_hands_over, restart_the_rest_on_new_shard
from ..schemas import names
from .procedure import Procedure


@workflow.defn
class ShardMigration(Procedure):
    """`tw entitlement move` has raised the epoch, so the old shard commits nothing."""

    kind = names.SHARD_MIGRATION

    @workflow.run
    async def run(self, entitlement: str) -> None:
        if await self.step(store_moves.freeze_jobs):
            # The new shard has another database. The tasks run on, whichever step is interrupted.
            await self.step(store_moves.copy_to_new_database)
            await self.step(store_moves.switch_directory)
            await self.step(store_moves.delete_from_old_database)
            await self.step(store_moves.refresh_new_database)
            await self.step(store_moves.unfreeze_jobs)
        if epoch := await self.until(old_shard_hands_over):
            await self.step(restart_the_rest_on_new_shard, epoch)
        await self.finish(finish_move, epoch)
