"""What the gate asks a controller, and what it makes of the answers."""

import pytest

from opentwine.schemas.messages.job_control import Answer
from opentwine.schemas.taskcontrol import Response
from support.world import World, approve_all


def release(world, version, **fields):
    update = {"min_healthy": "0s", "max_unavailable": 2}
    common = {"count": 5, "controller": {"name": "c"}, "update": update}
    return world.apply(**common | {"env": {"V": version}} | fields)


@pytest.fixture
def world():
    world = World()
    release(world, "1")
    world.run()
    world.starts.clear()
    return world


@pytest.fixture
def job(world):
    return world.jobs["job"]


def offer(world, job):
    """Applies a second revision, and takes the request that follows out of the world's hands."""
    release(world, "2")
    world.round(job)
    request, job.offer = job.offer.request, None
    return request


def reply(world, job, request, ack, **fields):
    job.results.answer = Answer(sequence=request.sequence, response=Response(ack=ack, **fields))
    world.round(job)
    return job.state.down()


def test_first_starts_are_reported_but_not_asked_about(job):
    assert [op for request in job.requests for op in request.pending] == []
    completed = [op for request in job.requests for op in request.completed]
    assert sorted((op.task, op.kind, op.outcome) for op in completed) == [
        (index, "start", "done") for index in range(5)
    ]


def test_acknowledgements_count_in_their_order_up_to_the_budget(world, job):
    request = offer(world, job)
    assert (request.count, request.budget, len(request.pending)) == (5, 2, 5)
    ids = [op.id for op in request.pending]
    assert reply(world, job, request, [ids[4], ids[4], ids[1], ids[0]]) == [1, 4]


def test_an_answer_is_refused_if_a_task_went_down_since_the_offer(world, job):
    request = offer(world, job)
    job.state.attempts[3].healthy = False
    assert reply(world, job, request, [request.pending[0].id]) == [3]
    assert job.offer.request.unhealthy == [3]


def test_an_answer_to_an_earlier_call_approves_nothing(world, job):
    earlier = offer(world, job)
    world.now += 3
    world.round(job)
    assert job.offer.request.sequence == earlier.sequence + 1
    assert reply(world, job, earlier, [earlier.pending[0].id]) == []


def test_an_answer_that_was_held_up_for_minutes_approves_nothing(world, job):
    request = offer(world, job)
    world.now += 300
    assert reply(world, job, request, [request.pending[0].id]) == []


def test_an_operation_that_was_not_in_the_offer_cannot_be_acknowledged_by_guessing(world, job):
    request = offer(world, job)
    release(world, "3")
    guesses = [f"job.{number}" for number in range(100)]
    assert reply(world, job, request, guesses) == []


def test_ids_that_were_never_offered_are_pointed_out(world, job):
    request = offer(world, job)
    assert reply(world, job, request, ["0", "all"]) == []
    assert "2 id(s) that were not offered" in job.state.job.waiting


def test_a_silent_controller_approves_nothing_and_hears_all_the_news_later(world, job):
    request = offer(world, job)
    reply(world, job, request, [request.pending[0].id])
    job.controller = lambda request: None
    world.idle_for(20)
    assert len(world.starts) == 1
    assert job.state.job.waiting == "controller c is silent"
    job.controller, job.requests = approve_all, []
    world.run()
    assert [op.id for request in job.requests for op in request.completed].count(
        request.pending[0].id
    ) == 1
    assert job.state.job.controller_fault == ""


def test_an_override_stands_in_for_the_controller_but_not_for_the_budget(world, job):
    job.controller = lambda request: None
    offer(world, job)
    for op in job.state.pending():
        op.overridden = True
    world.round(job)
    assert job.state.down() == [0, 1]


def test_retry_after_spaces_the_calls_out(world, job):
    job.controller = lambda request: Response(ack=[], retry_after=10)
    release(world, "2")
    job.requests.clear()
    world.idle_for(25)
    assert len(job.requests) == 3


def test_a_scale_up_is_offered_with_its_destination_and_costs_no_budget(world, job):
    job.state.job.count = 9
    world.round(job)
    request = job.offer.request
    assert [(op.kind, op.cause, op.task) for op in request.pending] == [
        ("start", "scale", index) for index in range(5, 9)
    ]
    assert all(op.to.address == world.hosts[op.to.host].address for op in request.pending)
    assert [task.index for task in request.tasks] == [0, 1, 2, 3, 4]
    world.step()
    assert len(job.state.attempts) == 9


def test_only_the_controller_can_hold_a_stop(world, job):
    job.controller = lambda request: Response(ack=[])
    job.state.job.goal = "stop"
    world.idle_for(5)
    assert len(world.healthy()) == 5
    assert job.requests[-1].count == 0
    assert job.requests[-1].budget >= 5
    job.controller = approve_all
    world.run(lambda: len(world.healthy()) < 5)
    assert world.healthy() == []


def test_a_restart_after_a_crash_is_reported(world, job):
    host = job.state.tasks[2].host
    world.machines[host].slots["job", 2][-1].restarts += 1
    job.requests.clear()
    world.run()
    assert [(op.kind, op.cause, op.task) for op in job.requests[0].completed] == [
        ("start", "failure", 2)
    ]


def test_a_hold_is_recorded_even_if_it_follows_a_call_that_only_reported():
    world = World()
    release(world, "1")
    job = world.jobs["job"]
    world.run(until=lambda: job.offer and job.state.rollout.state == "succeeded")
    assert not job.offer.request.pending
    job.controller = lambda request: Response(ack=[], reason="not now")
    release(world, "2")
    world.round(job)
    world.idle_for(5)
    held = [event.message for event in job.events if event.kind == "controller.held"]
    assert held == ["held by controller c: not now"]


def test_the_failure_of_a_task_that_waits_to_leave_voids_an_answer_too(world, job):
    job.state.job.count = 3
    world.round(job)
    request, job.offer = job.offer.request, None
    job.state.attempts[3].healthy = False
    reply(world, job, request, [op.id for op in request.pending if op.task == 4])
    assert job.state.tasks[4].serving
    assert job.offer.request.unhealthy == [3]
