"""Decorators that turn functions into the steps of workflows.

A step loads state, calls a planner and commits. It checks its own precondition, so it is safe to
repeat, and a restarted workflow passes straight through the steps that are done.
"""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import not_, or_
from types import NoneType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, get_type_hints

from pydantic import TypeAdapter
from temporalio import activity

from ..schemas import names
from ..schemas.messages.steps import StepCall, StepResult
from ..schemas.settings import Settings
from ..store.db import Database, Transaction, outbox
from ..store.directory import homes, recovery
from . import faults
from .context import Control, with_heartbeats

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_SHORTEST_WAIT = 0.05

ALL_STEPS: list["Step[..., Any]"] = []


@dataclass(frozen=True)
class Wait:
    """The step is not done. It runs again at the next signal, or else after `seconds`."""

    reason: str
    seconds: float
    # What is known so far, for a workflow that answers queries.
    value: Any = None


class Step(Generic[Arguments, Value]):
    def __init__(
        self,
        function: Callable[..., Any],
        *,
        is_last: Callable[[Any], bool] = lambda value: False,
        home: Callable[[Transaction, str], Transaction] | None = None,
    ) -> None:
        """`is_last` says from the step's result whether the outbox entry may be removed."""
        self.function, self._is_last, self._home = function, is_last, home
        self.name = function.__name__.title().replace("_", "")
        self.words = function.__name__.replace("_", " ")
        ALL_STEPS.append(self)

    @cached_property
    def _parameters(self) -> list[TypeAdapter[Any]]:
        hints = get_type_hints(self.function)
        # Skip the transaction and the settings (or `Control`), and the key.
        own = list(inspect.signature(self.function).parameters)[2 if self._is_remote else 3 :]
        return [TypeAdapter(hints[name]) for name in own]

    @cached_property
    def result(self) -> TypeAdapter[Any]:
        """Parses the function's return value. In place of `Wait`, the value may be None."""
        returned = get_type_hints(self.function)["return"]
        if Wait not in get_args(returned):
            return TypeAdapter(returned)
        return TypeAdapter(reduce(or_, [k for k in get_args(returned) if k is not Wait], NoneType))

    @property
    def _is_remote(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def run(self, database: Database, settings: Settings, call: StepCall) -> StepResult:
        if self._home and len(database.stores) > 1:
            database = database.stores[database.run(self._home, call.key).store]
        stamp = database.run(_begin, call)

        def work(tx: Transaction) -> StepResult:
            return self._end(tx, call, stamp, self.function(tx, settings, *self._arguments(call)))

        with faults.shown(database, call.kind, call.key):
            return database.run(work)

    async def run_remote(self, control: Control, call: StepCall) -> StepResult:
        stamp = await control.database.call(_begin, call)
        value = await self.function(control, *self._arguments(call))
        return await control.database.call(self._end, call, stamp, value)

    def _arguments(self, call: StepCall) -> list[Any]:
        pairs = zip(self._parameters, call.arguments, strict=False)
        return [call.key, *(adapter.validate_python(value) for adapter, value in pairs)]

    def _end(self, tx: Transaction, call: StepCall, stamp: int, value: Any) -> StepResult:
        result = StepResult(value=value)
        if isinstance(value, Wait):
            wait = max(value.seconds, _SHORTEST_WAIT)
            result = StepResult(value=value.value, wait=wait, reason=value.reason)
        if call.kind:
            is_over = result.wait is None and self._is_last(value)
            outbox.end_step(tx, call.kind, call.key, stamp, None if is_over else result.wait or 0)
        return result

    def as_activity(self, control: Control) -> Callable[[StepCall], Awaitable[StepResult]]:
        @activity.defn(name=self.name)
        async def run(call: StepCall) -> StepResult:
            if self._is_remote:
                result = await with_heartbeats(self.run_remote(control, call))
            else:
                result = await control.in_thread(self.run, control.database, control.settings, call)
            result.history_limit = control.settings.history_limit
            return result

        return run


def _begin(tx: Transaction, call: StepCall) -> int:
    if call.kind not in (None, names.ROLLOUT):
        recovery.require_known_fleet(tx)
    return outbox.begin_step(tx, call.kind, call.key) if call.kind else 0


def step(
    function: Callable[Concatenate[Transaction, Settings, str, Arguments], Value | Wait],
) -> Step[Arguments, Value]:
    """A step that is one transaction. Its third argument is the workflow's key."""
    return Step(function)


def _home_of_job(tx: Transaction, key: str) -> Transaction:
    return homes.of_job(tx, key.partition("/")[0])


def job_step(
    function: Callable[Concatenate[Transaction, Settings, str, Arguments], Value | Wait],
) -> Step[Arguments, Value]:
    """A step whose key begins with a job's name. It runs in that job's store."""
    return Step(function, home=_home_of_job)


def last_job_step(
    function: Callable[Concatenate[Transaction, Settings, str, Arguments], Value | Wait],
) -> Step[Arguments, Value]:
    """Both a `job_step` and a `last_step`."""
    return Step(function, is_last=not_, home=_home_of_job)


def remote_step(
    function: Callable[Concatenate[Control, str, Arguments], Awaitable[Value | Wait]],
) -> Step[Arguments, Value]:
    """A step that calls another service, and so opens its own transactions."""
    return Step(function)


def last_step(
    function: Callable[Concatenate[Transaction, Settings, str, Arguments], Value | Wait],
) -> Step[Arguments, Value]:
    """A step that returns any work that is left. If there is none, the outbox entry is removed."""
    return Step(function, is_last=not_)


def condition(check: Step[Arguments, Value]) -> Step[Arguments, Value]:
    """Marks a step that is named after what it waits for.

    Temporal's UI shows a summary for each call, which must not say that this has happened.
    """
    check.words = f"check whether {check.words}"
    return check


def backoff(waited: float, *, quickest: float = 0.3, slowest: float = 30.0) -> float:
    """How long to wait before polling again: a tenth of the time waited so far, within limits."""
    return min(max(waited / 10, quickest), slowest)
