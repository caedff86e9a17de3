"""Work that sets each workflow going on a dev stack with two shards and three hosts."""

import asyncio
from contextlib import closing

from opentwine.activities import swaps
from opentwine.planning.rebalance import Move, Swap
from opentwine.sdk import Client
from opentwine.store.db import Database
from support.waiting import wait_until

QUIET = {"TW_SUSPECT_AFTER": "2m", "TW_LOST_AFTER": "5m"}
# Nobody runs it, so whatever it is asked waits for `tw job approve`.
ABSENT_CONTROLLER = {"name": "absent"}


def job(name, **fields):
    update = {"min_healthy": "0s"} | fields.pop("update", {})
    return {"name": name, "command": ["sleep", "3600"], "update": update, **fields}


class Scenes:
    def __init__(self, stack):
        self.stack = stack
        self.api = Client(stack.env["TW_URL"], stack.env["TW_TOKEN"])

    def deploy(self, spec):
        self.api.jobs.apply(spec)
        self.settle(spec["name"])

    def settle(self, name):
        wait_until(lambda: self.api.jobs.summary(name), holds=lambda found: found.settled)

    def remove(self, name):
        self.api.jobs.delete(name, volumes=True)
        wait_until(lambda: name not in [each.name for each in self.api.jobs.list()])

    def with_temporal(self, work, *, direct=True):
        async def connected():
            return await work(await self.stack.temporal_client(direct=direct))

        return asyncio.run(connected())

    def has_continued(self, workflow):
        async def count(temporal):
            query = f"WorkflowType = '{workflow}' AND ExecutionStatus = 'ContinuedAsNew'"
            return (await temporal.count_workflows(query)).count

        return self.with_temporal(count) > 0

    def hold_restart(self, name):
        """Leaves the job with a `JobControl` that keeps calling a controller."""
        self.deploy(job(name, controller=ABSENT_CONTROLLER))
        self.api.jobs.restart(name)
        wait_until(lambda: list(self.api.jobs.operations(name)))

    def swap_hosts(self, name, meanwhile=lambda: None):
        """Trades the host of a held job for a free one. Returns where the job was to go."""
        source = self.api.jobs.status(name).tasks[0].host
        free = next(self.api.hosts.list(free=True)).name
        move = Move(name, 0, source, free, "power", "to try it")
        swap = Swap(source, "default", free, None, (move,), "to try it")
        with closing(Database(self.stack.env["TW_DATABASE_URL"])) as database:
            assert database.run(swaps.begin, "a test", swap)
        wait_until(lambda: "rebalance" in [op.cause for op in self.api.jobs.operations(name)])
        meanwhile()
        self.api.jobs.approve(name)
        wait_until(lambda: self.api.jobs.status(name).tasks[0], holds=lambda t: t.host == free)
        self.settle(name)

    def change_shard(self):
        present = self.api.entitlements.status("default").shard
        target = "shard-1" if present == "shard-2" else "shard-2"
        self.api.shards.move("default", target)
        wait_until(lambda: self.api.shards.latest_move("default").ended_at)
        assert self.api.entitlements.status("default").shard == target

    def roll_globally(self, name):
        self.api.regions.apply(job(name, regions=[{"name": "local", "bake": "1s"}]))
        return wait_until(lambda: self.api.regions.status(name), holds=lambda s: s.ended_at)

    def steer_a_rollout(self):
        """A canary that is paused, resumed and aborted by updates, and then reverted."""
        self.deploy(job("web", count=2, ports={"http": "auto"}))
        update = {"canary": 1, "auto_revert": True}
        spec = job("web", count=2, ports={"http": "auto"}, env={"RELEASE": "2"}, update=update)
        workflow = self.api.jobs.apply(spec).workflow_id
        wait_until(lambda: self.api.jobs.summary("web").state == "canary")

        async def steer(temporal):
            for action in ("pause", "resume", "abort"):
                await temporal.get_workflow_handle(workflow).execute_update(action)

        self.with_temporal(steer, direct=False)
        wait_until(lambda: self.api.jobs.summary("web").revision == 3)
        self.settle("web")

    def maintain(self, name, hosts):
        self.api.maintenances.apply({"name": name, "hosts": hosts, "run": "noop"})
        wait_until(lambda: self.api.maintenances.status(name).state == "done")

    def lend_and_recall(self):
        api = self.api
        api.profiles.apply({"name": "busy", "sysctls": {"net.core.somaxconn": 2048}})
        api.entitlements.apply({"name": "shop", "profile": "busy", "lend": {}})
        api.entitlements.apply({"name": "research", "opportunistic": True})
        self.deploy(job("till", entitlement="shop", count=3, placement={"max_per_host": 1}))
        api.jobs.scale("till", 1)
        self.deploy(job("fit", entitlement="research", type="batch"))
        api.entitlements.recall("shop", deadline="60s", keep_for="10m")
        wait_until(lambda: all(loan.ended_at for loan in api.entitlements.loans("shop")))
        self.remove("fit")

    def copy_a_volume(self):
        """A backup, a move and a restore. The job stays, with its schedule of backups."""
        volumes = self.api.volumes
        data = {"path": "/data", "copy_on_move": True, "backup": {"schedule": "0 3 1 1 *"}}
        self.deploy(job("ledger", entitlement="shop", volumes={"data": data}))
        source = self.api.jobs.status("ledger").tasks[0].host
        target = next(host.name for host in self.api.hosts.list() if host.name != source)

        def finish(work):
            wait_until(lambda: volumes.work("ledger", work.id), holds=lambda w: w.phase == "done")

        finish(*volumes.back_up("ledger"))
        finish(volumes.move("ledger", 0, target))
        finish(volumes.restore("ledger", 0))
        self.settle("ledger")

    def run_schedules(self):
        self.deploy(job("nightly", entitlement="shop", type="batch", schedule="0 3 1 1 *"))
        autoscale = {"min": 1, "max": 2, "target": "50%"}
        self.deploy(job("elastic", entitlement="shop", autoscale=autoscale))

        async def trigger(temporal):
            names = [each.id async for each in await temporal.list_schedules()]
            assert len(names) >= 3, names
            for name in names:
                await temporal.get_schedule_handle(name).trigger()

        wait_until(lambda: self.with_temporal(trigger) or True)
        wait_until(lambda: self.api.jobs.summary("nightly").state == "running")
