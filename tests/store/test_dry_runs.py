"""A dry run changes nothing, and says what the command then really does."""

import pytest

from opentwine.activities import dry_runs, job_commands, maintenance_commands
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import Conflict, Forbidden
from opentwine.schemas.messages.rollout import Revert
from opentwine.schemas.views.maintenance import DrainHosts
from opentwine.store.broker import health
from support.pool_region import PoolRegion

PINNED = {"volumes": {"data": {"path": "/data"}}}
MOVABLE = {"volumes": {"data": {"path": "/data", "movable": True}}}
TABLES = "jobs tasks operations placements hosts entitlements drain_requests maintenances outbox"


@pytest.fixture
def region(database, monkeypatch, tmp_path):
    made = PoolRegion(database, monkeypatch, tmp_path)
    made.entitle("default")
    made.add_hosts(1)
    return made


def try_out(region, dry_run, *arguments):
    def everything():
        tables = [*TABLES.split(), "events", "listening"]
        return [region.sql(f"SELECT t::text FROM {table} t ORDER BY 1") for table in tables]

    before = everything()
    found = region.run(dry_run, SYSTEM, *arguments)
    assert everything() == before
    return found


def sentences(found):
    return {f"{fate.job}/{fate.index}": fate.sentence for fate in found.tasks}


def slots(region):
    rows = region.sql(
        "SELECT job, index, t.generation, t.serving AND h.state = 'healthy', volume_id "
        "FROM tasks t LEFT JOIN placements USING (job, index, host) "
        "LEFT JOIN hosts h ON h.name = t.host"
    )
    return {(job, index): rest for job, index, *rest in rows}


def check_that_it_comes_true(region, found, act):
    before = slots(region)
    act()
    region.pass_time(10)
    after, gone = slots(region), (0, False, None)
    kept = {volume for _, _, volume in after.values()}
    wiped = {slot for slot, (_, _, volume) in before.items() if volume and volume not in kept}
    assert wiped == {(f.job, f.index) for f in found.tasks if f.deletes_data and not f.blocked}
    for fate in found.tasks:
        slot = (fate.job, fate.index)
        generation, serves, _ = after.get(slot, gone)
        if fate.stays_down or (fate.action == "stop" and not fate.blocked):
            assert not serves, fate
        elif fate.blocked or fate.action in ("none", "leave"):
            assert generation in (0, before[slot][0]), fate
        else:
            assert generation != before.get(slot, gone)[0], fate
            assert serves or fate.starts_first, fate
    untouched = before.keys() - {(fate.job, fate.index) for fate in found.tasks}
    assert {slot: after[slot] for slot in untouched} == {slot: before[slot] for slot in untouched}


@pytest.mark.parametrize(
    ("command", "arguments", "expected"),
    [
        (commands.stop, [], {"db/0": "stops", "db/1": "stops"}),
        (commands.scale, [1], {"db/1": "stops"}),
        (commands.scale, [2], {}),
        (commands.scale, [3], {"db/2": "starts on host-1"}),
        (commands.restart, [1], {"db/1": "restarts"}),
        (commands.delete, [False], {"db/0": "stops", "db/1": "stops"}),
        (
            commands.delete,
            [True],
            dict.fromkeys(["db/0", "db/1"], "stops, and its data is deleted"),
        ),
        # There is no other host.
        (commands.replace, [0, True], {"db/0": "restarts, and its data is deleted"}),
    ],
)
def test_a_command_on_a_job(region, command, arguments, expected):
    region.apply("db", count=2, **PINNED)
    found = try_out(region, dry_runs.job_command, "db", command, *arguments)
    assert sentences(found) == expected
    check_that_it_comes_true(
        region, found, lambda: region.run(job_commands.run, SYSTEM, "db", command, *arguments)
    )


def test_deleting_names_the_data_that_a_scale_in_has_kept(region):
    region.apply("db", count=2, **PINNED)
    region.apply("db", count=1, **PINNED)
    found = try_out(region, dry_runs.job_command, "db", commands.delete, True)
    assert sentences(found)["db/1"] == "its data is deleted"
    assert found.summary == "stops (1); the data of 2 tasks is deleted"


def test_a_scale_out_says_which_tasks_find_no_room_and_leaves_a_canary_alone(region):
    update = {"min_healthy": 0, "canary": 1}
    region.apply("web", count=2, resources={"cpu": 3}, update=update)
    region.apply("web", count=2, resources={"cpu": 3}, update=update, env={"V": "2"})
    said = sentences(try_out(region, dry_runs.job_command, "web", commands.scale, 4))
    assert list(said) == ["web/2", "web/3"]
    assert said["web/2"] == "starts on host-1"
    assert said["web/3"].startswith("stays down: cannot be placed")


