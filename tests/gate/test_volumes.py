"""Moves and restores of volumes: one copy is in use, and no write is lost."""

from random import Random

import pytest

from opentwine.planning import drains, jobs
from opentwine.planning.records import VolumeWork
from opentwine.planning.volumes import commands
from opentwine.schemas.errors import Conflict, NotFound, Refusal
from opentwine.schemas.taskcontrol import Response
from support.volume_world import GRACE, VolumeWorld
from support.world import approve_all

BACKUPS = [VolumeWork(1, 0, "backup", "default", "", 0, 0, 0, snapshot="abc123", volumes=["data"])]


def deploy(count=1, controller=None, seed=0, **volume):
    world = VolumeWorld(hosts=6, seed=seed)
    job = world.apply(
        count=count,
        update={"min_healthy": "0s", "max_unavailable": 1},
        placement={"max_per_host": 1},
        volumes={"data": {"path": "/data", "size": "1Gi", **volume}},
        controller=controller,
    )
    world.run()
    return world, job, job.state.tasks[0].host


def free_host(world, job):
    return next(name for name in world.hosts if all(name != h for _, h in job.state.placements))


def move(world, job, to=None, index=0):
    to = to or free_host(world, job)
    world.command("job", commands.move, index, world.hosts[to])
    return to


def phase(job):
    return job.state.volume_work[-1].phase if job.state.volume_work else None


def test_a_task_moves_with_every_write_and_its_old_copy_outlasts_the_grace_period():
    world, job, source = deploy()
    to = move(world, job)
    world.run(lambda: phase(job) == "keeping")
    assert world.healthy() == [(0, to)]
    assert not job.state.tasks[0].replacement
    world.idle_for(GRACE - 2)
    kept = job.state.placements[0, source]
    assert (world.deleted_volumes, kept.disk, kept.cpu) == ([], 2**30, 0)
    world.run()
    assert world.deleted_volumes == [("job", 0, source)]
    assert list(job.state.placements) == [(0, to)]
    assert world.contents(0) == world.written["job", 0]


def test_the_controller_is_asked_only_once_the_copy_is_made_and_can_hold_the_stop():
    world, job, source = deploy(controller={"name": "own"})
    job.controller, job.requests = lambda request: Response(ack=[]), []
    to = move(world, job)
    world.run(lambda: any(request.pending for request in job.requests))
    (offered,) = job.requests[-1].pending
    assert (offered.kind, offered.keeps_data, offered.to.host) == ("move", True, to)
    assert job.state.volume_work[0].ready
    world.idle_for(200)
    assert world.healthy() == [(0, source)]
    assert job.state.volume_work[0].passes > 2
    job.controller = approve_all
    world.run()
    assert (world.healthy(), world.contents(0)) == ([(0, to)], world.written["job", 0])


@pytest.mark.parametrize("movable", [False, True])
def test_retiring_a_host_takes_the_data_along_and_waits_until_the_task_is_healthy(movable):
    world, job, source = deploy(count=3, copy_on_move=True, movable=movable)
    drain = world.drain(source, impact="host_loss")
    world.run(lambda: not drains.obstacles(world.hosts[source], drain, world.states_on(source)))
    assert len(world.healthy()) == 3 and job.state.tasks[0].host != source
    assert world.contents(0) == world.written["job", 0]


def test_a_deadline_that_stops_a_movable_task_does_not_delete_what_is_to_be_copied():
    world, job, source = deploy(copy_on_move=True, movable=True)
    world.drain(source, impact="host_loss", deadline=world.now)
    world.run()
    assert job.state.tasks[0].host != source
    assert world.contents(0) == world.written["job", 0]


