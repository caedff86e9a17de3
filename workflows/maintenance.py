"""A maintenance empties hosts, hands them over for the work, and reopens them."""

from contextlib import suppress

from temporalio import workflow

from ..activities.maintain_host import (
    HostFlagged,
    drained_and_handed_over,
    finish_host,
    host_is_back_and_reopened,
    host_is_taken_back,
    its_tasks_are_healthy,
    record_action,
    work_is_over_or_action_due,
)
from ..activities.maintenance import (
    admit_hosts,
    finish_maintenance,
    give_notice,
    next_fault_domain,
    start_time_reached,
)
from ..schemas import names
from ..schemas.messages.host_steps import RUN_ACTION, ActionOutcome
from . import calls
from .procedure import Procedure

_FIRST_POLL, _SLOWEST_POLL = 0.3, 5.0


@workflow.defn
class Maintenance(Procedure):
    """Goes through the hosts one fault domain at a time. `tw host drain` is one of these too."""

    kind = names.MAINTENANCE

    @workflow.init
    def __init__(self, name: str) -> None:
        super().__init__(name)

    @workflow.run
    async def run(self, name: str) -> None:
        await self.step(give_notice)
        await self.until(start_time_reached)
        while (domain := await self.until(next_fault_domain)) is not None:
            # This admits no more than `max_parallel` hosts at once, and none while the maintenance
            # is paused or has halted because too many hosts failed.
            while hosts := await self.until(admit_hosts, domain):
                await self.start_children(MaintainHost, [f"{name}/{host}" for host in hosts])
        await self.finish(finish_maintenance)


@workflow.defn
class MaintainHost(Procedure):
    """One host's part. Its steps are skipped if the maintenance is cancelled or the host retired.

    They are also skipped if the host cannot be emptied within its jobs' budgets. The host then
    waits for `Maintenance` to admit it again.
    """

    kind = names.MAINTAIN_HOST

    @workflow.init
    def __init__(self, key: str) -> None:
        super().__init__(key)

    @workflow.run
    async def run(self, key: str) -> None:
        try:
            await self.until(drained_and_handed_over)
            await self._do_the_work(host=key.partition("/")[2])
            await self.until(host_is_back_and_reopened)
            await self.until(its_tasks_are_healthy)
        except calls.StepRefused as refusal:
            if refusal.type != HostFlagged.code:
                raise
            # The step after a failed action, a failed profile check or a timeout refuses like this.
            # A missing host must reconnect. A failed one waits for `tw maintenance resume`, which
            # tries it again, or `done`. Then `finish` restarts this workflow at the stored phase.
            await self.until(host_is_taken_back)
        await self.finish(finish_host)

    async def _do_the_work(self, host: str) -> None:
        """Runs the maintenance's action. Without one, waits for its duration or for a person."""
        pause = _FIRST_POLL
        # The step returns the action to start or to ask about, and None once the work is over.
        while action := await self.until(work_is_over_or_action_due):
            summary = f"run {action.action} on {host}"
            # A host that does not reply may be rebooting, so it is asked again.
            with suppress(calls.NoReply):
                outcome = await calls.on_host(
                    host, RUN_ACTION, ActionOutcome, action, summary=summary
                )
                if outcome.state != "running":
                    await self.step(record_action, action, outcome)
                    continue
            await self.wait(pause, f"{action.action} is running on {host}")
            pause = min(pause * 1.3, _SLOWEST_POLL)
