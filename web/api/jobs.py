"""Reading jobs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from ...schemas.taskcontrol import Request
from ...schemas.units import Text
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.jobs import (
    AttemptView,
    HistoryEntry,
    JobState,
    JobStatus,
    JobSummary,
    OperationView,
    RevisionView,
    TaskCondition,
    TaskState,
    TaskView,
)
from ...store.views import jobs, rollouts, tasks
from .common import PAGED, AfterName, AfterNumber, IdPath, IndexPath, Limit, NamePath, SessionDep

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.get("", responses=PAGED)
async def list_jobs(
    session: SessionDep,
    entitlement: str | None = None,
    type: Literal["service", "batch", "system"] | None = None,
    state: JobState | None = None,
    prefix: str | None = None,
    label: Annotated[
        list[Text] | None, Query(max_length=16, description="NAME or NAME=VALUE. All must match.")
    ] = None,
    search: str | None = None,
    waiting: bool = False,
    deleted: Annotated[bool, Query(description="Add deleted jobs that keep volumes.")] = False,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[JobSummary]:
    return await session.page(
        jobs.list_jobs,
        entitlement=entitlement,
        type=type,
        state=state,
        prefix=prefix,
        labels=label or (),
        search=search,
        waiting=waiting,
        deleted=deleted,
        after=after,
        limit=limit,
    )


@router.get("/{job}")
async def job_status(
    session: SessionDep,
    job: NamePath,
    limit: Annotated[
        int | None, Query(ge=1, lt=2**31, description="Of tasks and operations. Default: all.")
    ] = None,
) -> JobStatus:
    return await session.read(jobs.job_status, job, limit=limit)


@router.get("/{job}/summary")
async def job_summary(session: SessionDep, job: NamePath) -> JobSummary:
    """The status without its lists of tasks and operations. Use this one for polling."""
    return await session.read(jobs.job_summary, job)


@router.get("/{job}/tasks", responses=PAGED)
async def list_tasks(
    session: SessionDep,
    job: NamePath,
    state: TaskState | TaskCondition | None = None,
    host: str | None = None,
    after: AfterNumber = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[TaskView]:
    return await session.page(
        tasks.list_tasks, job, state=state, host=host, after=after, limit=limit
    )


@router.get("/{job}/tasks/{task}/attempts", responses=PAGED)
async def list_attempts(
    session: SessionDep,
    job: NamePath,
    task: IndexPath,
    after: AfterNumber = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[AttemptView]:
    """Newest first."""
    return await session.page(tasks.list_attempts, job, task, after=after, limit=limit)


@router.get("/{job}/operations", responses=PAGED)
async def list_operations(
    session: SessionDep, job: NamePath, after: AfterNumber = None, limit: Limit = DEFAULT_PAGE
) -> list[OperationView]:
    return await session.page(tasks.list_operations, job, after=after, limit=limit)


@router.get("/{job}/history", responses=PAGED)
async def job_history(
    session: SessionDep, job: NamePath, after: AfterNumber = None, limit: Limit = DEFAULT_PAGE
) -> list[HistoryEntry]:
    """Revisions, newest first: who made each, when, and how its rollout ended."""
    return await session.page(rollouts.job_history, job, after=after, limit=limit)


@router.get("/{job}/revisions/{revision}")
async def get_revision(session: SessionDep, job: NamePath, revision: IdPath) -> RevisionView:
    return await session.read(rollouts.get_revision, job, revision)


@router.get("/{job}/task-control", response_model=Request)
async def task_control_request(
    session: SessionDep, job: NamePath, sequence: Annotated[int, Query(ge=0, lt=2**63)]
) -> Response:
    """A complete TaskControl request. A truncated request's `more` field points here."""
    body = await session.read(jobs.task_control_request, job, sequence)
    return Response(body, media_type="application/json")
