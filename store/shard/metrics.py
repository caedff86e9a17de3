"""What the autoscaler reads: pushed values, CPU use and past demand."""

from collections.abc import Collection, Iterable
from hashlib import sha256

import numpy as np

from ...planning.autoscale import HISTORY_SPAN, History, Reading
from ...planning.autoscale.grid import FINEST_STEP, filled_in
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, NotFound
from ...schemas.job import Autoscale, PrometheusMetric, PushedMetric
from ...schemas.messages.live import JobUsage, TasksByHost
from ...schemas.tables import elastic
from ...schemas.views.metrics import Push, Pushed
from ..db import Transaction
from ..directory import homes, shards
from .jobs import require_job, spec_of
from .revisions import JOBS_AND_REVISIONS

# How far ahead of the database's clock a sender's may be.
_CLOCK_SKEW = 60.0


def name_of(autoscale: Autoscale) -> str:
    metric = autoscale.metric
    if isinstance(metric, PushedMetric):
        return metric.pushed
    return metric.prometheus if isinstance(metric, PrometheusMetric) else metric


def series_of(autoscale: Autoscale) -> str:
    """The key under which a metric's history is kept. It changes when the metric does."""
    metric = autoscale.metric
    if isinstance(metric, PrometheusMetric):
        return f"query/{sha256(metric.query.encode()).hexdigest()[:16]}"
    return f"pushed/{metric.pushed}" if isinstance(metric, PushedMetric) else metric


def push(tx: Transaction, caller: Caller, job_name: str, name: str, given: Push) -> Pushed:
    tx = homes.of_job(tx, job_name)
    job = require_job(tx, caller, job_name, manage=True)
    shards.require_unfrozen(tx, job.entitlement)
    autoscale = spec_of(tx, job).autoscale
    if autoscale is None:
        raise Conflict(f"job {job_name} has no `autoscale`, so nothing would read this metric")
    if name != name_of(autoscale):
        raise NotFound(f"job {job_name} scales on the metric {name_of(autoscale)}, not on {name}")
    is_pushed = isinstance(autoscale.metric, PushedMetric)
    if given.value is not None and not is_pushed:
        raise Conflict(f"job {job_name}'s metric {name} is measured: only its past can be pushed")
    for sample in given.samples:
        if sample.at.timestamp() > tx.now + _CLOCK_SKEW:
            raise BadInput(f"the sample of {sample.at.isoformat()} is in the future")
    samples = [(min(each.at.timestamp(), tx.now), each.value) for each in given.samples]
    samples = sorted(each for each in samples if each[0] > tx.now - HISTORY_SPAN)
    if samples:
        history = filled_in(History(*np.array(samples).T))
        record_demand(tx, job_name, autoscale, zip(history.times, history.values, strict=True))
    if len(samples) > 1:
        what = f"loaded {len(samples):,} past values of {name}"
        tx.record(
            "metric.loaded", what, author=caller.name, entitlement=job.entitlement, job=job_name
        )
    too_old = len(given.samples) - len(samples)
    if given.value is not None:
        samples.append((tx.now, given.value))
    if samples and is_pushed:
        at, value = samples[-1]
        tx.insert(
            elastic.PushedValue,
            [{"job": job_name, "name": name, "value": value, "measured_at": at}],
            "ON CONFLICT (job, name) DO UPDATE SET value = EXCLUDED.value, "
            "measured_at = EXCLUDED.measured_at "
            "WHERE EXCLUDED.measured_at >= pushed_values.measured_at",
        )
    return Pushed(recorded=len(samples), too_old=too_old)


def record_demand(
    tx: Transaction, job: str, autoscale: Autoscale, samples: Iterable[tuple[float, float]]
) -> None:
    slots: dict[int, float] = {}
    for at, demand in samples:
        slot = int(at // FINEST_STEP)
        slots[slot] = max(float(demand), slots.get(slot, 0.0))
    series = series_of(autoscale)
    tx.insert(
        elastic.DemandSlot,
        [{"job": job, "series": series, "slot": s, "demand": d} for s, d in slots.items()],
        "ON CONFLICT (job, series, slot) DO UPDATE SET demand = EXCLUDED.demand "
        "WHERE EXCLUDED.demand > demand_slots.demand",
    )


def history(tx: Transaction, job: str, autoscale: Autoscale) -> History:
    # Read as bytes, since five weeks of rows would cost several times as much as the forecast.
    packed = tx.value(
        "SELECT string_agg(float8send(slot) || float8send(demand), '' ORDER BY slot) "
        "FROM demand_slots WHERE job = %(job)s AND series = %(series)s",
        job=job,
        series=series_of(autoscale),
    )
    slots, demand = np.frombuffer(packed or b"", ">f8").astype(float).reshape(-1, 2).T
    return History(np.minimum((slots + 0.5) * FINEST_STEP, tx.now), demand)


def pushed_reading(tx: Transaction, job: str, name: str) -> Reading | str:
    """A reading, or why there is none."""
    row = tx.row(
        "SELECT value, measured_at FROM pushed_values WHERE job = %(job)s AND name = %(name)s",
        job=job,
        name=name,
    )
    if row is None:
        return f"nothing has been pushed with `tw metric push {job} {name} VALUE`"
    return Reading(row.value, tx.now - row.measured_at)


_RUNNING = """FROM tasks t JOIN attempts a USING (job, index, generation)
    WHERE t.serving AND a.state = 'running'"""


def warm_tasks(tx: Transaction, jobs: Collection[str], warm_up: float) -> TasksByHost:
    """The running tasks whose CPU use counts, of those jobs that scale on it."""
    found: TasksByHost = {}
    query = f"""SELECT a.host, t.job, t.index {_RUNNING} AND a.started_at <= %(warm)s AND t.job IN (
            SELECT j.name FROM {JOBS_AND_REVISIONS}
            WHERE j.name = ANY(%(jobs)s) AND r.spec -> 'autoscale' ->> 'metric' = 'cpu')"""
    for home, its_jobs in homes.of_reachable_jobs(tx, jobs):
        for host, job, index in home.tuples(query, jobs=its_jobs, warm=home.now - warm_up):
            found.setdefault(host, []).append((job, index))
    return found


def cpu_reading(tx: Transaction, job: str, usage: JobUsage) -> Reading | str:
    """`usage` is that of its `warm_tasks`. Any other running task counts as their mean."""
    running = tx.value(f"SELECT count(*) {_RUNNING} AND t.job = %(job)s", job=job)
    if not running:
        return "no task is running"
    if 2 * usage.tasks < running:
        return f"the CPU use of only {usage.tasks} of {running} tasks is known"
    return Reading(usage.cpu_milli / usage.tasks * running)
