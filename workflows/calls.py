"""How workflows call Temporal. Every activity and timer has a summary, for Temporal's UI."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    FailureError,
    TimeoutType,
    WorkflowAlreadyStartedError,
)
from temporalio.exceptions import TimeoutError as ActivityTimeout

from ..schemas.names import host_queue

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=BaseModel)

_RETRY_FOREVER = RetryPolicy(
    initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=2)
)
_ONCE = RetryPolicy(maximum_attempts=1)
_LONGEST_STEP = timedelta(minutes=10)
_SCHEDULE_TO_START = timedelta(seconds=5)
# If a scheduler dies during a workflow task, another one retries the task after this long.
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=6)
_LONGEST_SUMMARY = 200


class StepRefused(ApplicationError):
    """An activity raised a `Refusal`, so trying again would not help. `type` is its code."""


class NoReply(Exception):
    """Whether the activity took effect is unknown. The text reads like "is not answering"."""


async def control(name: str, result: type[Result], *arguments: object, summary: str) -> Result:
    """Runs an activity of the control plane, and retries until it succeeds or raises a refusal."""
    try:
        reply: Result = await workflow.execute_activity(
            name,
            args=arguments,
            result_type=result,
            start_to_close_timeout=_LONGEST_STEP,
            heartbeat_timeout=timedelta(seconds=5),
            retry_policy=_RETRY_FOREVER,
            summary=_short(summary),
        )
    except ActivityError as error:
        if isinstance(cause := error.cause, ApplicationError):
            raise StepRefused(cause.message, type=cause.type, non_retryable=True) from None
        raise
    return reply


async def try_locally(
    name: str, result: type[Result], *arguments: object, summary: str
) -> Result | None:
    """Tries a control activity once as a local activity. If that fails, use `control`.

    A local activity runs in the workflow's own process and workflow task, which saves two trips
    through Temporal's queues. Retries are left to `control`, since they would hold up that task.
    """
    try:
        reply: Result = await workflow.execute_local_activity(
            name,
            args=arguments,
            result_type=result,
            start_to_close_timeout=_LONGEST_STEP,
            retry_policy=_ONCE,
            summary=_short(summary),
        )
    except FailureError:
        if _is_being_cancelled():
            raise asyncio.CancelledError from None
        return None
    return reply


async def call(
    name: str,
    queue: str | None,
    reply: type[Reply],
    *arguments: object,
    summary: str,
    timeout: float,
    heartbeat: float | None = None,
) -> Reply:
    """Calls an agent or a controller once. It may be absent or slow, or give an invalid reply."""
    try:
        raw: RawValue = await workflow.execute_activity(
            name,
            args=arguments,
            task_queue=queue,
            result_type=RawValue,
            schedule_to_start_timeout=_SCHEDULE_TO_START,
            start_to_close_timeout=timedelta(seconds=timeout),
            heartbeat_timeout=timedelta(seconds=heartbeat) if heartbeat else None,
            retry_policy=_ONCE,
            summary=_short(summary),
            cancellation_type=workflow.ActivityCancellationType.ABANDON,
        )
    except ActivityError as error:
        if isinstance(error.cause, CancelledError) and _is_being_cancelled():
            raise asyncio.CancelledError from None
        raise NoReply(_what_went_wrong(error, queue, timeout)) from None
    try:
        return reply.model_validate_json(raw.payload.data if raw else b"null")
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = _printable(".".join(map(str, problem["loc"])))[:100] or "the reply"
        raise NoReply(f"gave an invalid answer ({where}: {problem['msg']})") from None


async def on_host(
    host: str,
    name: str,
    reply: type[Reply],
    argument: object,
    *,
    summary: str,
    timeout: float = 10,
    heartbeat: float | None = None,
) -> Reply:
    return await call(
        name,
        host_queue(host),
        reply,
        argument,
        summary=summary,
        timeout=timeout,
        heartbeat=heartbeat,
    )


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _what_went_wrong(error: ActivityError, queue: str | None, timeout: float) -> str:
    cause = error.cause
    if isinstance(cause, ActivityTimeout):
        if cause.type == TimeoutType.SCHEDULE_TO_START:
            return f"is not answering: no worker polls the queue {queue}"
        return f"is not answering: a call timed out (the limit is {timeout:g}s)"
    return f"failed: {_printable(getattr(cause, 'message', None) or str(cause))[:300]}"


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def _short(summary: str) -> str:
    return _printable(summary).encode()[:_LONGEST_SUMMARY].decode(errors="ignore")


async def together(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    return await asyncio.gather(*calls)


async def wait(condition: Callable[[], bool], seconds: float | None, summary: str) -> None:
    """Waits until the condition is true or the time is up."""
    if not condition():
        with suppress(TimeoutError):
            await workflow.wait_condition(
                condition, timeout=seconds, timeout_summary=_short(summary)
            )


async def start_children(name: str, kind: str, keys: Sequence[str]) -> None:
    async def start(key: str) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await workflow.start_child_workflow(
                name,
                key,
                id=f"{kind}/{key}",
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                static_summary=_short(key),
            )

    await together(map(start, keys))


def set_details(text: str) -> None:
    workflow.set_current_details(text)


def continue_as_new(argument: object) -> NoReturn:
    workflow.continue_as_new(argument)


def history_is_long(limit: int | None) -> bool:
    info = workflow.info()
    return info.is_continue_as_new_suggested() or (
        limit is not None and info.get_current_history_length() > limit
    )
