import random
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest

from opentwine.planning.maintenance import commands, hosts, wave
from opentwine.planning.maintenance.model import HostProgress, Maintenance, MaintenanceState
from opentwine.planning.maintenance.wave import Precheck
from opentwine.planning.records import Host
from support.world import World

SILENT = {"state": "suspect", "state_since": 0}


def state_of(
    progress, *, now=1000, duration=None, deadline=None, held=False, cancelling=False, **spec
):
    spec = {"impact": "runtime_state", "max_parallel": 1} | spec
    work = Maintenance("patch", spec, deadline=deadline, duration=duration, progress_at=1)
    work.state = "paused" if held else "running"
    state = MaintenanceState(now, 100, work, {each.host: each for each in progress})
    return commands.cancel(state) if cancelling else state


def job_on(host, *, remaining=False, down=False):
    """A job `db`, whose one task is in the way on the host or is down."""
    world = World(hosts=1)
    state = world.apply("db", controller={"name": "c"}).state
    world.run()
    state.hosts["host-0"].silent = down
    state.placements = (
        {(0, host): replace(state.placements[0, "host-0"], host=host)} if remaining else {}
    )
    state.operations[0] = state.new_operation(state.tasks[0], "stop", "maintenance", 1)
    state.operations[0].reason = "held"
    return state


def advance(state, host, job):
    """The steps in the order of `MaintainHost`."""
    state = hosts.take_back(state, host)
    state = hosts.hand_over(state, host, [job])
    state = hosts.reopen(hosts.end_work(state, host), host)
    return hosts.confirm_tasks(state, host, {"db": job})


@pytest.mark.parametrize(
    ("progress", "host", "rules", "state", "says"),
    [
        ({"state": "draining"}, {"remaining": True}, {}, "draining", "held"),
        ({"state": "draining"}, {"remaining": True}, {"deadline": 0}, "draining", ""),
        ({"state": "draining"}, {"state": "lost"}, {}, "draining", "cannot be confirmed empty"),
        ({"state": "draining"}, {"state": "lost", "fenced": True}, {}, "away", "done patch"),
        ({"state": "draining"}, SILENT, {"run": "fix"}, "draining", "cannot run fix"),
        ({"state": "draining"}, {}, {"held": True}, "draining", "resumed"),
        ({"state": "draining"}, {}, {"impact": "host_loss"}, "retired", ""),
        ({"state": "draining"}, {}, {"impact": "host_loss", "run": "wipe"}, "away", "runs wipe"),
        ({"state": "draining"}, {}, {"cancelling": True}, "cancelled", ""),
        ({"state": "away"}, SILENT, {}, "away", "ready for the work"),
        ({"state": "away"}, {}, {"duration": 1001}, "away", "duration"),
        ({"state": "away"}, {"seen_at": 999}, {"duration": 1000}, "returning", "heartbeat"),
        ({"state": "away"}, {}, {"run": "fix", "duration": 1}, "away", "longer than expected"),
        ({"state": "away"}, {}, {"run": "fix", "cancelling": True}, "away", "runs fix"),
        ({"state": "away"}, SILENT, {"run": "fix", "duration": 950}, "away", "not answering"),
        ({"state": "away"}, SILENT, {"run": "fix", "duration": 850}, "missing", "tw host retire"),
        (
            {"state": "away"},
            {"state": "suspect", "state_since": 990},
            {"run": "fix", "duration": 1},
            "away",
            "not answering",
        ),
        ({"state": "returning"}, {"seen_at": 1}, {}, "done", ""),
        ({"state": "returning"}, {"seen_at": 1, "profile_fault": "thp"}, {}, "failed", "thp"),
        ({"state": "returning"}, {"seen_at": 1, "down": True}, {}, "restarting", "db/0"),
        ({"state": "restarting"}, {"down": True}, {}, "restarting", "db/0"),
        ({"state": "restarting"}, {"down": True}, {"deadline": 1}, "done", ""),
        ({"state": "missing"}, {}, {"run": "fix"}, "waiting", ""),
        ({"state": "missing", "worked": True}, {}, {}, "done", ""),
        ({"state": "missing", "worked": True}, {"profile_fault": "x"}, {}, "returning", ""),
        ({"state": "failed"}, {"state": "retired"}, {}, "retired", ""),
    ],
)
def test_a_host_goes_as_far_as_it_may(progress, host, rules, state, says):
    job = job_on("h", remaining=host.pop("remaining", False), down=host.pop("down", False))
    before = state_of([HostProgress("h", awaited=["db/0"], **progress)], **rules)
    unchanged = deepcopy(before)
    after = advance(before, Host("h", **host), job).hosts["h"]
    assert after.state == state
    assert says in after.reason
    assert before == unchanged


