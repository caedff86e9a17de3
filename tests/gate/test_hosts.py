"""What the gate does when hosts are drained, lost or found wanting."""

import pytest

from opentwine.planning import drains
from opentwine.schemas.taskcontrol import Response
from support.world import World, approve_all

PINNED = {"volumes": {"data": {"path": "/data"}}}
MOVABLE = {"volumes": {"data": {"path": "/data", "movable": True}}}


def deploy(hosts=6, **fields):
    world = World(hosts=hosts)
    update = {"min_healthy": "0s", "max_unavailable": 1}
    job = world.apply(**{"count": 3, "update": update, "placement": {"max_per_host": 1}} | fields)
    world.run()
    return world, job, [task.host for task in job.state.tasks.values()]


def test_a_stopped_job_starts_again_on_the_same_hosts_with_its_volumes_and_ports():
    world, job, _ = deploy(ports={"http": "auto"}, **PINNED)

    def places():
        return {key: (p.volume_id, p.ports) for key, p in job.state.placements.items()}

    before = places()
    job.state.job.goal = "stop"
    world.run()
    assert world.healthy() == []
    assert sum(placement.cpu for placement in job.state.placements.values()) == 0
    job.state.job.goal = "run"
    world.run()
    assert places() == before
    assert len(world.healthy()) == 3
    assert world.deleted_volumes == []


@pytest.mark.parametrize("volumes", [False, True])
def test_deleting_a_job_deletes_its_data_only_when_told_to(volumes):
    world, job, _ = deploy(**PINNED)
    job.state.job.goal, job.state.job.delete_volumes = "delete", volumes
    world.run()
    assert job.state.job.gone
    assert len(world.deleted_volumes) == (3 if volumes else 0)


def test_a_stopping_task_keeps_its_port_until_its_exit_is_confirmed():
    world, first, [host] = deploy(hosts=1, count=1, ports={"http": 8080})
    first.state.job.goal = "stop"
    world.round(first)
    second = world.apply("second", ports={"http": 8080})
    world.round(second)
    assert "port 8080 is taken" in second.state.job.waiting
    world.run()
    assert world.healthy("second") == [(0, host)]


def test_a_port_that_something_else_uses_is_picked_again_without_blaming_the_release():
    world = World(hosts=1)
    world.machines["host-0"].busy_ports = set(range(20_000, 28_000))
    job = world.apply(count=4, ports={"http": "auto"}, update={"progress_deadline": "3s"})
    world.run()
    assert job.state.rollout.state == "succeeded"
    assert all(28_000 <= a.ports["http"] < 30_000 for a in job.state.attempts.values())
    assert any(event.kind == "task.port_in_use" for event in job.events)


def test_a_silent_host_keeps_its_tasks_and_counts_against_the_budget():
    world, job, hosts = deploy()
    world.cut_off(hosts[0])
    job.state.job.restart_before = job.state.next_generation()
    world.idle_for(10)
    assert len(world.starts) == 3
    assert "task 0 is down" in job.state.job.waiting


def test_a_lost_hosts_tasks_are_replaced_and_stopped_there_when_it_returns():
    world, job, hosts = deploy()
    world.cut_off(hosts[0], lost=True)
    world.run()
    assert job.state.tasks[0].host not in hosts
    assert [index for index, _ in world.healthy()] == [0, 0, 1, 2]
    world.reconnect(hosts[0])
    assert [index for index, _ in world.healthy()] == [0, 1, 2]


@pytest.mark.parametrize("fields", [{"on_host_lost": "wait"}, MOVABLE])
def test_an_at_most_one_task_is_replaced_only_after_a_fence(fields):
    world, job, hosts = deploy(**fields)
    world.cut_off(hosts[0], lost=True)
    world.idle_for(20)
    assert f"tw host fence {hosts[0]}" in job.state.job.waiting
    assert len(world.starts) == 3
    world.fence(hosts[0])
    world.run()
    assert job.state.tasks[0].replacement
    assert len(world.healthy()) == 3


