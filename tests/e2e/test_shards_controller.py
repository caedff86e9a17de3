"""The two cases in section 3 of the Twine paper (Tang et al., OSDI 2020), through the real gate."""

import asyncio
import random
from collections import Counter

import pytest

from opentwine.sdk import Client, hold
from opentwine.sdk.controllers import Shards
from opentwine.sdk.worker import Gateway, serve_controller
from opentwine.workers.simulated import FleetEntry, SimulatedFleet
from support.waiting import eventually

SEVEN = dict(enumerate(["AC", "BD", "AB", "C", "B", "AD", "CD"]))
TINY = {"kind": "job", "command": ["serve"], "resources": {"cpu": 0.1, "memory": "64Mi"}}


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=0, env={"TW_LOST_AFTER": "1h"})


@pytest.fixture
def client(stack):
    with Client(stack.env["TW_URL"], stack.env["TW_TOKEN"]) as client:
        yield client


def fleet_of(stack, client, pool, numbers):
    """Each host is a power domain of its own."""
    entries = []
    for number in numbers:
        name, place = f"{pool}-{number}", {"power_domain": f"pd-{number}", "labels": {"pool": pool}}
        facts = {"name": name, "cpu_milli": 18_000, "memory": 2**36, "disk": 2**40, **place}
        entries.append(FleetEntry(facts=facts, token=client.tokens.create("host", host=name).token))
    return SimulatedFleet(entries, [stack.env["TW_URL"]])


async def summary_when(client, job, holds):
    def look():
        return asyncio.to_thread(client.jobs.summary, job)

    return await eventually(look, 900, holds=holds, interval=0.3)


@pytest.mark.slow
async def test_tasks_that_share_a_shard_with_a_failed_one_are_held(stack, client):
    spec = TINY | {
        "name": "seven",
        "count": 7,
        "placement": {"max_per_host": 1, "require": {"pool": "small"}},
        "update": {"max_unavailable": 7, "min_healthy": "0s"},
        "controller": {"builtin": "shards", "shards": {i: [*s] for i, s in SEVEN.items()}},
    }
    async with fleet_of(stack, client, "small", range(7)) as fleet:
        await asyncio.to_thread(client.jobs.apply, spec)
        await summary_when(client, "seven", lambda job: job.settled and job.healthy == 7)
        failed = client.jobs.status("seven").tasks[3].host
        await fleet.silence(failed)
        await eventually(lambda: client.hosts.status(failed).state == "suspect")
        await asyncio.to_thread(client.jobs.apply, spec | {"env": {"RELEASE": "2"}})

        def not_updated():
            return [task.index for task in client.jobs.status("seven").tasks if task.revision == 1]

        await eventually(not_updated, holds=[0, 3, 6].__eq__)
        await summary_when(client, "seven", lambda job: "with task 3" in job.waiting)
        assert not_updated() == [0, 3, 6]
        fleet.revive(failed)
        await summary_when(client, "seven", lambda job: job.settled and job.revision == 2)
        assert not_updated() == []
    approvals = client.events.list(job="seven", kind="operations.approved")
    for batch in (event.data["tasks"] for event in approvals if event.data["kind"] == "restart"):
        assert max(Counter("".join(SEVEN[index] for index in batch)).values()) == 1


class Watched(Shards):
    """Cuts the power once the first batch has been approved, and checks every later answer."""

    def __init__(self):
        super().__init__()
        self.batches, self.doubled = [], set()
        self.first_batch_is_out, self.power_is_cut = asyncio.Event(), asyncio.Event()

    async def decide(self, request):
        if self.batches and not self.power_is_cut.is_set():
            self.first_batch_is_out.set()
            return hold("the test is cutting the power", retry_after=0.5)
        response = await super().decide(request)
        down = set(request.unhealthy)
        if self.power_is_cut.is_set():
            down |= {task.index for task in request.tasks if task.host == "large-0"}
        batch = {op.task for op in request.pending if op.id in response.ack} - down
        if batch:
            self.batches.append(batch)
            lost = Counter(shard for index in down | batch for shard in self.shards[index])
            self.doubled |= {s for index in batch for s in self.shards[index] if lost[s] > 1}
        return response


def is_held_by_a_shard(client):
    return any("shares shard" in op.reason for op in client.jobs.operations("kv", limit=100))


@pytest.mark.timeout(1200)
@pytest.mark.slow
async def test_a_release_of_1000_tasks_finishes_through_a_power_failure(stack, client):
    spec = TINY | {
        "name": "kv",
        "count": 1000,
        "placement": {"max_per_host": 50, "require": {"pool": "large"}},
        "update": {"max_unavailable": "40%", "min_healthy": "0s"},
        "controller": {"name": "kv"},
    }
    controller, gateway = Watched(), Gateway.from_environment(stack.env)
    serving = asyncio.create_task(serve_controller(controller, "kv", gateway=gateway))
    try:
        async with fleet_of(stack, client, "large", range(20)) as fleet:
            await asyncio.to_thread(client.jobs.apply, spec)
            await summary_when(client, "kv", lambda job: job.settled and job.healthy == 1000)
            domains = {}
            for task in client.jobs.status("kv").tasks:
                domains.setdefault(task.host, []).append(task.index)
            rng, controller.shards = random.Random(1), {index: [] for index in range(1000)}
            for shard in range(15_000):
                for host in rng.sample(sorted(domains), 3):
                    controller.shards[rng.choice(domains[host])].append(str(shard))

            await asyncio.to_thread(client.jobs.apply, spec | {"env": {"RELEASE": "2"}})
            await asyncio.wait_for(controller.first_batch_is_out.wait(), 120)
            await fleet.silence("large-0")
            await eventually(lambda: client.hosts.status("large-0").state == "suspect")
            assert len(domains["large-0"]) == 50
            controller.power_is_cut.set()

            # Nearly every task shares a shard with one of the 50, and waits for its replacement.
            await eventually(lambda: asyncio.to_thread(is_held_by_a_shard, client), interval=0.5)
            async with fleet_of(stack, client, "large", [20]):
                client.hosts.fence("large-0")
                job = await summary_when(client, "kv", lambda job: job.settled)
                revisions = {task.revision for task in client.jobs.status("kv").tasks}
    finally:
        serving.cancel()
    assert (job.rollout.state, job.revision, job.healthy) == ("succeeded", 2, 1000)
    assert revisions == {2}
    assert len(controller.batches[0]) > 40 and not controller.doubled
