"""Each process is killed in mid-rollout. Workflows are also made to continue as new all along."""

import itertools

import pytest

from support.waiting import wait_until
from support.witness import Witness

COUNT = 6
_versions = itertools.count(2)


@pytest.fixture(scope="module")
def job(new_module_stack, tmp_path_factory):
    stack = new_module_stack(hosts=2, env={"TW_HISTORY_LIMIT": "60", "TW_LOST_AFTER": "5m"})
    update = {"max_unavailable": 2, "min_healthy": "700ms", "auto_revert": True}
    job = Witness(stack, tmp_path_factory.mktemp("job"), "steady", count=COUNT, update=update)
    job.deploy(1)
    return job


@pytest.mark.parametrize("victim", ["scheduler", "server", "temporal", "postgres", "host-1"])
def test_the_rollout_finishes_within_budget_and_restarts_no_task_twice(job, victim):
    version = next(_versions)
    rollout = job.submit(version)["rollout"]
    wait_until(lambda: job.starts(version), interval=0.01)
    job.stack.crash(victim)
    assert len(job.starts(version)) < COUNT
    job.stack.start(victim)
    job.wait(lambda status: status["settled"])
    job.wait_for_tasks(version)
    assert job.stack.get(f"rollouts/{rollout}")["state"] == "succeeded"
    assert sorted(job.starts(version)) == list(range(COUNT))
    assert job.fewest_up(COUNT) >= COUNT - 2