def test_a_fence_does_not_give_up_a_volume_that_is_not_movable():
    world, job, hosts = deploy(**PINNED)
    world.fence(hosts[0])
    world.idle_for(10)
    assert "--discard-volume" in job.state.job.waiting
    job.state.tasks[0].request = {"cause": "restart", "kind": "move", "discard": True}
    world.run()
    assert len(world.healthy()) == 3


def test_a_stateless_task_has_its_replacement_up_before_it_leaves_a_draining_host():
    world, _, hosts = deploy()
    drain = world.drain(hosts[0])
    counts = []
    world.run(lambda: counts.append(len(world.healthy())) or world.is_clear(hosts[0], drain))
    assert min(counts) == 3


@pytest.mark.parametrize(
    ("fields", "hosts", "impact", "then"),
    [
        ({}, 3, "runtime_state", "stopped"),
        ({}, 3, "host_loss", "blocks"),
        (PINNED, 6, "network", "left"),
        (PINNED, 6, "runtime_state", "stopped"),
        (PINNED, 6, "full_state", "blocks"),
        (MOVABLE, 6, "runtime_state", "stopped"),
        (MOVABLE, 6, "full_state", "moved"),
    ],
)
def test_what_a_task_does_follows_the_impact_its_volume_and_the_room(fields, hosts, impact, then):
    world, job, [host, *_] = deploy(hosts, **fields)
    drain = world.drain(host, impact=impact)
    world.idle_for(15)
    running = dict(world.healthy())
    assert world.is_clear(host, drain) == (then != "blocks")
    assert (running.get(0) == host, 0 in running) == {
        "stopped": (False, False),
        "moved": (False, True),
    }.get(then, (True, True))
    assert job.state.down() == ([0] if then in ("stopped", "left") else [])
    world.end_drain(host, drain)
    world.run()
    assert len(world.healthy()) == 3


def test_two_drains_and_a_rollout_share_one_budget():
    world, job, hosts = deploy(count=5, **PINNED)
    drains = {host: world.drain(host) for host in hosts[:2]}
    world.apply(count=5, env={"V": "2"}, update={"max_unavailable": 1}, **PINNED)
    for _ in range(80):
        world.step()
        assert len(world.healthy()) >= 4
        for host, drain in drains.items():
            if world.is_clear(host, drain):
                world.end_drain(host, drain)
    assert job.state.rollout.state == "succeeded"


def test_a_deadline_overrules_the_controller_and_is_reported_as_forced():
    world, job, hosts = deploy(controller={"name": "c"}, **PINNED)
    job.controller = lambda request: Response(ack=[])
    drain = world.drain(hosts[0], deadline=world.now + 10)
    world.idle_for(9)
    assert len(world.healthy()) == 3
    world.idle_for(4)
    assert world.is_clear(hosts[0], drain)
    assert "forced" in [op.outcome for request in job.requests for op in request.completed]


@pytest.mark.parametrize(("action", "running"), [("stop_in_place", 2), ("leave", 3)])
def test_a_controller_chooses_what_its_task_does(action, running):
    world, job, hosts = deploy(controller={"name": "c"})
    job.controller = lambda request: approve_all(request).model_copy(
        update={"actions": {op.id: action for op in request.pending}}
    )
    drain = world.drain(hosts[0])
    world.idle_for(6)
    assert job.requests[-1].notices[0].tasks == [0]
    assert world.is_clear(hosts[0], drain)
    assert (len(world.healthy()), len(world.starts)) == (running, 3)


def test_a_system_task_stops_last():
    world, job, hosts = deploy(controller={"name": "c"})
    world.apply("monitor", type="system")
    world.run()
    assert sorted(host for _, host in world.healthy("monitor")) == sorted(hosts)
    job.controller = lambda request: Response(ack=[])
    drain = world.drain(hosts[0])
    world.idle_for(10)
    assert hosts[0] in [host for _, host in world.healthy("monitor")]
    job.controller = approve_all
    world.run(lambda: world.is_clear(hosts[0], drain))
    assert hosts[0] not in [host for _, host in world.healthy("monitor")]


