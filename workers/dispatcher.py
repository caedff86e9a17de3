"""Turns the outbox's entries into signals. See `store/db/outbox.py`."""

import asyncio
import logging
from dataclasses import dataclass
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from ..activities.shards import end_on_other_shard, find_on_other_shard
from ..schemas import names
from ..schemas.messages import rollout
from ..schemas.messages.job_control import JobControlInput
from ..store.db import Database, outbox
from ..store.db.notifications import Notifications
from ..store.db.transaction import OUTBOX_CHANNEL
from ..workflows.calls import WORKFLOW_TASK_TIMEOUT
from ..workflows.registry import BY_KIND

log = logging.getLogger(__name__)

_CALL = timedelta(seconds=5)
_RETRY = 1.0


@dataclass(frozen=True)
class _Target:
    workflow: str
    id: str
    queue: str
    argument: object


def _target(due: outbox.Due) -> _Target:
    if due.kind == names.JOB:
        shard = due.shard or ""
        epoch = due.shard_epoch or 0
        given = JobControlInput(job=due.key, shard=shard, shard_epoch=epoch, local_rounds=True)
        return _Target("JobControl", f"job/{due.key}", names.shard_queue(shard), given)
    if due.kind == names.ROLLOUT:
        resume = {"resume": int(due.key)}
        return _Target(rollout.WORKFLOW, due.workflow_id or "none", names.MAIN_QUEUE, resume)
    return _Target(BY_KIND[due.kind].__name__, f"{due.kind}/{due.key}", names.MAIN_QUEUE, due.key)


class Dispatcher:
    def __init__(
        self,
        database: Database,
        temporal: Client,
        notifications: Notifications,
        shard: str,
        shard_temporal: Client | None = None,
    ) -> None:
        self._database, self._temporal, self._shard = database, temporal, shard
        self._notifications, self._shard_temporal = notifications, shard_temporal or temporal

    async def deliver(self) -> None:
        with self._notifications.watch(OUTBOX_CHANNEL, [""]) as watch:
            while True:
                due = await self._database.call(outbox.claim_due, self._shard)
                await asyncio.gather(*map(self._deliver, due))
                if len(due) < outbox.CLAIM_LIMIT:
                    await watch.wait(0.5)

    async def _deliver(self, due: outbox.Due) -> None:
        target = _target(due)
        temporal = self._shard_temporal if due.kind == names.JOB else self._temporal
        try:
            if due.over:
                handle = temporal.get_workflow_handle(target.id)
                await handle.signal(names.CHANGED_SIGNAL, rpc_timeout=_CALL)
                await self._database.call(outbox.drop, due.kind, due.key)
                return
            if due.kind == names.JOB and due.unanswered:
                # Its workflow may be left on the queue of a shard that has died.
                misplaced = await find_on_other_shard(temporal, due.key, self._shard)
                if misplaced:
                    await end_on_other_shard(temporal, misplaced)
            await temporal.start_workflow(
                target.workflow,
                target.argument,
                id=target.id,
                task_queue=target.queue,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                start_signal=names.CHANGED_SIGNAL,
                rpc_timeout=_CALL,
            )
        except RPCError as error:
            if due.over and error.status == RPCStatusCode.NOT_FOUND:
                await self._database.call(outbox.drop, due.kind, due.key)
                return
            log.warning("cannot signal %s: %s", target.id, error.message)
            await self._database.call(outbox.release_claim, due.kind, due.key, _RETRY)
