"""Rollouts through the gate, on hosts in memory."""

from collections import Counter

import pytest

from opentwine.planning import jobs
from opentwine.schemas.messages.host_steps import FetchedImage
from opentwine.schemas.taskcontrol import Response
from support.world import World

VOLUME = {"volumes": {"data": {"path": "/data"}}}


def release(world, version, *, act="", update=None, **fields):
    update = {"min_healthy": "0s", "progress_deadline": "10s", "max_unavailable": 1} | (
        update or {}
    )
    fields = {"count": 4, "env": {"VERSION": version, "ACT": act}, "update": update} | fields
    return world.apply(**fields)


@pytest.fixture
def world():
    return World()


def versions(world):
    return Counter(p.spec.env["VERSION"] for m in world.machines.values() for _, p in m.running())


def fewest_healthy(world, until=None):
    counts = []

    def watch():
        counts.append(len(world.healthy()))
        return until() if until else not world.jobs["job"].state.rolling_out

    world.run(watch)
    return min(counts)


@pytest.mark.parametrize(
    ("limit", "count", "down"), [(1, 4, 1), (2, 6, 2), ("25%", 8, 2), ("10%", 3, 1)]
)
def test_a_rollout_uses_its_budget_and_no_more(world, limit, count, down):
    release(world, "1", count=count)
    world.run()
    release(world, "2", count=count, update={"max_unavailable": limit})
    assert fewest_healthy(world) == count - down
    assert versions(world) == {"2": count}
    assert len(world.starts) == 2 * count


def test_a_change_that_tasks_cannot_see_restarts_nothing(world):
    release(world, "1")
    world.run()
    job = release(world, "1", count=5, update={"max_unavailable": 3})
    world.run()
    assert len(world.starts) == 5
    assert {task.revision for task in job.state.tasks.values()} == {2}


def test_a_good_revision_supersedes_a_stuck_one_and_repairs_its_tasks_first(world):
    job = release(world, "1", controller={"name": "c"})
    world.run()
    job.controller = lambda request: Response(ack=[op.id for op in reversed(request.pending)])
    release(world, "bad", act="sick", controller={"name": "c"}, update={"progress_deadline": "1h"})
    world.idle_for(10)
    assert job.state.down() == [3]
    world.starts.clear()
    release(world, "good")
    assert fewest_healthy(world) == 3
    assert [index for _, index, _ in world.starts] == [3, 0, 1, 2]


def test_a_bad_revision_is_reverted_and_touches_only_its_first_batch(world):
    release(world, "1")
    world.run()
    job = release(world, "bad", act="sick", update={"auto_revert": True})
    world.run()
    assert versions(world) == {"1": 4}
    assert [index for _, index, _ in world.starts[4:]] == [0, 0]
    assert any("was not healthy within 10s" in event.message for event in job.events)


def test_without_auto_revert_a_failed_rollout_stops_and_new_slots_get_the_stable_revision(world):
    release(world, "1")
    world.run()
    job = release(world, "bad", act="sick")
    world.run()
    assert job.state.rollout.state == "failed"
    job.state.job.count = 6
    world.run()
    assert versions(world) == {"1": 5, "bad": 1}


def test_a_controllers_hold_never_runs_down_the_deadline(world):
    job = release(world, "1", controller={"name": "c"})
    world.run()
    job.controller = lambda request: Response(ack=[], reason="not during the sale")
    release(world, "2", controller={"name": "c"}, update={"auto_revert": True})
    world.idle_for(60)
    assert job.state.rollout.state == "running"
    assert job.state.job.waiting == "held by controller c: not during the sale"


def test_time_without_news_from_the_host_does_not_count_towards_the_deadline(world):
    release(world, "1")
    world.run()
    job = release(world, "2", update={"auto_revert": True})
    world.run(lambda: job.state.attempts[0].revision == 2 and job.state.attempts[0].started_at)
    world.now += 3600
    world.round(job)
    assert job.state.rollout.state == "running"