def test_a_failing_batch_task_is_tried_as_often_as_it_may():
    world = World()
    job = world.apply(type="batch", retries=2, env={"ACT": "sick"})
    world.run(lambda: job.state.tasks[0].outcome)
    assert (job.state.tasks[0].outcome, len(world.starts)) == ("failed", 3)
    assert job.state.placements == {}


def test_an_evicted_gang_queues_again_as_a_whole_without_using_a_retry():
    world = World()
    job = world.apply(type="batch", gang=True, count=3, env={"ACT": "long"})
    world.idle_for(4)
    world.drain(job.state.tasks[0].host, "recall", deadline=world.now + 60)
    world.idle_for(10)
    assert (len(world.starts), len(world.healthy())) == (6, 3)
    assert [task.failures for task in job.state.tasks.values()] == [0, 0, 0]


def test_a_member_that_moves_starts_once_and_its_peers_restart_to_learn_of_it():
    files = {"peers": {"text": "{{ tasks }}", "template": True}}
    world, _, hosts = deploy(files=files, **MOVABLE)
    world.drain(hosts[0], impact="host_loss")
    world.run()
    assert [index for _, index, _ in world.starts[3:]] == [0, 1, 2]


def test_a_drains_deadline_does_not_keep_a_lost_hosts_task_from_failing_over():
    world, _, hosts = deploy()
    world.cut_off(hosts[0], power_off=True, lost=True)
    drain = world.drain(hosts[0], deadline=world.now)
    world.run()
    assert len(world.healthy()) == 3
    assert world.is_clear(hosts[0], drain)


def test_a_member_that_is_missing_after_a_stop_and_start_counts_as_down():
    world, job, hosts = deploy(**PINNED)
    job.state.job.goal = "stop"
    world.run()
    world.fence(hosts[2])
    job.state.job.goal = "run"
    world.idle_for(6)
    world.drain(hosts[0])
    world.idle_for(10)
    assert (job.state.down(), len(world.healthy())) == ([2], 2)


@pytest.mark.parametrize("approved_already", [False, True])
def test_a_volume_that_is_declared_not_movable_survives_an_earlier_wish_to_move(approved_already):
    world, job, hosts = deploy(**MOVABLE)
    job.state.tasks[0].request = {"cause": "restart", "kind": "move"}
    if approved_already:
        world.round(job)
    world.apply(count=3, **PINNED)
    world.run()
    assert (world.deleted_volumes, world.healthy()[0]) == ([], (0, hosts[0]))


def test_a_system_jobs_controller_is_asked_before_a_new_rule_stops_its_tasks():
    world = World()
    fields = {"type": "system", "controller": {"name": "c"}}
    job = world.apply(placement={"whole_fleet": True}, **fields)
    world.run()
    job.controller = lambda request: Response(ack=[])
    world.apply(placement={"whole_fleet": True, "require": {"rack": "mistyped"}}, **fields)
    world.idle_for(10)
    assert (len(world.healthy()), job.state.rollout.state) == (6, "running")


def test_a_new_revision_repairs_a_lost_task_that_no_longer_fits_with_its_old_one():
    world, _, hosts = deploy(hosts=3, resources={"cpu": 6}, placement={})
    world.fence(hosts[0])
    world.idle_for(5)
    world.apply(count=3, resources={"cpu": 1})
    world.run()
    assert len(world.healthy()) == 3


def test_leaving_a_task_running_for_one_maintenance_is_no_consent_to_the_next():
    world, job, hosts = deploy(controller={"name": "c"})
    first = world.drain(hosts[0])
    job.controller = lambda request: approve_all(request).model_copy(
        update={"actions": {first.owner: "leave"}}
    )
    world.run(lambda: world.is_clear(hosts[0], first))
    second = world.drain(hosts[0])
    world.idle_for(10)
    assert not world.is_clear(hosts[0], second)
    world.end_drain(hosts[0], first)
    world.run(lambda: world.is_clear(hosts[0], second))
    assert hosts[0] not in dict(world.healthy()).values()


