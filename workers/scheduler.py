"""`tw scheduler`: runs workflows and control activities, and one shard's allocator."""

import asyncio
import gc
import os
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from ..activities import temporals
from ..activities.context import Control
from ..activities.registry import main_activities, shard_activities
from ..activities.starved_jobs import StarvedJobs
from ..schemas import names
from ..schemas.errors import BadInput
from ..schemas.settings import Settings
from ..schemas.units import check_name
from ..store.broker import relay
from ..store.broker.fleet_cache import FleetCache
from ..store.db.notifications import Notifications
from ..store.db.transaction import OUTBOX_CHANNEL
from ..store.shard import autoscaling
from ..workflows import release_0_1
from ..workflows.registry import INTERCEPTORS, MAIN_WORKFLOWS, SHARD_WORKFLOWS
from . import exchange, process
from .dispatcher import Dispatcher
from .keys import KeyHolder
from .presence import Presence
from .schedules import Schedules

DEFAULT_SHARD = "shard-1"


def workflow_runner() -> SandboxedWorkflowRunner:
    # Importing these anew for each run would cost more than the run.
    restrictions = SandboxRestrictions.default.with_passthrough_modules(
        "opentwine", "pydantic_core"
    )
    return SandboxedWorkflowRunner(restrictions=restrictions)


def _worker(temporal: Client, queue: str, workflows: list[type], activities: list[Any]) -> Worker:
    return Worker(
        temporal,
        task_queue=queue,
        workflows=workflows,
        activities=activities,
        workflow_runner=workflow_runner(),
        interceptors=INTERCEPTORS,
        # A round runs inside its workflow task. In a burst, tasks must wait in Temporal's queue and
        # not for a thread here, where they would time out and have to be repeated.
        max_concurrent_workflow_tasks=12,
        # If this process dies, its cached workflows move to another one after this long.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        max_heartbeat_throttle_interval=timedelta(seconds=1),
    )


async def serve(shard: str, settings: Settings) -> None:
    database = await process.open_database(settings)
    presence = Presence(database, shard)
    temporal = await process.connect_temporal(settings, measurements=presence.measurements)
    await process.require_namespace(temporal)
    notifications = Notifications(database, [OUTBOX_CHANNEL, relay.ANSWER_CHANNEL])
    control = Control(settings, database, temporal, notifications, FleetCache(shard))
    shard_temporal = await process.open_shard_stores(control, shard)
    own = database.of_shard(shard)
    stores = [database] if own is database else [database, own]
    dispatchers = [
        Dispatcher(each, temporal, notifications, shard, shard_temporal) for each in stores
    ]
    starved = StarvedJobs(database, settings, control.fleet, shard)
    main_worker = _worker(
        temporal,
        names.MAIN_QUEUE,
        MAIN_WORKFLOWS,
        main_activities(control) + release_0_1.activities(),
    )
    shard_worker = _worker(
        shard_temporal, names.shard_queue(shard), SHARD_WORKFLOWS, shard_activities(control)
    )
    gc.freeze()
    # A big job's round makes many thousands of records, and no cycles among them.
    gc.set_threshold(50_000, 20, 20)
    await process.run_together(
        main_worker.run(),
        shard_worker.run(),
        notifications.run(stores),
        *(process.repeat("deliver signals", 0.5, each.deliver) for each in dispatchers),
        *exchange.loops(database, notifications, shard),
        process.repeat("find room for waiting jobs", 1, partial(asyncio.to_thread, starved.retry)),
        process.repeat(
            "use renewed certificates",
            1,
            lambda: temporals.renew(control.temporals.clients, [main_worker, shard_worker]),
        ),
        process.repeat("check in", 3, partial(presence.check_in, control)),
        KeyHolder(database, settings.secret_key, f"the scheduler of {shard}").run(),
        process.repeat("keep the schedules", 1, Schedules(database, temporal, settings).reconcile),
        process.repeat("forget old demand", 900, partial(own.call, autoscaling.forget_old)),
        process.repeat("sweep the relay", 60, partial(database.call, relay.sweep)),
    )


def main(shard: str | None = None) -> None:
    try:
        name = check_name(shard or os.environ.get("TW_SHARD") or DEFAULT_SHARD)
    except ValueError as error:
        raise BadInput(f"the shard: {error}") from None
    process.run_until_stopped(partial(serve, name))


if __name__ == "__main__":
    process.as_program(main)
