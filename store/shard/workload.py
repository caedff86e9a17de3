"""The region's jobs and entitlements, as the rebalancer and the capacity report read them."""

from ...planning.accounts import EntitlementAccount
from ...planning.loads import PlacedJob
from ...schemas.job import JobSpec
from ...schemas.pool import EntitlementSpec
from ..db import Transaction
from .revisions import JOBS_AND_REVISIONS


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
        name: PlacedJob(JobSpec.model_validate(spec), count, accounts[accounts[team].pool])
        for each in tx.each_store()
        for name, spec, count, team in each.tuples(
            f"SELECT j.name, r.spec, j.count, j.entitlement FROM {JOBS_AND_REVISIONS} "
            "WHERE EXISTS (SELECT FROM placements WHERE job = j.name) ORDER BY j.name"
        )
    }


def pool_of(tx: Transaction, entitlement: str) -> EntitlementSpec:
    """The entitlement whose hosts this one runs on."""
    pool = "SELECT pool FROM entitlements WHERE name = %(name)s"
    query = f"SELECT spec FROM entitlements WHERE name = ({pool})"
    return EntitlementSpec.model_validate(tx.value(query, name=entitlement))


def moves_this_hour(tx: Transaction, *, lock: bool = False) -> int:
    """Counts the rebalancer's moves in the last hour. With `lock`, call it before other locks."""
    if lock:
        tx.lock("rebalancing")
        tx.execute("DELETE FROM rebalance_moves WHERE at <= %(since)s", since=tx.now - 3600)
    return int(tx.value("SELECT count(*) FROM rebalance_moves WHERE at > %(t)s", t=tx.now - 3600))
