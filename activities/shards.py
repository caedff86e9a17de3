"""The steps of `ShardMigration`. The key is the entitlement that has been moved."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from ..schemas.errors import Unavailable
from ..schemas.names import shard_queue
from ..schemas.settings import Settings
from ..schemas.tables.shards import ShardMove
from ..store.db import Transaction
from ..store.directory import homes, shards
from ..store.shard import region_copies
from .context import Control
from .steps import Wait, condition, last_step, remote_step

_CALL = timedelta(seconds=5)
_AT_ONCE = 32
_POLL = 0.5
# How long a live shard has to finish its calls to hosts and controllers.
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


async def _still_on_old_shard(control: Control, move: ShardMove) -> list[WorkflowExecution]:
    """If this misses a workflow, the dispatcher terminates it once it ignores a signal."""
    query = f"TaskQueue = '{shard_queue(move.source or '')}' AND ExecutionStatus = 'Running'"
    temporal, listed = await control.temporals.of_shard(move.source or ""), set()
    with suppress(RPCError):
        async for run in temporal.list_workflows(query, rpc_timeout=_CALL):
            listed.add(run.id.removeprefix("job/"))
    jobs = await control.database.call(shards.busy_jobs, move.entitlement, frozenset(listed))
    runs = []
    for at in range(0, len(jobs), _AT_ONCE):
        calls = (
            find_on_other_shard(temporal, job, move.target) for job in jobs[at : at + _AT_ONCE]
        )
        runs += await asyncio.gather(*calls)
    return list(filter(None, runs))


def _changes_temporal(control: Control, move: ShardMove) -> bool:
    return control.settings.temporal_of(move.source) != control.settings.temporal_of(move.target)


async def _end_on_old_shard(control: Control, move: ShardMove) -> list[str]:
    """Returns the jobs whose workflows it has terminated."""
    runs = await _still_on_old_shard(control, move)
    temporal = await control.temporals.of_shard(move.source or "")
    await asyncio.gather(*(end_on_other_shard(temporal, run) for run in runs))
    return [run.id.removeprefix("job/") for run in runs]


@condition
@remote_step
async def old_shard_hands_over(control: Control, entitlement: str) -> Wait | int | None:
    """A live shard moves each `JobControl` over once its calls have ended. Returns the epoch."""
    call = control.database.call
    if (move := await call(shards.open_move, entitlement)) is None:
        return None
    if _changes_temporal(control, move):
        return move.epoch
    alive = set(map(shard_queue, await call(shards.live_shards)))
    left = [run for run in await _still_on_old_shard(control, move) if run.task_queue in alive]
    age = await call(shards.note_jobs_left, move, len(left))
    if left and age < _GRACE:
        return Wait(f"waits for {len(left)} job(s) to finish their calls on {move.source}", _POLL)
    return move.epoch


@remote_step
async def restart_the_rest_on_new_shard(control: Control, entitlement: str, epoch: int) -> None:
    """Terminates the workflows that a dead or slow shard has. The outbox restarts them."""
    move = await control.database.call(shards.open_move, entitlement)
    if not move or move.epoch != epoch:
        return
    if _changes_temporal(control, move):
        # The old Temporal may be dead. A workflow that is left in it ends at its next round.
        with suppress(RPCError, Unavailable, TimeoutError):
            await asyncio.wait_for(_end_on_old_shard(control, move), _CALL.total_seconds())
        jobs = await control.database.call(shards.busy_jobs, entitlement)
    else:
        jobs = await _end_on_old_shard(control, move)
    await control.database.call(shards.restart_jobs, jobs)


@last_step
def finish_move(tx: Transaction, settings: Settings, entitlement: str, epoch: int | None) -> bool:
    """Returns True if the entitlement has been moved again meanwhile."""
    # Whoever sees that the move has ended must not find the new database still frozen.
    region_copies.copy_entitlements(homes.of_entitlement(tx, entitlement))
    shards.end_move(tx, entitlement, epoch)
    shards.begin_store_moves(tx)
    return bool(shards.open_move(tx, entitlement) or shards.moving_in(tx, entitlement))