def test_movable_tasks_that_outnumber_the_budget_on_a_host_move_until_the_rest_can_stay():
    world, job, _ = deploy(hosts=2, count=4, placement={"max_per_host": 4}, **MOVABLE)
    hosts = [task.host for task in job.state.tasks.values()]
    crowded = max(hosts, key=hosts.count)
    drain = world.drain(crowded)
    world.run()
    assert world.is_clear(crowded, drain)
    assert [task.host for task in job.state.tasks.values()].count(crowded) == 1
    assert len(job.state.down()) == 1


def test_no_task_stops_for_a_drain_that_the_budget_could_never_let_finish():
    world, job, _ = deploy(hosts=1, count=2, placement={}, **PINNED)
    drain = world.drain_by_rule("host-0")
    world.idle_for(10)
    assert len(world.healthy()) == 2
    assert "2 task(s) of job job would be down at once" in world.hosts["host-0"].drains[0].note
    assert not world.hosts["host-0"].closed and not job.state.operations
    world.apply(count=2, update={"min_healthy": "0s", "max_unavailable": 2}, **PINNED)
    world.run(lambda: world.is_clear("host-0", drain))
    assert world.healthy() == []


def test_a_task_that_falls_sick_is_not_stopped_for_a_drain_that_cannot_finish():
    world, job, _ = deploy(hosts=1, count=2, placement={}, **PINNED)
    machine = world.machines["host-0"]
    world.drain_by_rule("host-0")
    next(machine.running())[1].healthy = False
    world.report(machine)
    world.round(job)
    assert job.state.down() == [0]
    world.idle_for(10)
    assert len(world.starts) == len(world.healthy()) == 2


def test_a_task_that_stopped_in_place_returns_once_the_drain_can_no_longer_finish():
    fields = {"count": 2, "placement": {}, "controller": {"name": "c"}, **PINNED}
    world, job, _ = deploy(hosts=1, update={"min_healthy": "0s", "max_unavailable": 2}, **fields)
    job.controller = lambda request: Response(ack=[op.id for op in request.pending if op.task == 0])
    drain = world.drain_by_rule("host-0")
    world.run(lambda: job.state.placements[0, "host-0"].cleared_for)
    world.apply(update={"min_healthy": "0s", "max_unavailable": 1}, **fields)
    world.run(lambda: len(world.healthy()) == 2)
    world.idle_for(10)
    assert len(world.starts) == 3 and len(world.healthy()) == 2
    assert drain.id not in job.state.placements[0, "host-0"].cleared_for


def test_a_slot_that_has_never_run_does_not_keep_its_neighbour_from_stopping_in_place():
    fields = {"placement": {}, "controller": {"name": "c"}, **PINNED}
    world, job, _ = deploy(hosts=1, count=1, **fields)
    job.controller = lambda request: Response(ack=[])
    world.apply(count=2, update={"min_healthy": "0s", "max_unavailable": 1}, **fields)
    world.run(lambda: (1, "host-0") in job.state.placements)
    job.state.tasks[1].host = "host-0"
    drain = world.drain("host-0")
    job.controller = approve_all
    world.run(lambda: world.is_clear("host-0", drain))
    world.end_drain("host-0", drain)
    world.run(lambda: len(world.healthy()) == 2)


@pytest.mark.parametrize("action", ["stop_in_place", "leave"])
def test_a_task_that_is_to_stay_lets_those_go_first_that_need_the_budget(action):
    world, job, _ = deploy(hosts=1, count=2, placement={}, controller={"name": "c"})
    world.add_host()
    job.controller = lambda request: Response(
        ack=[op.id for op in request.pending],
        actions={op.id: action for op in request.pending if op.task == 0},
    )
    drain = world.drain_by_rule("host-0")
    world.run(lambda: world.is_clear("host-0", drain))
    assert [task.host for task in job.state.regular()] == ["host-0", "host-1"]