def test_a_revert_shows_the_count_that_it_keeps_and_how_its_target_ended(region):
    region.apply("web", count=2)
    region.apply("web", count=3, env={"V": "2"})
    region.run(job_commands.run, SYSTEM, "web", commands.scale, 4)
    region.settle()
    found = try_out(region, dry_runs.revert, Revert(job="web"))
    assert [change.path for change in found.changes] == ["env.V"]
    assert sentences(found) == {f"web/{index}": "restarts" for index in range(4)}
    assert found.notes == ["it goes back to revision 1"]

    def revert(tx):
        origin = job_commands.Origin(SYSTEM)
        job_commands.commit(tx, job_commands.decide_revert(tx, origin, Revert(job="web")))

    check_that_it_comes_true(region, found, lambda: region.run(revert))
    region.sql("UPDATE attempts SET restarts = 2, short_runs = 2 WHERE revision = 2 RETURNING 1")
    assert try_out(region, dry_runs.revert, Revert(job="web")).notes == [
        "it goes back to revision 2. Beware: its tasks crashed 8 times, and opentwine reverted "
        "away from it"
    ]


def fill_the_first_host(region):
    region.apply("pinned", **PINNED)
    region.apply("cache", **MOVABLE)
    region.apply("web")
    region.add_hosts(1)


def silence(region, host):
    region.hosts.remove(host)
    region.run(health.set_state, [host], "suspect", "a test says so")
    region.settle()


def test_fencing_says_which_task_stays_down_and_which_loses_its_data(region):
    fill_the_first_host(region)
    silence(region, "host-1")
    found = try_out(region, dry_runs.fence, "host-1")
    said = sentences(found)
    assert said["cache/0"] == "moves to host-2, and its data is deleted"
    assert said["pinned/0"].startswith("stays down: waits for host-1 to return: its volume is not")
    assert said["web/0"] == "moves to host-2"
    check_that_it_comes_true(region, found, lambda: region.run(health.fence, SYSTEM, "host-1"))


def test_releasing_the_brake_moves_only_what_needs_no_fence(region):
    fill_the_first_host(region)
    silence(region, "host-1")
    with pytest.raises(Conflict, match="not on"):
        region.run(dry_runs.release_brake, SYSTEM)
    region.sql("UPDATE listening SET brake = 'on' RETURNING 1")
    found = try_out(region, dry_runs.release_brake)
    said = sentences(found)
    assert said["web/0"] == "moves to host-2"
    assert said["cache/0"].startswith("stays down: waiting for fencing")
    assert found.summary.endswith("no data is deleted")
    check_that_it_comes_true(region, found, lambda: region.lose("host-1"))


MOVES_FIRST = "moves to host-2, with its replacement started first"


@pytest.mark.parametrize(
    ("impact", "cache", "pinned"),
    [
        ("runtime_state", "stops and stays down", "stops and stays down"),
        ("network", "keeps running", "keeps running"),
        ("full_state", "moves to host-2, and its data is deleted", "cannot move yet"),
    ],
)
def test_a_drain(region, impact, cache, pinned):
    fill_the_first_host(region)
    request = DrainHosts(hosts=["host-1"], impact=impact)
    found = try_out(region, dry_runs.drain, request, region.settings)
    said = {slot: sentence.partition(":")[0] for slot, sentence in sentences(found).items()}
    assert said == {"cache/0": cache, "pinned/0": pinned, "web/0": MOVES_FIRST}
    assert bool(found.notes) == (impact == "full_state")
    check_that_it_comes_true(
        region,
        found,
        lambda: region.run(maintenance_commands.drain, SYSTEM, request, region.settings),
    )


def test_a_drain_that_cannot_finish_touches_nothing_unless_it_has_a_deadline(region):
    region.apply("pair", count=2, **PINNED)
    region.apply("other", **PINNED)
    request = DrainHosts(hosts=["host-1"])
    found = try_out(region, dry_runs.drain, request, region.settings)
    assert set(sentences(found).values()) == {"is not touched"}
    assert "host-1 would not become empty: 2 task(s) of job pair would be down" in found.notes[0]
    forced = DrainHosts(hosts=["host-1"], deadline="1h")
    assert try_out(region, dry_runs.drain, forced, region.settings).summary == (
        "stops and stays down (3); no data is deleted"
    )
    check_that_it_comes_true(
        region,
        found,
        lambda: region.run(maintenance_commands.drain, SYSTEM, request, region.settings),
    )


def test_a_dry_run_needs_the_right_to_act(region):
    region.apply("web")
    reader = Caller(token_id="r", name="rita", role="reader")
    with pytest.raises(Forbidden):
        region.run(dry_runs.job_command, reader, "web", commands.stop)
    with pytest.raises(Forbidden):
        region.run(dry_runs.fence, reader, "host-1")


def test_a_dry_run_that_leaves_jobs_out_says_so_and_keeps_those_with_data(region, monkeypatch):
    monkeypatch.setattr(dry_runs, "_MOST_JOBS", 1)
    region.apply("api")
    region.apply("store", **MOVABLE)
    request = DrainHosts(hosts=region.hosts)
    found = try_out(region, dry_runs.drain, request, region.settings)
    assert ([fate.job for fate in found.tasks], found.jobs_left_out) == (["store"], 1)
    assert found.summary.endswith("that leaves out 1 job(s)")
    assert found.notes[0].endswith("whose fates are not shown: api")


def test_a_task_that_is_replaced_on_its_own_host_is_not_said_to_move(region):
    region.apply("monitor", type="system", placement={"whole_fleet": True})
    found = try_out(region, dry_runs.job_command, "monitor", commands.replace, 0, False)
    assert sentences(found) == {"monitor/0": "restarts"}
