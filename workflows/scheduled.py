"""The workflows that Temporal Schedules start. They only propose: `JobControl` carries out."""

from temporalio import workflow

from ..schemas.messages import scheduled
from ..schemas.messages.scheduled import ScaledPage, Trouble
from . import steps


@workflow.defn(name=scheduled.AUTOSCALE)
class Autoscale:
    """Decides the count of every autoscaled job, a page of jobs at a time."""

    @workflow.run
    async def run(self) -> None:
        after: str | None = ""
        while after is not None:
            after = (await steps.control(scheduled.SCALE_JOBS, ScaledPage, after)).next


@workflow.defn(name=scheduled.REBALANCE)
class Rebalance:
    """Looks twice, so that a burst of load moves nothing. Returns the number of moves."""

    @workflow.run
    async def run(self) -> int:
        trouble = await steps.control(scheduled.FIND_TROUBLE, Trouble)
        if not trouble.hosts:
            return 0
        await workflow.sleep(trouble.confirm_after)
        return await steps.control(scheduled.RELIEVE_TROUBLE, int, trouble)


@workflow.defn(name=scheduled.CRON_RUN)
class CronRun:
    """Begins a cron job's run, unless the last one is still going. Returns whether it did."""

    @workflow.run
    async def run(self, job: str) -> bool:
        return await steps.control(scheduled.START_CRON_RUN, bool, job)