def test_a_canary_holds_until_promoted_also_when_the_count_changes_with_it(world):
    release(world, "1")
    world.run()
    job = release(world, "2", count=6, update={"canary": 1, "max_unavailable": 3})
    world.idle_for(20)
    assert job.state.rollout.state == "canary"
    assert versions(world) == {"1": 5, "2": 1}
    assert [index for index, _ in world.healthy()] == list(range(6))
    job.state.rollout.promoted = True
    world.run()
    assert versions(world) == {"2": 6}


def test_a_revert_skips_the_canary_hold_and_still_asks_the_controller(world):
    fields = {"controller": {"name": "c"}, "update": {"canary": 1}}
    job = release(world, "1", **fields)
    world.run()
    release(world, "2", **fields)
    job.state.rollout.promoted = True
    world.run()
    job.requests.clear()
    world.command("job", jobs.revert, 1)
    world.run()
    assert versions(world) == {"1": 4}
    assert {op.task for request in job.requests for op in request.pending} == {0, 1, 2, 3}


def test_a_paused_job_finishes_what_it_began_and_begins_nothing(world):
    release(world, "1")
    world.run()
    job = release(world, "2")
    world.step()
    job.state.job.paused = True
    world.idle_for(30)
    assert versions(world) == {"1": 3, "2": 1}
    assert "tw job resume job" in job.state.job.waiting
    job.state.job.paused = False
    world.run()
    assert versions(world) == {"2": 4}


def test_surge_keeps_every_task_up_and_stays_within_its_limit(world):
    release(world, "1")
    world.run()
    job = release(world, "2", update={"max_surge": 1, "max_unavailable": 0})
    sizes = []

    def done():
        sizes.append(sum(versions(world).values()))
        return not job.state.rolling_out

    assert fewest_healthy(world, done) == 4
    assert max(sizes) == 5
    assert versions(world) == {"2": 4}


def test_surge_without_quota_for_it_updates_in_place(world):
    world.entitle("default", quota={"cpu": 4})
    release(world, "1", resources={"cpu": 1})
    world.run()
    job = release(world, "2", resources={"cpu": 1}, update={"max_surge": 1, "max_unavailable": 1})
    assert fewest_healthy(world) == 3
    assert sorted(job.state.tasks) == [0, 1, 2, 3]
    assert versions(world) == {"2": 4}


def test_spread_is_judged_on_the_tasks_that_stay(world):
    release(world, "1", count=6)
    world.run()
    release(world, "2", count=6, update={"max_surge": 2, "max_unavailable": 0})
    world.run()
    assert set(Counter(world.hosts[host].datacenter for _, host in world.healthy()).values()) == {2}


def test_an_image_that_cannot_be_fetched_is_found_out_before_anything_stops(world):
    release(world, "1", image="example.com/app:1")
    world.run()
    job = release(world, "2", image="example.com/missing:2")
    assert fewest_healthy(world) == 4
    assert "no such image" in job.state.rollout.reason


def test_a_task_that_outgrows_its_host_moves_unless_it_has_a_volume():
    for fields, moved in (({}, True), (VOLUME, False)):
        world = World(hosts=2)
        world.apply("neighbour", resources={"cpu": 5}, placement={"spread": []})
        world.run()
        job = release(world, "1", count=1, resources={"cpu": 2}, placement={"spread": []}, **fields)
        world.run()
        before = world.healthy()
        release(world, "2", count=1, resources={"cpu": 4}, placement={"spread": []}, **fields)
        world.idle_for(10)
        assert (world.healthy() != before) == moved
        assert moved or "lacks CPU" in job.state.job.waiting


