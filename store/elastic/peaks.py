"""Takes lent hosts back before a forecast peak, so that its tasks need not wait for a recall."""

from collections import Counter
from dataclasses import replace

from ...planning.autoscale.grid import FINEST_STEP
from ...planning.capacity import empty_hosts_needed
from ...schemas.job import JobSpec
from ...schemas.pool import EntitlementSpec
from ...schemas.settings import Settings
from ..broker.fleet_cache import read_hosts
from ..db.database import Transaction
from ..pooling import loans
from . import workload

_EXPECTING = """autoscalers a JOIN jobs j ON j.name = a.job AND j.goal = 'run' AND a.peak > j.count
    JOIN revisions r ON (r.job, r.number) = (j.name, j.revision) AND r.spec ? 'autoscale'
    JOIN entitlements e ON e.name = j.entitlement"""


def notice_needed(tx: Transaction, settings: Settings, entitlement: str) -> float | None:
    """How long before a peak its pool must recall. None if that lends nothing."""
    spec = tx.value(
        "SELECT p.spec FROM entitlements e JOIN entitlements p ON p.name = e.pool "
        "WHERE e.name = %(name)s AND p.spec ? 'lend'",
        name=entitlement,
    )
    if spec is None:
        return None
    deadline = loans.recall_deadline(EntitlementSpec.model_validate(spec))
    # The job grows one step before the peak, and the hosts' profiles get one more.
    return deadline + settings.autoscale_interval + 2 * FINEST_STEP


def pools_expecting(tx: Transaction) -> list[str]:
    return tx.values(f"SELECT DISTINCT e.pool FROM {_EXPECTING} ORDER BY 1")


def prepare(tx: Transaction, pool: str, author: str) -> list[str]:
    """Has the pool keep hosts at hand for all its jobs' peaks. Returns those that it recalled."""
    account = workload.entitlements(tx)[pool]
    growth = {}
    for name, spec, peak in tx.tuples(
        f"SELECT j.name, r.spec, a.peak FROM {_EXPECTING} WHERE e.pool = %(pool)s ORDER BY 1",
        pool=pool,
    ):
        places = Counter(tx.values("SELECT host FROM placements WHERE job = %(job)s", job=name))
        job = workload.PlacedJob(JobSpec.model_validate(spec), peak, True, account)
        growth[name] = replace(job.demand(places), count=max(0, peak - places.total()))
    away = tx.values(
        "SELECT name FROM hosts WHERE owner = %(pool)s AND closed IN ('', 'recalled') "
        "AND (tenants = 0 OR lent_to IS NOT NULL)",
        pool=pool,
    )
    hosts = read_hosts(tx, "h.owner = %(pool)s", pool=pool)
    needed = empty_hosts_needed(hosts, set(away), growth)
    reason = f"a peak is forecast for {', '.join(list(growth)[:5])}"
    return loans.recall_for(tx, pool, needed, reason, author=author) if needed else []