def choose(waiting, begun=(), rules=None, **prechecks):
    """A host's domain is the first letter of its name."""
    phases = dict.fromkeys(waiting.split(), "waiting") | dict(begun)
    progress = [HostProgress(name, name[0], phase) for name, phase in phases.items()]
    state = state_of(progress, **{"max_parallel": 2} | (rules or {}))
    found = {name: Precheck(**prechecks.get(name, {})) for name in phases}
    return " ".join(each.host for each in wave.next_hosts(state, found))


def test_free_places_are_not_filled_from_another_domain():
    assert choose("a1 b1 b2") == "a1"
    assert choose("b1 b2", {"a1": "restarting"}) == ""


def test_a_blocked_host_goes_after_all_the_others():
    assert choose("a1 b1 b2", a1={"blocker": "volume"}) == "b1 b2"
    assert choose("a1", a1={"blocker": "volume"}) == "a1"


def test_a_host_that_a_controller_wants_last_follows_the_others_and_so_does_its_domain():
    last = {"last": True}
    assert choose("a1 a2 b1", a1=last) == "b1"
    assert choose("a1 a2", a1=last) == "a2"
    assert choose("a1 b1", {"a2": "restarting"}, a1=last) == ""
    assert choose("a1 b1 b2", a1=last, b1=last) == "b2"
    assert choose("a1 b1", a1={"blocker": "volume"}, b1=last) == "b1"
    assert choose("a1 a2", rules={"deadline": 1}, a1=last) == "a2 a1"


def test_a_host_that_the_rule_for_drains_refuses_does_not_go():
    assert choose("a1 b1", a1={"refusal": "budget"}) == "b1"
    assert choose("a1", a1={"refusal": "budget"}) == ""


def test_hosts_that_would_compete_for_a_budget_go_apart_until_the_deadline():
    def both(budget):
        return {host: {"stays": {"db": (1, budget)}} for host in ("a1", "a2")}

    assert choose("a1 a2 a3", **both(1)) == "a1 a3"
    assert choose("a1 a2 a3", **both(2)) == "a1 a2"
    assert choose("a1 a2 a3", rules={"deadline": 1}, **both(1)) == "a1 a2"


def test_a_failed_host_keeps_its_place_and_a_missing_one_does_not():
    assert choose("b1 b2", {"a1": "failed"}) == "b1"
    assert choose("b1 b2", {"a1": "failed"}, a1={"keeps_down": True}) == ""
    assert choose("b1 b2", {"a1": "missing"}) == "b1 b2"


@pytest.mark.parametrize(
    ("failures", "tried", "halts"), [(1, 1, False), (2, 2, True), (2, 39, True), (2, 500, False)]
)
def test_repeated_failures_halt_the_wave(failures, tried, halts):
    assert hosts.should_halt(failures, tried) is halts


@pytest.mark.parametrize("seed", range(30))
def test_any_run_keeps_max_parallel_and_one_domain_and_finishes(seed):
    rng = random.Random(seed)
    progress = [HostProgress(f"h{n}", rng.choice("abc")) for n in range(15)]
    blocked = rng.sample([each.host for each in progress], 2)
    prechecks = {
        each.host: Precheck(
            blocker="stuck" * (each.host in blocked),
            stays=rng.choice([{"x": (1, 1)}, {"y": (1, 2)}]),
        )
        for each in progress
    }
    most = rng.randint(1, 4)
    state = state_of(progress, max_parallel=most, duration=2, deadline=rng.random() * 400)
    job = cache(lambda name, remaining, down: job_on(name, remaining=remaining, down=down))
    for now in range(1, 1000):
        state = replace(state, now=now)
        for each in state.in_phase("draining", "away", "returning", "restarting"):
            remaining = rng.randint(0, 1)
            host = Host(each.host, seen_at=now - rng.randint(0, 2))
            state = advance(state, host, job(each.host, remaining, rng.randint(0, 1)))
            assert (
                not (each.state == "draining" and remaining)
                or state.hosts[each.host].state == "draining"
            )
        chosen = wave.next_hosts(state, prechecks)
        state = wave.admit(state, {each.host: [] for each in chosen})
        out = [each for each in state.hosts.values() if each.state not in ("waiting", "done")]
        assert len(out) <= most and len({each.domain for each in out}) <= 1
        if wave.is_complete(state):
            break
    assert {each.state for each in state.hosts.values()} == {"done"}
