"""Logs and exec. Neither passes through Temporal, and no port is opened on a host."""

import shlex
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from ...schemas.access import Caller
from ...schemas.job import JobSpec
from ...schemas.messages.relay import Exec, Stream
from ...schemas.units import Name
from ...schemas.views.output import Output, RunCommand
from ...store.db import Transaction
from ...store.directory import homes
from ...store.shard.jobs import require_job, require_revision
from ...store.views.attempts import Target, running_attempt
from ..task_output import Logs, Outputs, relay_output
from .common import IndexPath, NamePath, SessionDep

router = APIRouter(prefix="/jobs", tags=["logs and exec"])

_LINES = "application/x-ndjson"
_STREAMED: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "One JSON object on each line.",
        "content": {_LINES: {"schema": Output.model_json_schema()}},
    }
}
_LONGEST_MESSAGE = 1000


def _streamed(outputs: Outputs) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        async with aclosing(outputs):
            async for output in outputs:
                yield f"{output.model_dump_json() if output else ''}\n"

    return StreamingResponse(lines(), media_type=_LINES, headers={"X-Accel-Buffering": "no"})


@router.get("/{job}/logs", response_class=StreamingResponse, responses=_STREAMED)
async def read_logs(
    session: SessionDep,
    job: NamePath,
    task: Annotated[int | None, Query(ge=0, lt=2**31, description="Default: all.")] = None,
    attempt: Annotated[
        int | None, Query(ge=0, lt=2**63, description="Its generation. Default: the latest.")
    ] = None,
    tail: Annotated[int | None, Query(ge=0, lt=2**31, description="Lines of each task.")] = None,
    stream: Stream | None = None,
    follow: Annotated[bool, Query(description="Keep streaming, across restarts.")] = False,
    previous: Annotated[
        bool, Query(description="Only the attempt's last run that ended in a restart.")
    ] = False,
    part: Annotated[Name | None, Query(description="An init step or a sidecar.")] = None,
) -> StreamingResponse:
    logs = Logs(
        session.services,
        session.caller,
        job,
        task=task,
        attempt=attempt,
        stream=stream,
        previous=previous,
        part=part,
    )
    return _streamed(await logs.open(tail=tail, follow=follow and not previous))


@router.post("/{job}/tasks/{task}/exec", response_class=StreamingResponse, responses=_STREAMED)
async def run_command(
    session: SessionDep, job: NamePath, task: IndexPath, body: RunCommand
) -> StreamingResponse:
    """Runs a command inside a task, and logs it as an event. Disconnecting kills the command."""
    target = await session.change(_admit_command, job, task, body.command)
    ask = Exec(job=job, index=task, generation=target.generation, **dict(body))
    return _streamed(relay_output(session.services, target, ask))


def _admit_command(
    tx: Transaction, caller: Caller, name: str, task: int, command: list[str]
) -> Target:
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    caller.require_manager(job.entitlement)
    target = running_attempt(tx, caller, name, task)
    # Check the revision that the task runs. It may belong to another entitlement, or need an admin.
    spec = JobSpec.model_validate(require_revision(tx, name, target.revision).spec)
    caller.require_manager(spec.entitlement)
    if spec.host_mounts or spec.placement.whole_fleet:
        caller.require_admin("run a command in a task that only an admin may start")
    tx.record(
        "task.exec",
        f"ran in task {task}: {shlex.join(command)[:_LONGEST_MESSAGE]}",
        author=caller.name,
        entitlement=job.entitlement,
        job=name,
        host=target.host,
        data={"task": task, "attempt": target.generation, "command": command},
    )
    return target
