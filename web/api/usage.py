"""What a job's tasks use. None of it is stored, and none passes through Temporal."""

from fastapi import APIRouter

from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.usage import TaskUsageView, UsagePoint
from ...store.views.usage import unmeasured_tasks
from .. import task_usage
from .common import PAGED, AfterNumber, IndexPath, Limit, NamePath, SessionDep

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.get("/{job}/usage", responses=PAGED)
async def list_usage(
    session: SessionDep, job: NamePath, after: AfterNumber = None, limit: Limit = DEFAULT_PAGE
) -> list[TaskUsageView]:
    """Each task's use of CPU and memory, as of its host's last heartbeat."""
    tasks = await session.page(unmeasured_tasks, job, after=after, limit=limit)
    await task_usage.measure(session.services, job, tasks)
    return tasks


@router.get("/{job}/tasks/{task}/usage")
async def usage_history(session: SessionDep, job: NamePath, task: IndexPath) -> list[UsagePoint]:
    """The task's last hour on its present host, oldest first. Its agent keeps this in memory."""
    return await task_usage.last_hour(session.services, session.caller, job, task)
