"""A job's other pages: tasks, revisions and logs."""

import asyncio
import re
from contextlib import aclosing
from typing import Annotated, Any, Literal, get_args

from fastapi import Query, Response

from ...schemas.errors import Conflict, NotFound, Unavailable
from ...schemas.units import Name
from ...schemas.views.jobs import TaskCondition, TaskState
from ...store.views import rollouts, tasks
from ...store.views.usage import unmeasured_tasks
from .. import task_usage
from ..api.common import IndexPath, NamePath
from ..task_output import Logs
from .charts import usage_charts
from .diffs import spec_diff
from .jobs import show_job
from .visit import PAGE_SIZE, After, Visit, VisitDep, page_router

router = page_router("/jobs/{name}")

_Revision = Annotated[int | None, Query(ge=1, lt=2**63)]
_LOG_TIMEOUT = 8.0
_LOG_BYTES = 512 * 1024
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)")


@router.get("/tasks")
async def task_list(
    visit: VisitDep, name: NamePath, state: str = "", host: str = "", after: After = None
) -> Response:
    found = await visit.read(
        tasks.list_tasks,
        name,
        state=state or None,
        host=host.strip() or None,
        after=after,
        limit=PAGE_SIZE,
        count=True,
    )
    states = get_args(TaskCondition) + get_args(TaskState)
    return await show_job(visit, name, "job_tasks", tasks=found, states=states)


@router.get("/tasks/{index}")
async def task_page(
    visit: VisitDep, name: NamePath, index: IndexPath, after: After = None
) -> Response:
    attempts = await visit.read(tasks.list_attempts, name, index, after=after, limit=PAGE_SIZE)
    found = await visit.read(tasks.list_tasks, name, after=index - 1, limit=1)
    pending = await visit.read(tasks.list_operations, name, after=index - 1, limit=1)
    return await show_job(
        visit,
        name,
        "job_task",
        index=index,
        tasks=[task for task in found.items if task.index == index],
        operations=[op for op in pending.items if op.task == index],
        attempts=attempts,
        **await _usage(visit, name, index),
    )


async def _usage(visit: Visit, name: str, index: int) -> dict[str, Any]:
    found = await visit.read(unmeasured_tasks, name, after=index - 1, limit=1)
    usage = next((task for task in found.items if task.index == index and task.host), None)
    charts, problem = [], ""
    if usage:
        await task_usage.measure(visit.services, name, [usage])
        try:
            points = await task_usage.last_hour(visit.services, visit.caller, name, index)
            charts = usage_charts(points, usage)
        except (Conflict, Unavailable) as refusal:
            problem = str(refusal)
    return {"usage": usage, "charts": charts, "no_history": problem}


@router.get("/revisions")
async def revision_list(
    visit: VisitDep,
    name: NamePath,
    show: _Revision = None,
    against: _Revision = None,
    after: After = None,
) -> Response:
    history = await visit.read(rollouts.job_history, name, after=after, limit=15)
    if show is None and not history.items:
        raise NotFound(f"job {name} has no such revisions")
    shown = await visit.read(rollouts.get_revision, name, show or history.items[0].revision)
    if against is None:
        earlier = await visit.read(rollouts.job_history, name, after=shown.revision, limit=1)
        against = earlier.items[0].revision if earlier.items else shown.revision
    base = await visit.read(rollouts.get_revision, name, against)
    diff = await asyncio.to_thread(spec_diff, base, shown)
    return await show_job(
        visit, name, "job_revisions", history=history, shown=shown, base=base, diff=diff
    )


@router.get("/logs")
async def log_page(
    visit: VisitDep,
    name: NamePath,
    task: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    attempt: After = None,
    stream: Literal["", "stdout", "stderr"] = "",
    part: Annotated[Name | Literal[""], Query()] = "",
    tail: Annotated[int, Query(ge=1, le=5000)] = 200,
) -> Response:
    if task is None:
        first = await visit.read(tasks.list_tasks, name, limit=1)
        task = first.items[0].index if first.items else 0
    logs = Logs(
        visit.services,
        visit.caller,
        name,
        task=task,
        attempt=attempt,
        stream=stream or None,
        part=part or None,
    )
    text, problem = await _last_lines(logs, tail)
    shown = None
    if attempt is not None:
        after = min(attempt + 1, 2**63 - 1)
        found = await visit.read(tasks.list_attempts, name, task, after=after, limit=1)
        shown = next((each for each in found.items if each.generation == attempt), None)
    values = {"task": task, "attempt": shown, "tail": tail, "text": text, "problem": problem}
    found_tasks = await visit.read(tasks.list_tasks, name, after=task - 1, limit=1)
    sources = [shown] if shown else found_tasks.items
    parts = {each.name for source in sources for each in source.parts} | {part} - {""}
    return await show_job(visit, name, "job_logs", parts=sorted(parts), **values)


async def _last_lines(logs: Logs, tail: int) -> tuple[str, str]:
    """Returns the text, and the error that cut it short, if any."""
    kept, problem = b"", ""
    try:
        async with (
            asyncio.timeout(_LOG_TIMEOUT),
            aclosing(await logs.open(tail=tail, follow=False)) as outputs,
        ):
            async for output in outputs:
                if output:
                    kept, problem = (kept + output.shown)[-_LOG_BYTES:], output.error or ""
    except TimeoutError:
        problem = "the task's host did not answer in time"
    except NotFound as refusal:
        problem = str(refusal)
    return _TERMINAL_CODES.sub("", kept.decode(errors="replace")), problem
