"""The job list, and a job's front page."""

from typing import Any, get_args
from urllib.parse import quote

from fastapi import Response

from ...schemas.access import Caller
from ...schemas.settings import Settings
from ...schemas.views.jobs import JobState, JobSummary
from ...store.db import Transaction
from ...store.directory import shards
from ...store.views import autoscaling, events, job_shape, jobs, rollouts, tasks
from ...store.views.job_owner import owned_since
from ..api.common import NamePath
from .charts import SECONDS, Span, scaling_charts
from .visit import PAGE_SIZE, Visit, VisitDep, page_router

router = page_router("/jobs")

_ROWS = 12
_TIMELINE = 14


def workflow_address(settings: Settings, workflow_id: str) -> str | None:
    if not settings.temporal_ui_url or not workflow_id:
        return None
    namespace, workflow = quote(settings.temporal_namespace, ""), quote(workflow_id, "")
    return f"{settings.temporal_ui_url.rstrip('/')}/namespaces/{namespace}/workflows/{workflow}"


async def show_job(visit: Visit, name: str, template: str, /, **values: Any) -> Response:
    """Renders one of a job's pages, under the job's heading."""
    job: JobSummary = values.pop("job", None) or await visit.read(jobs.job_summary, name)
    return visit.show(
        template,
        job=job,
        manages=visit.caller.may_manage(job.entitlement),
        workflow=lambda workflow_id: workflow_address(visit.services.settings, workflow_id),
        **values,
    )


@router.get("")
async def job_list(
    visit: VisitDep,
    prefix: str = "",
    search: str = "",
    state: str = "",
    entitlement: str = "",
    label: str = "",
    waiting: bool = False,
    after: str | None = None,
) -> Response:
    found = await visit.listing(
        jobs.list_jobs,
        prefix=prefix.strip() or None,
        search=search.strip() or None,
        state=state or None,
        entitlement=entitlement.strip() or None,
        labels=(label.strip(),) if label.strip() else (),
        waiting=waiting,
        after=after,
        limit=PAGE_SIZE,
        count=True,
    )
    states = [each for each in get_args(JobState) if each != "deleted"]
    return visit.show("jobs", jobs=found, states=states)


def _front_page(tx: Transaction, caller: Caller, name: str) -> dict[str, Any]:
    job = jobs.job_summary(tx, caller, name)
    # An earlier job may have had the name.
    since = owned_since(tx, caller, name)
    return {
        "job": job,
        "spec": rollouts.get_revision(tx, caller, name, job.revision).spec if job.revision else {},
        "grid": job_shape.task_grid(tx, caller, name),
        "spread": job_shape.spread(tx, caller, name),
        "operations": job_shape.operation_groups(tx, caller, name, _ROWS),
        "tasks": tasks.list_tasks(tx, caller, name, limit=_ROWS),
        "timeline": events.list_events(tx, caller, job=name, since=since, limit=_TIMELINE),
    }


@router.get("/{name}")
async def job_page(visit: VisitDep, name: NamePath, span: Span = "1d") -> Response:
    page, scaling = await visit.read(_front_page, name), None
    if page["spec"].get("autoscale"):
        scaling = (await visit.tally(autoscaling.scaling_chart, name, SECONDS[span])).value
    charts = scaling_charts(scaling) if scaling else []
    settings = visit.services.settings.for_shard(await visit.services.run(shards.of_job, name))
    page["control_workflow"] = workflow_address(settings, f"job/{name}")
    return await show_job(visit, name, "job", scaling=scaling, charts=charts, span=span, **page)
