"""The ways in which workflows call activities and wait."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, TimeoutType
from temporalio.exceptions import TimeoutError as ActivityTimeout

from ..schemas.names import host_queue

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=BaseModel)

_UNTIL_IT_WORKS = RetryPolicy(
    initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=2)
)
_ONCE = RetryPolicy(maximum_attempts=1)
_PICK_UP = timedelta(seconds=5)


class NoReply(Exception):
    """Whether the activity took effect is unknown. The text ends a sentence about the worker."""


async def control(name: str, result: type[Result], *arguments: object) -> Result:
    """One of the control plane's own activities, tried until it works or refuses."""
    try:
        reply: Result = await workflow.execute_activity(
            name,
            args=arguments,
            result_type=result,
            start_to_close_timeout=timedelta(minutes=10),
            heartbeat_timeout=timedelta(seconds=5),
            retry_policy=_UNTIL_IT_WORKS,
        )
    except ActivityError as error:
        if isinstance(cause := error.cause, ApplicationError):
            raise ApplicationError(cause.message, type=cause.type, non_retryable=True) from None
        raise
    return reply


async def call(
    name: str,
    queue: str | None,
    reply: type[Reply],
    *arguments: object,
    timeout: float,
    heartbeat: float | None = None,
) -> Reply:
    """One try at a worker that is not ours, and may be absent, slow or wrong."""
    try:
        raw: RawValue = await workflow.execute_activity(
            name,
            args=arguments,
            task_queue=queue,
            result_type=RawValue,
            schedule_to_start_timeout=_PICK_UP,
            start_to_close_timeout=timedelta(seconds=timeout),
            heartbeat_timeout=timedelta(seconds=heartbeat) if heartbeat else None,
            retry_policy=_ONCE,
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
    timeout: float = 10,
    heartbeat: float | None = None,
) -> Reply:
    return await call(name, host_queue(host), reply, argument, timeout=timeout, heartbeat=heartbeat)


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


async def wait(condition: Callable[[], bool], seconds: float | None) -> None:
    """Until the condition holds or the time is up."""
    if not condition():
        with suppress(TimeoutError):
            await workflow.wait_condition(condition, timeout=seconds)


def history_is_long(limit: int | None) -> bool:
    info = workflow.info()
    return info.is_continue_as_new_suggested() or (
        limit is not None and info.get_current_history_length() > limit
    )
