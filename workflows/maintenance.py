"""A maintenance drains hosts, hands them over for the work, and returns them to service."""

from contextlib import suppress

from temporalio import workflow

from ..activities.maintain_host import (
    HostFlagged,
    drained_and_handed_over,
    finish_host,
    flag_is_cleared,
    host_is_back_and_uncordoned,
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
    """Works on one fault domain at a time. `tw host drain` also starts a `Maintenance`."""

    kind = names.MAINTENANCE

    @workflow.run
    async def run(self, name: str) -> None:
        await self.step(give_notice)  # To the controllers of the jobs on its hosts.
        await self.until(start_time_reached)  # And earlier maintenances of its hosts are over.
        while (domain := await self.until(next_fault_domain)) is not None:
            # Admitting a host cordons it and begins its drain. The step waits while `max_parallel`
            # hosts are under way, and while the maintenance is paused or has halted after failures.
            # It returns no hosts once the domain is finished.
            while hosts := await self.until(admit_hosts, domain):
                await self.start_children(MaintainHost, [f"{name}/{host}" for host in hosts])
        await self.finish(finish_maintenance)


@workflow.defn
class MaintainHost(Procedure):
    """Takes one admitted host through the maintenance.

    The remaining steps do nothing if the maintenance is cancelled, the host is retired, or the host
    cannot be emptied within its jobs' budgets. In the last case `Maintenance` admits it again
    later.
    """

    kind = names.MAINTAIN_HOST

    @workflow.run
    async def run(self, key: str) -> None:
        try:
            # Each task moves, stops in place or is left running, as its `JobControl` decides.
            await self.until(drained_and_handed_over)
            await self._do_the_work(host=key.partition("/")[2])
            # With the impact `host_loss`, the host is retired and does not come back.
            await self.until(host_is_back_and_uncordoned)
            # The tasks that were healthy here before the drain, wherever they run now.
            await self.until(its_tasks_are_healthy)
        except calls.StepRefused as refusal:
            if refusal.type != HostFlagged.code:
                raise
            # The step after a failed action, a failed profile check or a timeout refuses like this.
            # A missing host must reconnect. A failed one waits for `tw maintenance resume`, which
            # tries it again, or `done`. Then `finish` restarts this workflow at the stored phase.
            await self.until(flag_is_cleared)
        await self.finish(finish_host)

    async def _do_the_work(self, host: str) -> None:
        """Runs the maintenance's action. Without one, waits for its duration or for a person."""
        interval = _FIRST_POLL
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
            await self.wait(interval, f"{action.action} is running on {host}")
            interval = min(interval * 1.3, _SLOWEST_POLL)
