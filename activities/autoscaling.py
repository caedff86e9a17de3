"""One decision for one autoscaled job. It only changes the count: the gate does the rest."""

from collections import Counter
from dataclasses import asdict, replace

from ..planning import jobs as commands
from ..planning.autoscale import History, Policy, Reading, State, decide, peak_count
from ..planning.autoscale.grid import FINEST_STEP
from ..planning.autoscale.timing import recall_notice, skewed_by
from ..planning.capacity import empty_hosts_needed
from ..planning.loads import PlacedJob
from ..schemas.access import SYSTEM
from ..schemas.job import PrometheusMetric, PushedMetric
from ..schemas.messages.live import JobUsage
from ..schemas.settings import Settings
from ..schemas.tables.elastic import Autoscaler, ScalingPoint
from ..schemas.tables.jobs import Job, Rollout
from ..store.broker import loans
from ..store.broker.fleet_cache import owned_by
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import autoscaling, jobs, metrics, secrets, workload
from . import job_commands, lending

AUTOSCALER = replace(SYSTEM, name="autoscaler")


def scale(
    tx: Transaction,
    settings: Settings,
    name: str,
    queried: tuple[PrometheusMetric, Reading | str] | None = None,
    usage: JobUsage | None = None,
) -> None:
    """`queried` is the job's Prometheus query, with its answer or the reason that it failed.

    `usage` is that of the job's `metrics.warm_tasks`.
    """
    tx = homes.of_job(tx, name)
    secrets.lock(tx, shared=True)
    job = tx.get(Job, name, lock=True)
    if job is None or job.goal != "run":
        return
    spec = jobs.spec_of(tx, job)
    if (autoscale := spec.autoscale) is None:
        return
    if isinstance(autoscale.metric, PushedMetric):
        found = metrics.pushed_reading(tx, name, autoscale.metric.pushed)
    elif autoscale.metric == "cpu":
        found = metrics.cpu_reading(tx, name, usage or JobUsage())
    elif queried and queried[0] == autoscale.metric:
        found = queried[1]
    else:
        return  # Its metric was changed after the query was made.
    live, missing = (None, found) if isinstance(found, str) else (found, "")

    policy = Policy.from_spec(autoscale, spec.cpu_milli)
    history = metrics.history(tx, name, autoscale) if policy.forecast else History()
    last = tx.get(Autoscaler, name) or Autoscaler(job=name, count=job.count)
    # If a person has changed the count, the wait before scaling in starts again.
    state = State(**last.state) if last.count == job.count else State()
    domains, rollout = autoscaling.power_domains(tx, spec), tx.get(Rollout, job.rollout_id)
    rolling_for = (
        tx.now - rollout.started_at
        if rollout and rollout.state in ("running", "reverting")
        else None
    )
    warming = autoscaling.warming_tasks(tx, settings, spec)
    skew = skewed_by(warming, job.count, rolling_for, paused=job.paused)
    decision = decide(
        policy,
        history,
        live,
        job.count,
        state,
        tx.now,
        skewed_by=skew,
        missing=missing,
        power_domains=domains,
    )

    if live and decision.trusted:
        metrics.record_demand(tx, name, autoscale, [(tx.now - live.age, live.value)])
    demand = live.value if live and decision.trusted else None
    changed = decision.count != job.count
    point = ScalingPoint(
        job=name,
        at=tx.now,
        count=decision.count,
        demand=demand,
        forecast=decision.forecast.upper if decision.forecast else None,
        lasting=changed or last.decided_at // FINEST_STEP != tx.now // FINEST_STEP,
    )
    tx.upsert(ScalingPoint, [point])
    last.count, last.reason, last.state = decision.count, decision.reason, asdict(decision.state)
    last.demand, last.decided_at = demand, tx.now
    notice = recall_notice(workload.pool_of(tx, job.entitlement).lend, settings.autoscale_interval)
    last.peak = (
        peak_count(policy, history, tx.now, notice, power_domains=domains) if notice else None
    )
    tx.upsert(Autoscaler, [last])
    if changed:
        job_commands.run(tx, AUTOSCALER, name, commands.autoscale, decision.count, decision.reason)


def recall_for_peak(tx: Transaction, pool: str) -> list[str]:
    """Takes lent hosts back before a forecast peak, so that no task waits for a recall."""
    account, growth = workload.entitlements(tx)[pool], {}
    for spec, peak, hosts in autoscaling.expected_peaks(tx, pool):
        demand = PlacedJob(spec, peak, account).demand(Counter(hosts))
        growth[spec.name] = replace(demand, count=max(0, peak - len(hosts)))
    owned = owned_by(tx, pool)
    needed = empty_hosts_needed(owned, set(loans.usable_unused_hosts(tx, pool)), growth)
    reason = f"a peak is forecast for {', '.join(list(growth)[:5])}"
    return lending.recall_for(tx, pool, needed, reason, AUTOSCALER.name) if needed else []
