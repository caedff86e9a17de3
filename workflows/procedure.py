"""The base class of the workflows that are procedures: it runs steps and waits for signals.

PostgreSQL stores each procedure's phase, and the workflow supplies only order and time. If a
workflow is terminated, the outbox starts it again. It then runs from the top, and each step that is
already done returns at once.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

from temporalio import workflow

from ..activities.steps import Arguments, Step, Value
from ..schemas.messages.steps import StepCall, StepResult
from ..schemas.names import CHANGED_SIGNAL
from . import calls


class Procedure:
    # Its kind in the outbox. Its workflow id is `KIND/KEY`.
    kind: ClassVar[str]

    @workflow.init
    def __init__(self, key: str) -> None:
        self.key = key
        self.signalled = False
        self._history_limit: int | None = None

    @workflow.signal(name=CHANGED_SIGNAL)
    def changed(self) -> None:
        self.signalled = True

    async def step(
        self, step: Step[Arguments, Value], *args: Arguments.args, **_: Arguments.kwargs
    ) -> Value:
        """The same as `until`, for a step that is always done at its first call."""
        return await self.until(step, *args, **_)

    async def until(
        self, step: Step[Arguments, Value], *args: Arguments.args, **_: Arguments.kwargs
    ) -> Value:
        """Repeats the step until it is done: after each signal, and on a timer as a fallback."""
        while True:
            self.signalled = False
            summary = f"{step.words}: {self.subject(args)}"
            result = await calls.control(step.name, StepResult, self.call(args), summary=summary)
            value: Value = step.result.validate_python(result.value)
            self._history_limit = result.history_limit
            calls.set_details(result.reason or summary)
            if result.wait is None:
                return value
            await self.keep_waiting(result, value)

    def call(self, arguments: Sequence[Any]) -> StepCall:
        return StepCall(kind=self.kind, key=self.key, arguments=list(arguments))

    def subject(self, arguments: Sequence[Any]) -> str:
        """What a step is about, for Temporal's UI."""
        return " ".join([self.key, *(each for each in arguments if isinstance(each, str))])

    async def keep_waiting(self, result: StepResult, value: Any) -> None:
        await self.wait(result.wait or 0, result.reason)

    async def wait(self, seconds: float, reason: str) -> None:
        """Waits for the next signal, or until the time is up."""
        await calls.wait(lambda: self.signalled, seconds, reason)
        await self.start_again_if_long()

    async def start_children(self, child: type["Procedure"], keys: Sequence[str]) -> None:
        """Children outlive their parent. One that is running already is left as it is."""
        await calls.start_children(child.__name__, child.kind, keys)
        await self.start_again_if_long()

    async def start_again_if_long(self) -> None:
        if calls.history_is_long(self._history_limit):
            await self.start_again()

    async def finish(
        self, step: Step[Arguments, bool], *args: Arguments.args, **_: Arguments.kwargs
    ) -> None:
        """Runs the last step, and starts from the top if that finds more work."""
        if await self.step(step, *args, **_):
            await self.start_again()

    async def start_again(self) -> NoReturn:
        """Continues as a new run, from the top."""
        calls.continue_as_new(self.key)
