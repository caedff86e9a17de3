"""One decision for one autoscaled job. It only changes the count: the gate does the rest."""

from dataclasses import asdict

from ...planning.autoscale import HISTORY_SPAN, History, Policy, Reading, State, decide, peak_count
from ...planning.autoscale.grid import FINEST_STEP
from ...schemas.job import JobSpec, PrometheusMetric, PushedMetric
from ...schemas.settings import Settings
from ...schemas.tables.elastic import Autoscaler
from ...schemas.tables.jobs import Job
from ..db.database import Transaction
from ..shard.jobs import commit_change, spec_of
from . import metrics, peaks

AUTHOR = "autoscaler"
# SQL for the running jobs `j` whose present revision `r` has this field.
RUNNING_WITH = (
    "jobs j JOIN revisions r ON (r.job, r.number) = (j.name, j.revision) "
    "AND j.goal = 'run' AND r.spec ? '{}'"
)
# How long every decision stays on the chart. After that, one for each five minutes does.
DETAIL_SPAN = 3600.0
# Below this share, warming tasks are left out of the metric. A large job always has a few.
_SKEWING_SHARE = 0.1
# A task that is still not up after this long is broken, and must not freeze the count.
_LONGEST_WARM_UP = 300.0


def jobs_to_scale(
    tx: Transaction, after: str, limit: int
) -> list[tuple[str, PrometheusMetric | None]]:
    """By name, each with the query that has to be made for it."""
    rows = tx.tuples(
        f"SELECT j.name, r.spec -> 'autoscale' -> 'metric' FROM {RUNNING_WITH.format('autoscale')} "
        "WHERE j.name > %(after)s ORDER BY j.name LIMIT %(limit)s",
        after=after,
        limit=limit,
    )
    return [
        (name, PrometheusMetric.model_validate(metric) if "query" in (metric or "") else None)
        for name, metric in rows
    ]


def scale(
    tx: Transaction,
    settings: Settings,
    name: str,
    queried: tuple[PrometheusMetric, Reading | str] | None = None,
) -> None:
    """`queried` is a query with its answer, or with why there is none."""
    job = tx.get(Job, name, lock=True)
    if job is None or job.goal != "run":
        return
    spec = spec_of(tx, job)
    if (autoscale := spec.autoscale) is None:
        return
    if isinstance(autoscale.metric, PushedMetric):
        found = metrics.pushed_reading(tx, name, autoscale.metric.pushed)
    elif autoscale.metric == "cpu":
        found = metrics.cpu_reading(tx, name, settings.suspect_after, settings.autoscale_warm_up)
    elif queried and queried[0] == autoscale.metric:
        found = queried[1]
    else:
        return  # Its metric was changed after the query was made.
    live, missing = (None, found) if isinstance(found, str) else (found, "")
    policy = Policy.from_spec(autoscale, spec.resources.cpu_milli)
    history = metrics.history(tx, name, autoscale) if policy.forecast else History()
    last = tx.get(Autoscaler, name) or Autoscaler(job=name, count=job.count)
    # A count that a person has set gets a full wait before it shrinks.
    state = State(**last.state) if last.count == job.count else State()
    domains = power_domains(tx, spec)
    decision = decide(
        policy,
        history,
        live,
        job.count,
        state,
        tx.now,
        skewed_by=_skewed_by(tx, settings, job, spec),
        missing=missing,
        power_domains=domains,
    )

    if live and decision.trusted:
        metrics.record_demand(tx, name, autoscale, [(tx.now - live.age, live.value)])
    demand = live.value if live and decision.trusted else None
    changed = decision.count != job.count
    point = {
        "job": name,
        "at": tx.now,
        "count": decision.count,
        "demand": demand,
        "forecast": decision.forecast.upper if decision.forecast else None,
        "lasting": changed or last.decided_at // FINEST_STEP != tx.now // FINEST_STEP,
    }
    tx.insert("scaling_points", [point], "ON CONFLICT DO NOTHING")
    last.count, last.reason, last.state = decision.count, decision.reason, asdict(decision.state)
    last.demand, last.decided_at = demand, tx.now
    notice = peaks.notice_needed(tx, settings, job.entitlement)
    last.peak = (
        peak_count(policy, history, tx.now, notice, power_domains=domains) if notice else None
    )
    tx.save(last)
    if changed:
        job.count = decision.count
        commit_change(tx, job, AUTHOR, "job.autoscaled", decision.reason)


def _skewed_by(tx: Transaction, settings: Settings, job: Job, spec: JobSpec) -> str:
    warm_up = settings.autoscale_warm_up if spec.autoscale and spec.autoscale.metric == "cpu" else 0
    warming, rollout_began = tx.tuples(
        """SELECT (SELECT count(*) FROM tasks t JOIN attempts a USING (job, index, generation)
                LEFT JOIN operations o ON (o.job, o.index) = (t.job, t.index) AND o.outcome IS NULL
                WHERE t.job = %(job)s AND t.serving AND (a.started_at > %(warm)s
                    OR (o.state = 'starting' AND a.created_at > %(broken)s))),
            (SELECT started_at FROM rollouts
                WHERE id = %(rollout)s AND state IN ('running', 'reverting'))""",
        job=job.name,
        rollout=job.rollout_id,
        warm=tx.now - warm_up,
        broken=tx.now - max(_LONGEST_WARM_UP, spec.update.min_healthy),
    )[0]
    # A rollout that stands still (paused, at its canary, held or without room) skews nothing.
    recent = rollout_began is not None and tx.now - rollout_began < _LONGEST_WARM_UP
    if rollout_began is not None and (warming or (recent and not job.paused)):
        return "a rollout"
    return "warming tasks" if warming and warming >= _SKEWING_SHARE * job.count else ""


def power_domains(tx: Transaction, spec: JobSpec) -> int:
    """How many power domains the job's tasks share out its demand over."""
    if spec.autoscale is None or spec.autoscale.buffer == "none":
        return 1
    in_use = tx.tuples(
        "SELECT DISTINCT h.datacenter, h.power_domain FROM placements p "
        "JOIN hosts h ON h.name = p.host WHERE p.job = %(job)s AND h.state = 'healthy'",
        job=spec.name,
    )
    if len(in_use) != 1 or not {"datacenter", "power_domain"} & set(spec.placement.spread):
        return max(len(in_use), 1)
    # More tasks would reach a second one, if there is one.
    elsewhere = tx.value(
        "SELECT true FROM hosts WHERE closed = '' "
        "AND (datacenter, power_domain) != (%(datacenter)s, %(domain)s) LIMIT 1",
        datacenter=in_use[0][0],
        domain=in_use[0][1],
    )
    return 2 if elsewhere else 1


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