def test_a_reboot_copies_nothing_and_turning_copies_on_restarts_nothing():
    world, job, source = deploy()
    spec = job.state.spec.document()
    spec["volumes"]["data"] |= {"copy_on_move": True, "backup": {"schedule": "@daily"}}
    world.apply(**spec)
    world.run()
    assert len(world.starts) == 1
    assert set(job.state.spec.task_part().to_apply()["volumes"]["data"]) == {
        "path",
        "size",
        "movable",
    }
    drain = world.drain(source)
    world.run(lambda: world.is_clear(source, drain))
    assert job.state.volume_work == []


@pytest.mark.parametrize("when", ["reserving", "finishing"])
def test_a_full_destination_leaves_the_task_on_its_source(when):
    world, job, source = deploy()
    to = move(world, job)
    world.run(lambda: phase(job) == when or when == "reserving")
    world.full.add(to)
    world.run()
    assert (phase(job), job.state.volume_work[0].error) == ("failed", f"{to}: the disk is full")
    assert world.healthy() == [(0, source)]
    assert len(world.starts) == (1 if when == "reserving" else 2)
    assert (world.contents(0), world.copies()) == (world.written["job", 0], 1)


def test_a_retirement_tries_another_destination_after_one_was_full():
    world, job, source = deploy(copy_on_move=True)
    world.drain(source, impact="host_loss")
    world.run(lambda: job.state.volume_work)
    world.full.add(job.state.volume_work[0].to_host)
    world.run(lambda: phase(job) == "failed" and "the disk is full" in job.state.job.waiting)
    world.run()
    assert job.state.tasks[0].host not in {source, *world.full}
    assert world.contents(0) == world.written["job", 0]


def test_a_task_that_moves_back_within_the_grace_period_does_not_get_its_old_copy():
    world, job, source = deploy()
    move(world, job)
    world.run(lambda: phase(job) == "keeping")
    move(world, job, source)
    world.run()
    assert (world.healthy(), world.copies()) == ([(0, source)], 1)
    assert world.contents(0) == world.written["job", 0]
    assert len(world.starts) == 3


@pytest.mark.parametrize("movable", [False, True])
def test_an_agent_that_cannot_copy_is_neither_asked_to_nor_given_such_a_task(movable):
    world, job, source = deploy(copy_on_move=True, movable=movable)
    to = free_host(world, job)
    world.hosts[to].features = ()
    with pytest.raises(Conflict, match=f"{to} lacks the feature volume-copy"):
        move(world, job, to)
    world.hosts[source].features = ()
    world.drain(source, impact="host_loss")
    world.idle_for(10)
    assert job.state.volume_work == []
    assert f"{source} needs a current agent, and rsync" in job.state.job.waiting
    assert world.contents(0) == world.written["job", 0]


def test_a_move_to_a_host_without_room_fails_with_the_reason_and_stops_nothing():
    world, job, _ = deploy(count=2)
    move(world, job, job.state.tasks[1].host)
    world.run()
    assert "cannot be placed" in job.state.volume_work[0].error
    assert len(world.starts) == 2


@pytest.mark.parametrize("silent_from", ["reserving", "copying"])
def test_a_move_outlasts_a_short_silence_of_its_destination(silent_from):
    world, job, _ = deploy()
    to = move(world, job)
    if silent_from != "reserving":
        world.run(lambda: phase(job) == silent_from)
    world.cut_off(to)
    world.idle_for(5)
    assert "1 is suspect" in job.state.operations[0].no_room
    world.reconnect(to)
    world.run()
    assert (world.healthy(), world.contents(0)) == ([(0, to)], world.written["job", 0])


def test_a_move_outlasts_a_refusal_of_a_few_seconds():
    world, job, _ = deploy()
    to = move(world, job)
    drain = world.drain(to)
    world.idle_for(5)
    assert "in maintenance" in job.state.operations[0].no_room
    world.end_drain(to, drain)
    world.run()
    assert world.healthy() == [(0, to)]


