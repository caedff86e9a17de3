import json
import random
from collections import Counter

import pytest

from opentwine.schemas.job import JobSpec
from opentwine.sdk.controllers import Shards, builtin_controller
from opentwine.sdk.testing import SimulatedJob, approved_tasks, make_request, make_task

# The first case in section 3 of the Twine paper (Tang et al., OSDI 2020).
SEVEN = {1: "AC", 2: "BD", 3: "AB", 4: "C", 5: "B", 6: "AD", 7: "CD"}


def seven(pending, unhealthy=()):
    return make_request(map(make_task, SEVEN), pending, unhealthy, budget=7)


def worst_loss(shards, down):
    return max(Counter(shard for index in down for shard in shards[index]).values(), default=0)


def test_tasks_that_share_a_shard_never_restart_together():
    assert len(approved_tasks(Shards(SEVEN), seven([1, 3]))) == 1
    assert sorted(approved_tasks(Shards(SEVEN), seven(SEVEN))) == [4, 5, 6]


async def test_a_failed_task_holds_those_that_share_its_shards():
    response = await Shards(SEVEN).respond(seven([1, 7], unhealthy=[4]))
    assert response.ack == []
    assert response.reason == "task 1 shares shard C with task 4, down now"


def test_the_global_cap_counts_what_has_failed_and_repairs_are_free():
    controller = Shards(SEVEN, max_down=2, max_down_per_shard=3)
    first, *rest = approved_tasks(controller, seven(SEVEN, unhealthy=[4]))
    assert (first, len(rest)) == (4, 1)


def test_replicas_on_a_task_that_is_gone_count_as_down():
    assert approved_tasks(Shards({0: "A", 1: "B", 2: "A"}), make_request(2, [0, 1], budget=2)) == [
        1
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_keeps_the_caps_and_has_room_for_no_other_task(seed):
    rng = random.Random(seed)
    shards = {index: rng.sample("ABCDEFGHIJKLMNOPQRST", 3) for index in range(30)}
    cap, budget = rng.randint(1, 3), rng.randint(1, 20)
    request = make_request(30, range(1, 30), [0], budget=budget)
    batch = approved_tasks(Shards(shards, max_down_per_shard=cap), request)
    assert len(batch) <= budget and worst_loss(shards, [0, *batch]) <= cap
    left = set(range(1, 30)) - set(batch)
    assert len(batch) == budget or all(worst_loss(shards, [0, i, *batch]) > cap for i in left)


async def test_a_release_of_1000_tasks_finishes_through_a_power_failure():
    rng = random.Random(1)
    domains = [range(first, 1000, 20) for first in range(20)]
    shards = {index: [] for index in range(1000)}
    for shard in range(15_000):
        for domain in rng.sample(domains, 3):
            shards[rng.choice(domain)].append(str(shard))
    controller, job = Shards(shards), SimulatedJob(1000)

    job.rollout()
    first = [operation.task for operation in await job.step(controller)]
    assert len(first) > 40 and worst_loss(shards, first) == 1
    job.fail(*domains[0])
    while not job.record.finished:
        before = job.down
        approved = {operation.task for operation in await job.step(controller)} - before
        lost = Counter(shard for index in before | approved for shard in shards[index])
        assert all(lost[shard] == 1 for index in approved for shard in shards[index])
        assert len(job.record.downs) < 200
    assert {task.revision for task in job.tasks.values()} == {2}


@pytest.mark.parametrize(
    ("reply", "approved", "reason"),
    [
        ((200, json.dumps({0: [7], 1: [7], 2: [8]})), 2, "shares shard 7"),
        ((200, "{}"), 0, "empty map"),
        ((200, "<html>"), 0, "did not send JSON"),
        ((503, ""), 0, "status 503"),
    ],
)
async def test_the_map_may_come_from_a_task(reply, approved, reason):
    class Agents:
        async def http(self, index, port, path, method, body, timeout):
            assert (port, path, method) == ("admin", "/shards", "GET")
            return reply

    settings = {"builtin": "shards", "http": "/shards", "port": "admin"}
    spec = JobSpec(name="kv", command=["kv"], ports={"admin": "auto"}, controller=settings)
    response = await builtin_controller(spec, Agents()).respond(
        make_request(3, [0, 1, 2], budget=3)
    )
    assert len(response.ack) == approved
    assert reason in response.reason
