"""Lends idle hosts to other entitlements, and takes them back by a deadline."""

from temporalio import workflow

from ..activities.lending import (
    borrower_has_left,
    evict_borrower,
    offer_idle_hosts,
    recalled_or_given_back,
    return_to_owner,
    switch_back,
    switched_to_borrower,
)
from ..schemas import names
from .procedure import Procedure


@workflow.defn
class OfferHosts(Procedure):
    """Keeps a lender's idle hosts on offer. The allocator lends one when a borrower needs room."""

    kind = names.OFFER_HOSTS

    @workflow.run
    async def run(self, pool: str) -> None:
        await self.until(offer_idle_hosts)


@workflow.defn
class ElasticHandoff(Procedure):
    """Follows a batch of hosts that were lent together.

    A host that the borrower gives back by itself leaves the batch. Hosts that are recalled before
    the rest go on in a workflow of their own. Any task of the borrower that still runs at the
    recall's deadline is killed.
    """

    kind = names.ELASTIC_HANDOFF

    @workflow.run
    async def run(self, batch: str) -> None:
        await self.until(switched_to_borrower)
        await self.until(recalled_or_given_back)
        await self.step(evict_borrower)
        while hosts := await self.until(borrower_has_left):
            await self.step(switch_back, hosts)
            await self.step(return_to_owner, hosts)
