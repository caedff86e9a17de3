"""Logs and exec. Neither passes through Temporal, and no port is opened on a host."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from ...schemas.messages.relay import Exec, Stream
from ...schemas.messages.streams import Run
from ...schemas.units import Name
from ...schemas.views.output import Output, RunCommand
from ..task_access import admit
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
    target = await session.change(admit, job, task, Run(command=body.command))
    ask = Exec(job=job, index=task, generation=target.generation, **dict(body))
    return _streamed(relay_output(session.services, target, ask))
