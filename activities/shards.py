"""`ShardMigration`'s activity."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from ..schemas.messages.looks import Looked
from ..schemas.messages.shards import HAND_OVER_JOBS, WAKE_KIND
from ..schemas.names import shard_queue
from ..schemas.tables.shards import ShardMove
from ..store.db import outbox
from ..store.directory import shards
from .context import Control, attended

_CALL = timedelta(seconds=5)
_AT_ONCE = 32
_PAUSE = 0.5
# How long a live shard gets to finish its calls to hosts and controllers.
_GRACE = 20.0


async def find_on_other_shard(temporal: Client, job: str, shard: str) -> WorkflowExecution | None:
    """The job's `JobControl`, if it runs on another shard than this."""
    try:
        run = await temporal.get_workflow_handle(f"job/{job}").describe(rpc_timeout=_CALL)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise
    is_running = run.status == WorkflowExecutionStatus.RUNNING
    return run if is_running and run.task_queue != shard_queue(shard) else None


async def end_on_other_shard(temporal: Client, run: WorkflowExecution) -> None:
    """Safe at any moment: the next run starts from PostgreSQL and sends its commands again."""
    handle = temporal.get_workflow_handle(run.id, run_id=run.run_id)
    try:
        await handle.terminate(reason="the job belongs to another shard now", rpc_timeout=_CALL)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


class Migrations:
    def __init__(self, control: Control) -> None:
        self._control, self._call = control, control.database.call

    @activity.defn(name=HAND_OVER_JOBS)
    async def hand_over(self, entitlement: str) -> Looked:
        return await attended(self._look(entitlement))

    async def _look(self, entitlement: str) -> Looked:
        stamp = await self._call(outbox.begin_look, WAKE_KIND, entitlement)
        moving = await self._call(shards.open_move, entitlement)
        again = None if moving is None or await self._bring_over(moving) else _PAUSE
        await self._call(outbox.end_look, WAKE_KIND, entitlement, stamp, again)
        return Looked(again=again, history_limit=self._control.settings.history_limit)

    async def _bring_over(self, moving: ShardMove) -> bool:
        """A live shard hands its workflows over by itself. A dead one's are ended."""
        temporal = self._control.temporal
        running = await self._running_on(moving.source)
        jobs, alive, age = await self._call(shards.jobs_to_hand_over, moving, running)
        patient = set(map(shard_queue, alive)) if age < _GRACE else set()
        left, ended, turns = [], [], asyncio.Semaphore(_AT_ONCE)

        async def visit(job: str) -> None:
            async with turns:
                run = await find_on_other_shard(temporal, job, moving.target)
                if run and run.task_queue in patient:
                    left.append(job)
                elif run:
                    await end_on_other_shard(temporal, run)
                    ended.append(job)

        await asyncio.gather(*map(visit, jobs))
        return await self._call(shards.note_hand_over, moving, len(left), ended)

    async def _running_on(self, shard: str | None) -> frozenset[str]:
        """Finds those with nothing pending in PostgreSQL too. One that is missed here is ended by
        the dispatcher, when it leaves a wake unanswered."""
        query = f"TaskQueue = '{shard_queue(shard or '')}' AND ExecutionStatus = 'Running'"
        jobs = set()
        with suppress(RPCError):
            async for run in self._control.temporal.list_workflows(query, rpc_timeout=_CALL):
                jobs.add(run.id.removeprefix("job/"))
        return frozenset(jobs)