def test_changing_the_entitlement_is_a_rolling_move(world):
    world.entitle("other")
    release(world, "1", count=3)
    world.run()
    release(world, "1", count=3, entitlement="other")
    assert fewest_healthy(world) == 3
    assert {world.hosts[host].pool for _, host in world.healthy()} == {"other"}
    world.step()
    assert Counter(host.pool for host in world.hosts.values()) == {"other": 3, None: 3}


def test_what_fits_starts_and_the_rest_says_by_how_much_the_quota_is_short(world):
    world.entitle("default", quota={"cpu": 2.5})
    job = release(world, "1", resources={"cpu": 1})
    world.idle_for(6)
    assert len(world.healthy()) == 2
    assert "short by 1.5 cores" in job.state.job.waiting


def test_a_job_whose_templates_list_its_tasks_starts_only_when_all_are_placed(world):
    files = {"peers": {"text": "{{ tasks }}", "template": True}}
    job = release(world, "1", count=7, files=files, placement={"max_per_host": 1})
    world.idle_for(5)
    assert world.starts == []
    job.state.job.count = 5
    world.run()
    assert len(world.starts) == 5


def test_a_task_waits_for_what_it_refers_to_and_restarts_when_that_changes(world):
    job = world.apply("web", count=2, env={"DB": "${jobs.db.address}:${jobs.db.ports.pg}"})
    world.idle_for(5)
    assert "waits for job db" in job.state.job.waiting
    world.apply("db", ports={"pg": 5432})
    world.run()
    world.apply("db", ports={"pg": 5433})
    world.run()
    world.run()
    assert Counter(name for name, _, _ in world.starts) == {"db": 2, "web": 4}


def test_a_crash_loop_that_begins_after_min_healthy_fails_the_rollout(world):
    release(world, "1")
    world.run()
    job = release(world, "2", update={"canary": 1})
    world.run(lambda: job.state.rollout.state == "canary")
    process = world.machines[job.state.tasks[0].host].slots["job", 0][-1]
    for _ in range(8):
        world.idle_for(2)
        process.healthy, process.restarts = False, process.restarts + 1
        world.report(world.machines[job.state.tasks[0].host])
        world.round(job)
    assert job.state.rollout.state == "failed"


def test_a_revision_with_another_port_is_not_failed_by_the_conflicts_of_the_last():
    world = World(hosts=1)
    world.machines["host-0"].busy_ports.add(8080)
    job = release(world, "1", count=1, ports={"http": 8080})
    world.run(lambda: job.state.rollout.state == "failed")
    release(world, "2", count=1, ports={"http": 8081})
    world.run(lambda: job.state.rollout.state in ("succeeded", "failed"))
    assert job.state.rollout.state == "succeeded", job.state.rollout.reason


def test_the_deadline_of_a_failing_fetch_counts_from_that_tasks_first_error(monkeypatch):
    world = World(hosts=6)
    update = {"max_surge": 1, "max_unavailable": 0, "min_healthy": "60s"}
    job = world.apply(count=20, image="app:1", resources={"cpu": 1}, update=update)
    world.run()
    world.apply(count=20, image="app:2", resources={"cpu": 1}, update=update)
    world.idle_for(700)
    fetch, errors = world._fetch, ["503 Service Unavailable"]

    def fail_once(machine, command):
        fetched = fetch(machine, command)
        if errors:
            fetched.result = FetchedImage(error=errors.pop())
        return fetched

    monkeypatch.setattr(world, "_fetch", fail_once)
    world.run(steps=1000)
    assert (errors, job.state.rollout.state) == ([], "succeeded")


def test_a_canary_goes_ahead_on_a_task_whose_host_has_a_new_address(world):
    fields = {"count": 1, "ports": {"http": "auto"}}
    update = {"canary": 1, "max_surge": 1, "max_unavailable": 0}
    job = release(world, "1", update=update | {"canary": 0}, **fields)
    world.run()
    world.hosts[job.state.tasks[0].host].address = "127.0.10.1"
    release(world, "2", update=update, **fields)
    world.run(lambda: versions(world) == {"2": 1})
