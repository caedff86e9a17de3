"""The loop of a workflow whose whole state is in PostgreSQL."""

from temporalio import workflow

from ..schemas.messages.looks import Looked
from . import steps


class Looker:
    def __init__(self) -> None:
        self._woken = False

    def wake(self) -> None:
        self._woken = True

    async def until_done(self, activity: str, key: str) -> None:
        while True:
            self._woken = False
            looked = await steps.control(activity, Looked, key)
            if looked.again is None and not self._woken:
                return
            if looked.again:
                await steps.wait(lambda: self._woken, looked.again)
            if steps.history_is_long(looked.history_limit):
                workflow.continue_as_new(key)
