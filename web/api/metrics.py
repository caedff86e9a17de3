"""Metrics for the autoscaler, and its decisions."""

from typing import Annotated

from fastapi import APIRouter, Query

from ...planning.autoscale import HISTORY_SPAN
from ...schemas.views.metrics import AddSource, Push, Pushed, ScalingChart, SourceView
from ...store.directory import metric_sources
from ...store.shard import metrics
from ...store.views import autoscaling
from .common import NamePath, SessionDep

router = APIRouter(tags=["autoscaling"])


@router.post("/jobs/{job}/metrics/{metric}")
async def push_metric(session: SessionDep, job: NamePath, metric: NamePath, body: Push) -> Pushed:
    """Reports the job's total demand now, or past samples to build a forecast from."""
    return await session.change(metrics.push, job, metric, body)


@router.get("/jobs/{job}/autoscale")
async def scaling_chart(
    session: SessionDep,
    job: NamePath,
    span: Annotated[float, Query(ge=1, le=HISTORY_SPAN, description="Seconds.")] = 86400,
) -> ScalingChart:
    """Demand, forecast and count over time."""
    return await session.read(autoscaling.scaling_chart, job, span)


@router.get("/metric-sources")
async def list_metric_sources(session: SessionDep) -> list[SourceView]:
    return await session.read(metric_sources.list_sources)


@router.put("/metric-sources/{source}")
async def add_metric_source(session: SessionDep, source: NamePath, body: AddSource) -> SourceView:
    """Registers a Prometheus server under a name. Any job's `autoscale` may then query it."""
    key = session.services.settings.secret_key
    return await session.change(metric_sources.add, key, source, body.url)


@router.delete("/metric-sources/{source}")
async def remove_metric_source(session: SessionDep, source: NamePath) -> SourceView:
    return await session.change(metric_sources.remove, source)