def test_a_task_left_running_gives_the_budget_back_to_a_neighbour_that_has_recovered():
    world, job, _ = deploy(hosts=1, count=2, placement={}, controller={"name": "c"})
    machine = world.machines["host-0"]
    drain = world.drain_by_rule("host-0", impact="network")
    job.state.tasks[0].choices = {str(drain.id): "leave"}
    for _, process in machine.running():
        process.healthy = False
    world.report(machine)
    world.review_drain("host-0", drain.owner)
    world.round(job)
    job.controller = lambda request: Response(ack=[op.id for op in request.pending if op.task == 0])
    world.answer(job)
    world.round(job)
    assert job.state.operations[0].state == "left"
    job.controller = lambda request: Response(
        ack=[op.id for op in request.pending],
        actions={op.id: "leave" for op in request.pending if op.task == 0},
    )
    world.add_host()
    world.run(lambda: world.is_clear("host-0", drain))
    assert [task.host for task in job.state.regular()] == ["host-0", "host-1"]


def test_tasks_with_nowhere_to_go_keep_running_if_they_cannot_all_stop_in_place():
    world, job, _ = deploy(hosts=1, count=2, placement={})
    drain = world.drain_by_rule("host-0")
    world.idle_for(10)
    assert len(world.healthy()) == 2 and "cannot be placed" in job.state.job.waiting
    world.add_host()
    world.run(lambda: world.is_clear("host-0", drain) and len(world.healthy()) == 2)


def test_a_stop_that_was_lost_is_sent_again_by_the_deadline_of_its_recall():
    world, job, [host] = deploy(hosts=1, count=1)
    world.drain(host, "recall", impact="full_state", deadline=world.now + 3)
    world.round(job, lose_result=True)
    assert not job.state.tasks[0].serving
    world.idle_for(4)
    assert not list(world.machines[host].running())


@pytest.mark.parametrize("earlier", [{"max_unavailable": 0, "max_surge": 1}, {}])
def test_a_drain_without_a_budget_goes_on_once_there_is_room_for_a_replacement(earlier):
    fields = {"count": 1, "controller": {"name": "c"}, "placement": {"max_per_host": 1}}
    world, job, [host] = deploy(hosts=2, update=earlier, **fields)
    [other] = world.hosts.keys() - {host}
    job.controller = lambda request: Response(ack=[])
    closure, drain = world.drain(other), world.drain(host)
    world.idle_for(5)
    world.apply(update={"max_unavailable": 0, "max_surge": 1}, **fields)
    job.controller = approve_all
    world.idle_for(5)
    assert "cannot be placed" in job.state.job.waiting
    world.end_drain(other, closure)
    world.run(lambda: world.is_clear(host, drain))
    assert [where for _, where in world.healthy()] == [other]


def test_a_recall_does_not_hide_a_maintenance_from_a_system_task():
    world, _, [host] = deploy(hosts=1, count=1)
    world.apply("monitor", type="system", placement={"whole_fleet": True})
    world.run()
    recall = world.drain(host, "recall", impact="full_state", deadline=world.now + 5)
    world.run(lambda: world.is_clear(host, recall))
    assert world.healthy("monitor") == [(0, host)]
    maintenance = world.drain(host)
    world.run(lambda: world.is_clear(host, maintenance))
    assert world.healthy("monitor") == []


def test_a_recalls_deadline_does_not_force_a_system_jobs_rollout():
    fields = {"type": "system", "placement": {"whole_fleet": True}, "controller": {"name": "c"}}
    world = World(hosts=1)
    job = world.apply(**fields)
    world.run()
    job.controller = lambda request: Response(ack=[])
    world.apply(env={"RELEASE": "2"}, **fields)
    world.drain("host-0", "recall", impact="full_state", deadline=world.now + 2)
    world.idle_for(10)
    assert len(world.starts) == len(world.healthy()) == 1


