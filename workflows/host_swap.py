"""Swaps the owners and the tasks of two hosts, for the rebalancer."""

from temporalio import workflow

from ..activities.swaps import both_hosts_are_drained, call_swap_off, exchange_tasks, finish_swap
from ..schemas import names
from . import calls
from .procedure import Procedure


@workflow.defn
class HostSwap(Procedure):
    kind = names.HOST_SWAP

    @workflow.run
    async def run(self, hosts: str) -> None:
        try:
            await self.until(both_hosts_are_drained)
            await self.step(exchange_tasks)
        except calls.StepRefused as refusal:
            await self.step(call_swap_off, refusal.message)
        await self.finish(finish_swap)
