"""Takes a job through its regions, one at a time."""

from temporalio import workflow

from ..activities.regions import (
    next_global_rollout,
    region_has_baked,
    region_is_reverted,
    region_is_updated,
    regions_to_revert,
    submit_revert,
    submit_to_region,
)
from ..schemas import names
from .procedure import Procedure


@workflow.defn
class GlobalRollout(Procedure):
    """There is one for each job, so that a newer spec never overtakes an older one."""

    kind = names.GLOBAL_ROLLOUT

    @workflow.run
    async def run(self, job: str) -> None:
        while rollout := await self.step(next_global_rollout):
            for region in rollout.names:
                # Each step returns False once the rollout has failed or has been cancelled.
                if not (
                    await self.until(submit_to_region, rollout.id, region)
                    and await self.until(region_is_updated, rollout.id, region)
                    and await self.until(region_has_baked, rollout.id, region)
                ):
                    await self._revert(rollout.id)
                    break

    async def _revert(self, rollout: int) -> None:
        """With `auto_revert`, reverts the regions that were changed, the latest first."""
        for region in await self.step(regions_to_revert, rollout):
            await self.until(submit_revert, rollout, region)
            await self.until(region_is_reverted, rollout, region)
