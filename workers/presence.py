"""A scheduler's regular check-in, which also reports its count of failed workflow tasks."""

import socket
import uuid

from temporalio.runtime import MetricBuffer

from ..activities.context import Control
from ..activities.temporals import check_namespace
from ..store.db import Database
from ..store.directory import shards

# Room for every measurement that Temporal's library takes between two check-ins.
_BUFFER_SIZE = 50_000
_TASK_FAILED = "workflow_task_execution_failed"


class Presence:
    def __init__(self, database: Database, shard: str) -> None:
        self._database, self._shard = database, shard
        self.measurements = MetricBuffer(_BUFFER_SIZE)
        self._process = shards.Process(uuid.uuid4().hex, socket.gethostname())
        self._failures = 0

    async def check_in(self, control: Control) -> None:
        self._failures += sum(
            int(update.value)
            for update in self.measurements.retrieve_updates()
            if update.metric.name.endswith(_TASK_FAILED)
        )
        # A shard counts as alive, and gets new entitlements, only while its own stores answer.
        if control.settings.temporal_of(self._shard):
            await check_namespace(await control.temporals.of_shard(self._shard))
        if (own := self._database.of_shard(self._shard)) is not self._database:
            await own.call(lambda tx: tx.now)
        await self._database.call(shards.check_in, self._shard, self._process, self._failures)
        self._failures = 0