def test_a_restore_keeps_what_it_replaces_for_as_long_as_the_task_is_unhealthy():
    world, job, host = deploy()
    world.apply(**job.state.spec.document() | {"env": {"ACT": "sick"}})
    world.idle_for(5)
    world.command("job", commands.restore, 0, None, BACKUPS)
    world.idle_for(2 * GRACE + 700)
    assert world.contents(0)[0] == "abc123"
    assert (phase(job), world.copies()) == ("starting", 2)
    assert f"kept on {host}" in job.state.volume_work[0].error
    world.apply(**job.state.spec.document() | {"env": {}})
    world.run()
    assert (world.contents(0)[0], world.copies()) == ("abc123", 1)


def test_a_restore_after_a_loss_waits_for_the_fence_and_then_takes_a_new_host():
    world, job, lost = deploy(backup={})
    world.cut_off(lost, lost=True)
    world.command("job", commands.restore, 0, "abc", BACKUPS)
    world.idle_for(30)
    assert "waiting for fencing" in job.state.job.waiting and len(world.starts) == 1
    world.fence(lost)
    world.run(lambda: phase(job) == "keeping")
    assert job.state.tasks[0].host != lost
    assert world.contents(0)[0] == "abc123"


def test_a_stopped_job_is_restored_before_it_starts():
    world, _, _ = deploy()
    world.command("job", jobs.stop)
    world.run()
    world.command("job", commands.restore, 0, None, BACKUPS)
    world.idle_for(GRACE + 10)
    assert (world.contents(0), world.copies(), len(world.starts)) == (["abc123"], 2, 1)
    world.command("job", jobs.start)
    world.run()
    assert (world.contents(0)[0], world.copies()) == ("abc123", 1)


def test_a_restore_names_the_backup_that_it_cannot_find():
    world, _, _ = deploy(count=2)
    with pytest.raises(NotFound, match="no backup of task 1"):
        world.command("job", commands.restore, 1, None, BACKUPS)
    with pytest.raises(NotFound, match="no backup ffff"):
        world.command("job", commands.restore, 0, "ffff", BACKUPS)


@pytest.mark.parametrize("steps", range(9))
def test_deleting_the_job_with_its_volumes_at_any_step_leaves_no_copy(steps):
    world, job, _ = deploy()
    move(world, job)
    world.idle_for(steps)
    world.command("job", jobs.delete, True)
    world.run()
    assert (job.state.job.gone, world.copies(), job.state.placements) == (True, 0, {})


@pytest.mark.parametrize("seed", range(12))
def test_no_write_is_lost_whatever_happens_during_moves(seed):
    random = Random(seed)
    world, job, _ = deploy(count=2, seed=seed, copy_on_move=True)
    requests = []

    def update():
        world.apply(**job.state.spec.document() | {"env": {"N": str(random.random())}})

    def drain(host):
        impact = random.choice(["host_loss", "runtime_state"])
        deadline = random.choice([None, world.now + 3])
        requests.append((host, world.drain(host, impact=impact, deadline=deadline)))

    events = [
        *[lambda host: move(world, job, host, random.randrange(2))] * 4,
        lambda host: world.cut_off(host, lost=random.random() < 0.5),
        *[world.reconnect] * 3,
        lambda host: world.full.symmetric_difference_update([host]),
        drain,
        *[lambda _: requests and world.end_drain(*requests.pop(0))] * 2,
        lambda _: world.command("job", random.choice([jobs.stop, jobs.start, jobs.start])),
        lambda _: world.command("job", jobs.restart),
        lambda _: update(),
    ]
    for _ in range(150):
        try:
            random.choice(events)(random.choice(list(world.hosts)))
        except Refusal:
            continue
        world.idle_for(random.randrange(4))
        for index in range(2):
            assert world.contents(index) == world.written["job", index]

    world.full.clear()
    for host in world.hosts:
        world.reconnect(host)
        world.hosts[host].drains = []
    world.command("job", jobs.start)
    world.run()
    assert (len(world.healthy()), world.copies(), len(job.state.placements)) == (2, 2, 2)
    assert all(world.contents(index) == world.written["job", index] for index in range(2))
