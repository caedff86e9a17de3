"""Every workflow is terminated just before each of its steps, and again just after it.

Temporal, PostgreSQL, the outbox and the workflows are real. The test plays the gate and the hosts.
"""

import asyncio
import inspect
from contextlib import suppress

import pytest
from temporalio import activity
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from opentwine.activities import (
    entitlements,
    global_commands,
    job_commands,
    lending,
    maintenance_commands,
    swaps,
)
from opentwine.activities.context import Control
from opentwine.activities.registry import main_activities
from opentwine.activities.steps import Step
from opentwine.formats.documents import parse_job
from opentwine.planning import jobs
from opentwine.planning.rebalance import Move, Swap
from opentwine.schemas import names
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.maintenance import MaintenanceSpec
from opentwine.schemas.messages import host_steps
from opentwine.schemas.pool import ProfileSpec
from opentwine.store.db import outbox
from opentwine.store.db.notifications import Notifications
from opentwine.store.db.transaction import OUTBOX_CHANNEL
from opentwine.store.directory import global_rollouts, shards
from opentwine.workers.dispatcher import Dispatcher
from opentwine.workers.scheduler import workflow_runner
from opentwine.workflows import registry
from support.bare_region import BareRegion
from support.waiting import eventually

HOSTS = ("a", "b")
SERVICE = {"kind": "job", "name": "web", "command": ["run"], "count": 2}


class Terminator(Interceptor):
    """Notes each termination as the step's name and "before" or "after"."""

    def __init__(self, client):
        self.client, self.done = client, set()

    def intercept_activity(self, next):
        return _Inbound(next, self)


class _Inbound(ActivityInboundInterceptor):
    def __init__(self, next, terminator):
        super().__init__(next)
        self._terminator = terminator

    async def execute_activity(self, input):
        if await self._terminate("before"):
            return None
        try:
            return await super().execute_activity(input)
        finally:
            await self._terminate("after")

    async def _terminate(self, when):
        info, done = activity.info(), self._terminator.done
        if (info.activity_type, when) in done:
            return False
        done.add((info.activity_type, when))
        run = self._terminator.client.get_workflow_handle(
            info.workflow_id, run_id=info.workflow_run_id
        )
        with suppress(RPCError):
            await run.terminate()
        return True


class Rig(BareRegion):
    # What hosts answer, in turn. The last answer is repeated.
    actions = profiles = ()

    def host_activities(self):
        def answer(queue):
            return {
                "state": queue.pop(0) if len(queue) > 1 else queue[0],
                "detail": "a test says so",
            }

        @activity.defn(name=host_steps.RUN_ACTION)
        async def run_action(_):
            return answer(self.actions)

        @activity.defn(name=host_steps.APPLY_PROFILE)
        async def apply_profile(_):
            return answer(self.profiles)

        return [run_action, apply_profile]

    async def until(self, query, expected):
        def rows():
            self.settle()
            self.sql("DELETE FROM cleanups RETURNING job")
            return self.sql(query)

        await eventually(
            lambda: asyncio.to_thread(rows), 120, holds=lambda found: found == expected
        )

    async def ends_with_every_step_hit(self, *workflows):
        await self.until("SELECT kind, key FROM outbox WHERE kind NOT IN ('job', 'handoff')", [])
        modules = {inspect.getmodule(workflow) for workflow in workflows}
        steps = {s.name for module in modules for s in vars(module).values() if isinstance(s, Step)}
        wanted = {(step, when) for step in steps for when in ("before", "after")}
        assert steps and wanted - self.terminator.done == set()


@pytest.fixture
async def rig(database, temporal, monkeypatch):
    monkeypatch.setattr(outbox, "REDELIVERY", 0.5)
    rig = Rig(database, monkeypatch)
    rig.settings = rig.settings.model_copy(update={"owners_turn": 0.0})
    for host in HOSTS:
        rig.add_host(host)
    rig.sql("UPDATE hosts SET actions = '{fix}' RETURNING name")
    client = await Client.connect(temporal.address, data_converter=pydantic_data_converter)
    notifications, rig.terminator = Notifications(database, [OUTBOX_CHANNEL]), Terminator(client)
    control = Control(rig.settings, database, client, notifications)
    workers = [
        Worker(client, task_queue=names.host_queue(h), activities=rig.host_activities())
        for h in HOSTS
    ]
    workers.append(
        Worker(
            client,
            task_queue=names.MAIN_QUEUE,
            workflows=registry.MAIN_WORKFLOWS,
            activities=main_activities(control),
            workflow_runner=workflow_runner(),
            interceptors=[*registry.INTERCEPTORS, rig.terminator],
        )
    )
    dispatcher = Dispatcher(database, client, notifications, "a shard without jobs")
    tasks = [asyncio.create_task(each) for each in (notifications.run(), dispatcher.deliver())]
    running = [asyncio.create_task(worker.run()) for worker in workers]
    yield rig
    for task in tasks:
        task.cancel()
    async for run in client.list_workflows("ExecutionStatus = 'Running'"):
        with suppress(RPCError):
            await client.get_workflow_handle(run.id).terminate()
    await asyncio.gather(*(worker.shutdown() for worker in workers), *running)


async def hit(rig, step):
    await eventually(lambda: (step, "after") in rig.terminator.done)


