"""`ElasticHandoff`: offers a pool's idle hosts, and sees recalled ones home.

A handoff is a chain of transactions, each of which leaves the host with one user at most:
offered, lent (the allocator), set up (`HostProfileSwitch`), recalled, emptied (the gate), returned.
"""

from temporalio import workflow

from ..schemas.messages.pool_steps import REVIEW_LOANS, HandoffResult
from ..schemas.names import LOOK_SIGNAL
from . import steps


@workflow.defn(name="ElasticHandoff")
class ElasticHandoff:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=LOOK_SIGNAL)
    def look(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, pool: str) -> None:
        while True:
            self._woken = False
            result = await steps.control(REVIEW_LOANS, HandoffResult, pool)
            if result.again is not None:
                await steps.wait(lambda: self._woken, result.again)
            elif not self._woken:
                return
            if steps.history_is_long(result.history_limit):
                workflow.continue_as_new(pool)
