"""The region's jobs and entitlements, as the rebalancer and the capacity report read them."""

from collections import Counter
from dataclasses import dataclass

from ...planning.accounts import EntitlementAccount
from ...planning.allocator import Demand
from ...planning.gate.room import shape_of
from ...schemas.job import JobSpec
from ...schemas.pool import EntitlementSpec
from ..db.database import Transaction

# SQL that is true of a job `j` whose tasks may be moved for the fleet's sake.
IS_AT_REST = """j.goal = 'run' AND j.type = 'service' AND NOT j.paused AND NOT EXISTS (
    SELECT FROM rollouts WHERE id = j.rollout_id AND state != 'succeeded')"""


@dataclass(frozen=True)
class PlacedJob:
    spec: JobSpec
    count: int
    at_rest: bool
    # The entitlement whose hosts it runs on.
    pool: EntitlementAccount

    @property
    def require(self) -> dict[str, str]:
        return self.pool.spec.require | self.spec.placement.require

    @property
    def fixed_ports(self) -> list[int]:
        return [port for port in self.spec.ports.values() if port != "auto"]

    def demand(self, places: Counter[str]) -> Demand:
        """For as many tasks as it has on these hosts."""
        rules = self.spec.placement
        return Demand(
            shape=shape_of(self.spec),
            count=places.total(),
            pool=self.pool.spec.name,
            claimable=self.pool.claimable,
            opportunistic=self.pool.spec.opportunistic,
            driver=self.spec.driver,
            require=self.require,
            spread=rules.spread,
            max_per_host=1 if self.fixed_ports else rules.max_per_host,
            max_per_rack=rules.max_per_rack,
            staying=places,
        )


def entitlements(tx: Transaction) -> dict[str, EntitlementAccount]:
    return {
        name: EntitlementAccount(EntitlementSpec.model_validate(spec), *columns)
        for name, spec, *columns in tx.tuples(
            "SELECT name, spec, pool, hosts_used, cpu_used, memory_used FROM entitlements "
            "ORDER BY name"
        )
    }


def placed_jobs(tx: Transaction, accounts: dict[str, EntitlementAccount]) -> dict[str, PlacedJob]:
    """The jobs that take up room on any host."""
    return {
        name: PlacedJob(JobSpec.model_validate(spec), count, at_rest, accounts[accounts[team].pool])
        for name, spec, count, at_rest, team in tx.tuples(
            f"SELECT j.name, r.spec, j.count, {IS_AT_REST}, j.entitlement FROM jobs j "
            "JOIN revisions r ON (r.job, r.number) = (j.name, j.revision) "
            "WHERE EXISTS (SELECT FROM placements WHERE job = j.name) ORDER BY j.name"
        )
    }