def test_the_budget_stays_tied_to_the_desired_size_as_members_are_removed_in_turn():
    world, job, hosts = deploy(hosts=5, count=5, **MOVABLE)
    evicted = world.drain(hosts[0], impact="full_state", deadline=world.now + 2)
    world.run(lambda: not world.placements_on(hosts[0]))
    assert len(world.healthy()) == 4
    second = world.drain(hosts[1])
    world.idle_for(20)
    assert len(world.healthy()) == 4 and job.state.down() == [0]
    world.end_drain(hosts[0], evicted)
    world.run(lambda: world.is_clear(hosts[1], second))
    assert len(world.healthy()) == 4


def test_a_move_that_waits_for_the_budget_leaves_the_last_room_to_the_repair():
    world, job, hosts = deploy(hosts=3, count=2, controller={"name": "c"})
    [spare] = world.hosts.keys() - set(hosts)
    job.controller = lambda request: Response(ack=[])
    world.drain(hosts[0], impact="full_state")
    world.idle_for(3)
    assert job.state.operations[0].to_host == spare
    world.fence(hosts[1])
    job.controller = approve_all
    world.run(lambda: len(world.healthy()) == 2, steps=20)
    assert world.healthy() == [(0, hosts[0]), (1, spare)]


def test_a_drained_task_whose_revision_finds_no_room_moves_with_the_one_being_rolled_out():
    world = World(hosts=2)
    world.entitle("full", quota={"hosts": 1})
    job = world.apply(entitlement="full", count=1)
    world.run()
    [(_, host)] = world.healthy()
    drain = world.drain(host, impact="full_state")
    world.idle_for(5)
    assert "quota" in job.state.job.waiting
    world.apply(entitlement="default", count=1)
    world.run()
    assert world.is_clear(host, drain) and job.state.rollout.state == "succeeded"


def test_a_drain_that_one_job_blocks_stops_no_task_of_another():
    world, _, _ = deploy(hosts=1, count=2, placement={}, **PINNED)
    world.apply("other", update={"min_healthy": "0s"}, **PINNED)
    world.run()
    world.drain_by_rule("host-0")
    world.idle_for(20)
    assert len(world.starts) == 3 and len(world.healthy() + world.healthy("other")) == 3


def test_a_deadline_overrides_the_rule_for_drains():
    world, _, _ = deploy(hosts=1, count=2, placement={}, **PINNED)
    drain = world.drain_by_rule("host-0", deadline=world.now + 10)
    world.idle_for(9)
    assert len(world.healthy()) == 2
    world.run(lambda: world.is_clear("host-0", drain))
    assert world.healthy() == []


def test_a_task_stops_in_place_only_once_another_job_can_leave_too():
    world, _, _ = deploy(hosts=1, count=2, placement={})
    world.apply("db", update={"min_healthy": "0s"}, **PINNED)
    world.run()
    drain = world.drain_by_rule("host-0")
    world.idle_for(10)
    assert len(world.healthy("db")) == 1
    world.add_host()
    world.run(lambda: world.is_clear("host-0", drain))
    assert world.healthy("db") == []
    assert drain.owner in world.jobs["db"].state.job.waiting


def test_a_drain_that_a_controller_holds_lets_other_jobs_tasks_start_again_in_the_end():
    world, job, _ = deploy(hosts=1, count=1, controller={"name": "c"}, **PINNED)
    job.controller = lambda request: Response(ack=[])
    world.apply("db", update={"min_healthy": "0s"}, **PINNED)
    world.run()
    world.drain_by_rule("host-0")
    world.run(lambda: not world.healthy("db"))
    world.now += drains.TIMEOUT
    world.run(lambda: world.healthy("db"))
    assert "not empty after 15m" in world.hosts["host-0"].drains[0].note
