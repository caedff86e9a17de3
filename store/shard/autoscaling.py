"""What the autoscaler reads of jobs."""

from ...planning.autoscale import HISTORY_SPAN
from ...planning.autoscale.grid import FINEST_STEP
from ...planning.autoscale.timing import LONGEST_WARM_UP
from ...schemas.job import JobSpec, PrometheusMetric
from ...schemas.settings import Settings
from ...schemas.tables.elastic import Autoscaler
from ..db import Transaction
from ..db.paging import Page, merge_pages
from ..directory import homes
from .revisions import JOBS_AND_REVISIONS

# SQL for the running jobs `j` whose present revision `r` has this field.
RUNNING_WITH = JOBS_AND_REVISIONS + " AND j.goal = 'run' AND r.spec ? '{}'"
# The chart keeps every decision for this long, and after that one for every five minutes.
DETAIL_SPAN = 3600.0
_EXPECTING = f"""{RUNNING_WITH.format("autoscale")}
    JOIN autoscalers a ON a.job = j.name AND a.peak > j.count
    JOIN entitlements e ON e.name = j.entitlement"""


def jobs_to_scale(
    tx: Transaction, after: str, limit: int
) -> list[tuple[str, PrometheusMetric | None]]:
    """Returns jobs in order of name, each with its Prometheus query if it has one."""
    query = (
        f"SELECT j.name, r.spec -> 'autoscale' -> 'metric' FROM {RUNNING_WITH.format('autoscale')} "
        "WHERE j.name > %(after)s ORDER BY j.name LIMIT %(limit)s"
    )
    pages = [Page(each.tuples(query, after=after, limit=limit)) for each in tx.each_store()]
    rows = merge_pages(tx, pages, lambda row: row[:1], limit).items
    return [
        (name, PrometheusMetric.model_validate(metric) if "query" in (metric or "") else None)
        for name, metric in rows
    ]


def pools_expecting_peaks(tx: Transaction) -> list[str]:
    query = f"SELECT DISTINCT e.pool FROM {_EXPECTING} ORDER BY 1"
    return [pool for each in tx.each_store() for pool in each.values(query)]


def expected_peaks(tx: Transaction, pool: str) -> list[tuple[JobSpec, int, list[str]]]:
    """For each job of the pool that will grow: its spec, its peak count and its tasks' hosts."""
    rows = homes.of_entitlement(tx, pool).tuples(
        "SELECT r.spec, a.peak, ARRAY(SELECT host FROM placements WHERE job = j.name) "
        f"FROM {_EXPECTING} WHERE e.pool = %(pool)s ORDER BY j.name",
        pool=pool,
    )
    return [(JobSpec.model_validate(spec), peak, hosts) for spec, peak, hosts in rows]


def warming_tasks(tx: Transaction, settings: Settings, spec: JobSpec) -> int:
    warm_up = settings.autoscale_warm_up if spec.autoscale and spec.autoscale.metric == "cpu" else 0
    return int(
        tx.value(
            """SELECT count(*) FROM tasks t JOIN attempts a USING (job, index, generation)
            LEFT JOIN operations o ON (o.job, o.index) = (t.job, t.index) AND o.outcome IS NULL
            WHERE t.job = %(job)s AND t.serving AND (a.started_at > %(warm)s
                OR (o.state = 'starting' AND a.created_at > %(broken)s))""",
            job=spec.name,
            warm=tx.now - warm_up,
            broken=tx.now - max(LONGEST_WARM_UP, spec.update.min_healthy),
        )
    )


def power_domains(tx: Transaction, spec: JobSpec) -> int:
    """How many power domains the job's tasks are spread over."""
    if spec.autoscale is None or spec.autoscale.buffer == "none":
        return 1
    in_use = tx.tuples(
        "SELECT DISTINCT h.datacenter, h.power_domain FROM placements p "
        "JOIN hosts h ON h.name = p.host WHERE p.job = %(job)s AND h.state = 'healthy'",
        job=spec.name,
    )
    if len(in_use) != 1 or not {"datacenter", "power_domain"} & set(spec.placement.spread):
        return max(len(in_use), 1)
    # New tasks would be spread to a second power domain, if there is one.
    elsewhere = tx.region.value(
        "SELECT true FROM hosts WHERE closed = '' "
        "AND (datacenter, power_domain) != (%(datacenter)s, %(domain)s) LIMIT 1",
        datacenter=in_use[0][0],
        domain=in_use[0][1],
    )
    return 2 if elsewhere else 1


def note_fault(tx: Transaction, job: str, fault: str) -> None:
    """It stands in for the reason of the last decision, until there is a new one."""
    homes.of_job(tx, job).upsert(Autoscaler, [{"job": job, "reason": fault}])


def forget_old(tx: Transaction) -> None:
    tx.skip_flush_to_disk()
    oldest = tx.now - HISTORY_SPAN
    tx.execute("DELETE FROM demand_slots WHERE slot < %(slot)s", slot=int(oldest // FINEST_STEP))
    tx.execute(
        "DELETE FROM scaling_points "
        "WHERE at < CASE WHEN lasting THEN %(oldest)s ELSE %(detail)s END",
        oldest=oldest,
        detail=tx.now - DETAIL_SPAN,
    )
