"""What the autoscaler last decided for a job, and the job's load, forecast and count over time."""

import math

import numpy as np

from ...planning.autoscale import HISTORY_SPAN, Policy, count_for, forecast_curve
from ...planning.autoscale.grid import FINEST_STEP
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.job import Autoscale
from ...schemas.tables.elastic import Autoscaler
from ...schemas.tables.jobs import Job
from ...schemas.views.metrics import AutoscaleStatus, ChartPoint, ScalingChart
from ..db import Transaction
from ..directory import homes
from ..shard import metrics
from ..shard.autoscaling import power_domains
from ..shard.jobs import require_job, spec_of

_POINTS = 300
# The forecast extends the chart by this fraction of its span.
_AHEAD = 0.25
_SHORTEST_SPAN = 3600.0
# Decisions are grouped by the time that they cover, which may be much less than the chart's span.
_PAST = """WITH decided AS (SELECT at, demand, forecast, count FROM scaling_points
        WHERE job = %(job)s AND at > %(since)s),
    steps AS (SELECT min(at) AS first, greatest(%(now)s - min(at), 1) / %(points)s AS recent,
        (%(now)s - %(since)s) / %(points)s AS older FROM decided)
    SELECT min(at) AS at, max(demand) AS demand, max(forecast) AS forecast, max(count) AS count
    FROM steps, LATERAL (SELECT * FROM decided UNION ALL
        SELECT slot * %(slot)s, demand, NULL, NULL FROM demand_slots
        WHERE job = %(job)s AND series = %(series)s AND slot * %(slot)s > %(since)s
            -- History that was loaded has no decisions; and a long stretch needs its peak.
            AND (recent >= %(slot)s OR slot NOT IN (
                SELECT floor(at / %(slot)s)::bigint FROM decided))) points
    GROUP BY at >= first, floor(at / CASE WHEN at >= first THEN recent ELSE older END) ORDER BY 1"""


def autoscale_status(tx: Transaction, job: Job) -> AutoscaleStatus | None:
    """None for a job that is not autoscaled."""
    found = tx.value(
        "SELECT spec -> 'autoscale' FROM revisions WHERE job = %(job)s AND number = %(number)s",
        job=job.name,
        number=job.revision,
    )
    return _status(tx, job, Autoscale.model_validate(found)) if found else None


def _status(tx: Transaction, job: Job, autoscale: Autoscale) -> AutoscaleStatus:
    last = tx.get(Autoscaler, job.name) if job.goal == "run" else None
    idle = "Waits for its first decision." if job.goal == "run" else "Off while the job is stopped."
    return AutoscaleStatus.model_validate(
        {
            "min": autoscale.min,
            "max": autoscale.max,
            "reason": last.reason if last else idle,
            "demand": last and last.demand,
            "decided_at": last and last.decided_at,
        }
    )


def scaling_chart(tx: Transaction, caller: Caller, name: str, span: float = 86400) -> ScalingChart:
    """The last `span` seconds in about 300 points. Each has the highest values of its interval."""
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    spec = spec_of(tx, job)
    if (autoscale := spec.autoscale) is None:
        raise NotFound(f"job {name} has no `autoscale`")
    span = min(max(span, 1.0), HISTORY_SPAN)
    parameters = {"job": name, "series": metrics.series_of(autoscale), "since": tx.now - span}
    past = tx.select(ChartPoint, _PAST, now=tx.now, slot=FINEST_STEP, points=_POINTS, **parameters)
    # The forecast must not crowd out a past that is shorter than the span.
    span = min(span, max(tx.now - past[0].at.timestamp(), _SHORTEST_SPAN)) if past else span
    policy, ahead = Policy.from_spec(autoscale, spec.cpu_milli), []
    if policy.forecast:
        curve = forecast_curve(metrics.history(tx, name, autoscale), tx.now, span * _AHEAD)
        domains = power_domains(tx, spec)
        stride = max(1, math.ceil(len(curve.times) / (_POINTS * _AHEAD)))
        for start in range(0, len(curve.times), stride):
            peak = float(np.max(curve.upper[start : start + stride]))
            count = count_for(policy, peak, power_domains=domains)
            point = {"at": max(curve.times[start], tx.now), "forecast": peak, "count": count}
            ahead.append(ChartPoint.model_validate(point))
    return ScalingChart(
        metric=metrics.name_of(autoscale),
        target=policy.target,
        status=_status(tx, job, autoscale),
        past=past,
        ahead=ahead,
    )