async def test_rollouts_are_promoted_reverted_and_ordered(rig):
    update = {"canary": 1, "auto_revert": True, "min_healthy": 0}
    states = "SELECT state FROM rollouts ORDER BY id"
    rig.apply("web", count=2, update=update)
    rig.apply("web", count=2, update=update, env={"V": "2"})
    await hit(rig, "CanaryIsHealthy")
    rig.run(job_commands.run, SYSTEM, "web", jobs.pause)
    await hit(rig, "Promoted")
    rig.run(job_commands.run, SYSTEM, "web", jobs.promote)
    await hit(rig, "AllTasksUpdated")
    rig.run(job_commands.run, SYSTEM, "web", jobs.abort)
    rig.run(job_commands.run, SYSTEM, "web", jobs.resume)
    await rig.until(states, [("succeeded",), ("failed",), ("succeeded",)])

    rig.submit("client", after=["db"])
    await hit(rig, "EarlierJobsAreReady")
    rig.apply("db", update={"min_healthy": 0})
    await rig.until("SELECT state FROM rollouts WHERE job = 'client'", [("succeeded",)])
    await rig.ends_with_every_step_hit(registry.JobRollout)


async def test_a_maintenance_goes_through_a_failed_action_to_its_end(rig):
    rig.apply("web", count=1, volumes={"data": {"path": "/data"}})
    rig.actions = ["running", "failed", "failed", "succeeded"]
    spec = MaintenanceSpec(name="patch", hosts=list(HOSTS), run="fix")
    rig.run(maintenance_commands.apply, SYSTEM, spec, rig.settings)
    await rig.until("SELECT count(*) FROM maintenance_hosts WHERE state = 'failed'", [(1,)])
    await hit(rig, "FlagIsCleared")
    rig.actions = ["succeeded"]
    rig.run(maintenance_commands.resume, SYSTEM, "patch", rig.settings)
    await rig.until("SELECT state FROM maintenances", [("done",)])
    assert rig.status("web").healthy == 1
    await rig.ends_with_every_step_hit(registry.Maintenance)


async def test_a_profile_is_rolled_out_and_a_bad_one_quarantines_its_host(rig):
    def define(value):
        rig.run(
            entitlements.apply_profile,
            SYSTEM,
            ProfileSpec(name="p", sysctls={"net.core.somaxconn": value}),
        )

    rig.profiles = ["working", "working", "verified"]
    define("1")
    rig.entitle("default", profile="p")
    rig.submit("web", count=1, volumes={"data": {"path": "/data"}})
    await rig.until("SELECT profile_version, ready FROM hosts WHERE tenants > 0", [(1, True)])
    rig.profiles = ["failed"]
    define("2")
    await rig.until("SELECT count(*) FROM profile_failures", [(1,)])
    rig.profiles = ["verified"]
    rig.run(entitlements.retry_profile, SYSTEM, "p")
    await rig.until("SELECT profile_version, ready FROM hosts WHERE tenants > 0", [(2, True)])
    await rig.ends_with_every_step_hit(registry.HostProfileSwitch)


async def test_a_host_is_offered_lent_and_recalled(rig):
    rig.profiles = ["verified"]
    rig.entitle("shop", lend={})
    rig.entitle("spot", opportunistic=True)
    rig.apply("web", entitlement="shop", count=2, placement={"max_per_host": 1})
    rig.run(job_commands.run, SYSTEM, "web", jobs.scale, 1)
    await rig.until("SELECT count(*) FROM hosts WHERE offered", [(1,)])
    rig.submit("guest", entitlement="spot", count=1)
    await rig.until("SELECT count(*) FROM tasks WHERE job = 'guest' AND has_run", [(1,)])
    await hit(rig, "RecalledOrGivenBack")
    rig.run(lending.recall_all, SYSTEM, "shop", within=0)
    await rig.until("SELECT drain, ended_at > 0 FROM loans", [(None, True)])
    await rig.ends_with_every_step_hit(registry.ElasticHandoff)


async def test_one_swap_is_called_off_and_another_done(rig):
    def begin():
        (source,) = rig.places("web")
        (free,) = set(HOSTS) - {source}
        move = Move("web", 0, source, free, "cpu", "a test")
        assert rig.run(
            swaps.begin, "a test", Swap(source, "default", free, None, (move,), "a test")
        )
        return free

    rig.apply("web", count=1)
    begin()
    rig.sql("UPDATE drain_requests SET ends_at = 1 RETURNING id")
    await eventually(lambda: rig.events("swap.called_off"))
    await rig.until("SELECT FROM operations UNION ALL SELECT FROM outbox WHERE kind = 'swap'", [])
    free = begin()
    await rig.until("SELECT host FROM tasks WHERE serving", [(free,)])
    await rig.ends_with_every_step_hit(registry.HostSwap)


async def test_a_global_rollout_that_fails_its_bake_is_reverted(rig):
    rig.apply("web", count=2)
    update = {"auto_revert": True, "min_healthy": 0}
    spec = parse_job(SERVICE | {"update": update, "regions": [{"name": "local", "bake": "1h"}]})
    rig.run(global_commands.start, SYSTEM, "local", spec)
    await rig.until("SELECT journey #>> '{regions,0,state}' FROM global_rollouts", [("baking",)])
    await hit(rig, "RegionHasBaked")
    rig.sick.add("web")
    await rig.until("SELECT journey ->> 'state' FROM global_rollouts", [("reverting",)])
    rig.sick.clear()
    await rig.until("SELECT ended_at > 0 FROM global_rollouts", [(True,)])
    assert rig.run(global_rollouts.status, SYSTEM, "web").regions[0].state == "reverted"
    await rig.ends_with_every_step_hit(registry.GlobalRollout)


async def test_an_entitlement_moves_to_another_shard(rig):
    rig.run(shards.check_in, "old")
    rig.run(shards.check_in, "new")
    rig.run(shards.move, SYSTEM, "default", "new")
    await rig.until("SELECT target, ended_at > 0 FROM shard_moves", [("new", True)])
    await rig.ends_with_every_step_hit(registry.ShardMigration)
