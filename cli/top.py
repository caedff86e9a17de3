"""`tw job top`."""

from typing import TYPE_CHECKING

import typer

from . import output
from .common import JobName, Json, Limit, client

if TYPE_CHECKING:
    from ..schemas.views.usage import TaskUsageView

app = typer.Typer()


def _of(used: str, share: float | None, requested: str) -> str:
    return used if share is None else f"{used} ({share:.0%} of {requested})"


def _cpu(task: "TaskUsageView") -> str | None:
    if task.cpu is None:
        return None
    share = task.cpu / task.cpu_requested if task.cpu_requested else None
    return _of(f"{task.cpu:.3f}", share, f"{task.cpu_requested:g}")


def _memory(task: "TaskUsageView") -> str | None:
    if task.memory is None:
        return None
    share = task.memory / task.memory_requested if task.memory_requested else None
    return _of(output.size(task.memory), share, output.size(task.memory_requested))


@app.command()
def top(job: JobName, limit: Limit = None, as_json: Json = False) -> None:
    """Show each task's CPU (in cores), memory and out-of-memory kills.

    Example: tw job top web
    """
    fetched, most = output.rows_wanted(as_json, limit)
    columns: output.Columns[TaskUsageView] = {
        "task": lambda task: task.index,
        **output.fields("host", "state"),
        "cpu": _cpu,
        "memory": _memory,
        "oom kills": lambda task: task.oom_kills,
        **output.fields("restarts"),
    }
    tasks = client().tasks.usage(job, limit=fetched)
    output.print_list(as_json, tasks, columns, f"Job {job} has no tasks.", most)
