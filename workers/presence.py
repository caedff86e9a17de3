"""A scheduler's regular check-in, which also reports its count of failed workflow tasks."""

import socket
import uuid

from temporalio.runtime import MetricBuffer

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

    async def check_in(self) -> None:
        self._failures += sum(
            int(update.value)
            for update in self.measurements.retrieve_updates()
            if update.metric.name.endswith(_TASK_FAILED)
        )
        await self._database.call(shards.check_in, self._shard, self._process, self._failures)
        self._failures = 0
