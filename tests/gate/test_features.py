"""Jobs that use what only some hosts can do, through the gate on hosts in memory."""

import pytest

from opentwine.schemas.features import ALL_FEATURES
from support.world import World

LIVENESS = {"liveness": {"command": ["true"]}}
UPDATE = {"update": {"min_healthy": "0s", "max_unavailable": 1}}
VOLUME = {"volumes": {"data": {"path": "/data", "movable": True}}}
WHY = "the feature liveness (it needs a newer agent)"


@pytest.fixture
def world():
    """Every agent is of release 0.1.0."""
    world = World()
    for host in world.hosts.values():
        host.features = ()
    return world


def running(world):
    """For each host that runs a task, whether the task has the liveness check."""
    machines = world.machines.items()
    return {name: bool(p.spec.liveness) for name, each in machines for _, p in each.running()}


def test_a_new_job_waits_for_a_host_with_the_feature_and_says_so(world):
    job = world.apply(**LIVENESS, **UPDATE)
    world.idle_for(10)
    assert running(world) == {}
    assert f"lack {WHY}" in job.state.job.waiting

    world.hosts["host-4"].features = ALL_FEATURES
    world.run()
    assert running(world) == {"host-4": True}


def test_a_task_moves_to_a_newer_agent_and_runs_where_it_is_until_there_is_one(world):
    world.apply(**UPDATE)
    world.run()
    (old,) = running(world)

    job = world.apply(**LIVENESS, **UPDATE)
    for _ in range(10):
        world.step()
        assert running(world) == {old: False}
    assert WHY in job.state.job.waiting

    new = next(name for name in world.hosts if name != old)
    world.hosts[new].features = ALL_FEATURES
    world.run()
    assert running(world) == {new: True}


@pytest.mark.parametrize("fields", [VOLUME, {"type": "system", "placement": {"whole_fleet": True}}])
def test_a_task_that_belongs_to_its_host_waits_there_for_the_agent_s_upgrade(world, fields):
    world.apply(**fields, **UPDATE)
    world.run()
    first, *others = before = running(world)
    for name in world.hosts.keys() - {first}:
        world.hosts[name].features = ALL_FEATURES

    job = world.apply(**fields, **LIVENESS, **UPDATE)
    world.idle_for(60)
    assert running(world) == {first: False} | dict.fromkeys(others, True)
    assert f"{first} lacks {WHY}" in job.state.job.waiting

    world.hosts[first].features = ALL_FEATURES
    world.run()
    assert running(world) == dict.fromkeys(before, True)
    assert world.deleted_volumes == []
