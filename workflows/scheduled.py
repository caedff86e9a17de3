"""The workflows that Temporal Schedules start. They change jobs, and `JobControl` does the rest."""

from temporalio import workflow

from ..planning.diff import name_some
from ..schemas.messages import scheduled
from ..schemas.messages.scheduled import ScaledPage, Trouble
from . import calls


@workflow.defn(name=scheduled.AUTOSCALE)
class Autoscale:
    """Decides the count of every autoscaled job, a page of jobs at a time."""

    @workflow.run
    async def run(self) -> None:
        after: str | None = ""
        while after is not None:
            calls.set_details(f"scaling the jobs after {after!r}")
            after = (
                await calls.control(
                    scheduled.SCALE_JOBS,
                    ScaledPage,
                    after,
                    summary=f"scale the jobs after {after!r}",
                )
            ).next


@workflow.defn(name=scheduled.REBALANCE)
class Rebalance:
    """Measures twice, so that a burst of load moves nothing. Returns the number of moves."""

    @workflow.run
    async def run(self) -> int:
        trouble = await calls.control(
            scheduled.FIND_TROUBLE, Trouble, summary="find overloaded hosts"
        )
        if not trouble.hosts:
            return 0
        hosts = name_some(trouble.hosts)
        calls.set_details(f"overloaded: {hosts}")
        await workflow.sleep(trouble.confirm_after, summary="wait in case the load passes")
        return await calls.control(
            scheduled.RELIEVE_TROUBLE, int, trouble, summary=f"move tasks off {hosts}"
        )


@workflow.defn(name=scheduled.CRON_RUN)
class CronRun:
    """Begins a cron job's run, unless the last one is still going. Returns whether it did."""

    @workflow.run
    async def run(self, job: str) -> bool:
        calls.set_details(f"beginning a run of {job}")
        return await calls.control(
            scheduled.START_CRON_RUN, bool, job, summary=f"begin a run of {job}"
        )
