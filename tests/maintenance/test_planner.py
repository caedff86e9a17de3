import random
from dataclasses import replace

import pytest

from opentwine.planning import maintenance as planner
from opentwine.planning.maintenance import Rules, Sight, Turn

RULES = Rules("patch", now=1000, patience=100)
SILENT = {"state": "suspect", "state_since": 0}


@pytest.mark.parametrize(
    ("turn", "host", "rules", "state", "says"),
    [
        ({"state": "draining"}, {"remaining": 1, "obstacle": "held"}, {}, "draining", "held"),
        ({"state": "draining"}, {"remaining": 1}, {"deadline": 0}, "draining", ""),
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
        ({"state": "returning"}, {"seen_at": 1, "down": ["db/0"]}, {}, "restarting", "db/0"),
        ({"state": "restarting"}, {"down": ["db/0"]}, {}, "restarting", "db/0"),
        ({"state": "restarting"}, {"down": ["db/0"]}, {"deadline": 1}, "done", ""),
        ({"state": "missing"}, {}, {"run": "fix"}, "waiting", ""),
        ({"state": "missing", "worked": True}, {}, {}, "done", ""),
        ({"state": "missing", "worked": True}, {"profile_fault": "x"}, {}, "returning", ""),
        ({"state": "failed"}, {"state": "retired"}, {}, "retired", ""),
    ],
)
def test_a_turn_goes_as_far_as_it_may(turn, host, rules, state, says):
    turn = Turn("h", **turn)
    planner.advance(turn, Sight(**host), replace(RULES, **rules))
    assert turn.state == state
    assert says in turn.reason


def choose(waiting, begun=(), budgets=None, rules=None, **sights):
    """A host's domain is the first letter of its name."""
    turns = [Turn(name, name[0]) for name in waiting.split()]
    begun = [Turn(name, name[0], state) for name, state in dict(begun).items()]
    hosts = {turn.host: Sight(**sights.get(turn.host, {})) for turn in turns + begun}
    rules = replace(RULES, **{"max_parallel": 2} | (rules or {}))
    return " ".join(t.host for t in planner.choose(turns, begun, hosts, budgets or {}, rules))


def test_free_places_are_not_filled_from_another_domain():
    assert choose("a1 b1 b2") == "a1"
    assert choose("b1 b2", {"a1": "restarting"}) == ""


def test_a_blocked_host_goes_after_all_the_others():
    assert choose("a1 b1 b2", a1={"blocker": "volume"}) == "b1 b2"
    assert choose("a1", a1={"blocker": "volume"}) == "a1"


def test_hosts_that_would_compete_for_a_budget_go_apart_until_the_deadline():
    both = {"a1": {"stays": {"db": 1}}, "a2": {"stays": {"db": 1}}}
    assert choose("a1 a2 a3", budgets={"db": 1}, **both) == "a1 a3"
    assert choose("a1 a2 a3", budgets={"db": 2}, **both) == "a1 a2"
    assert choose("a1 a2 a3", budgets={"db": 1}, rules={"deadline": 1}, **both) == "a1 a2"


def test_a_failed_host_keeps_its_place_and_a_missing_one_does_not():
    assert choose("b1 b2", {"a1": "failed"}) == "b1"
    assert choose("b1 b2", {"a1": "failed"}, a1={"down": ["db/0"]}) == ""
    assert choose("b1 b2", {"a1": "missing"}) == "b1 b2"


@pytest.mark.parametrize(
    ("failures", "tried", "halts"), [(1, 1, False), (2, 2, True), (2, 39, True), (2, 500, False)]
)
def test_repeated_failures_halt_the_wave(failures, tried, halts):
    assert planner.should_halt(failures, tried) is halts


@pytest.mark.parametrize("seed", range(30))
def test_any_run_keeps_max_parallel_and_one_domain_and_finishes(seed):
    rng = random.Random(seed)
    turns = [Turn(f"h{n}", rng.choice("abc")) for n in range(15)]
    stays = {turn.host: {rng.choice("xy"): 1} for turn in turns}
    blocked = set(rng.sample(sorted(stays), 2))
    rules = replace(RULES, max_parallel=rng.randint(1, 4), duration=2, deadline=rng.random() * 400)
    for now in range(1, 1000):
        rules = replace(rules, now=now)
        hosts = {
            turn.host: Sight(
                seen_at=now - rng.randint(0, 2),
                remaining=rng.randint(0, 2),
                down=["x/0"] * rng.randint(0, 1),
                stays=stays[turn.host],
                blocker="stuck" * (turn.host in blocked),
            )
            for turn in turns
        }
        for turn in turns:
            was_draining = turn.state == "draining"
            planner.advance(turn, hosts[turn.host], rules)
            assert not (was_draining and hosts[turn.host].remaining) or turn.state == "draining"
        waiting = [turn for turn in turns if turn.state == "waiting"]
        begun = [turn for turn in turns if turn.state != "waiting"]
        for turn in planner.choose(waiting, begun, hosts, {"x": 1, "y": 2}, rules):
            turn.become("draining", now)
        out = [turn for turn in turns if turn.state not in ("waiting", "done")]
        assert len(out) <= rules.max_parallel and len({turn.domain for turn in out}) <= 1
        if not out and not waiting:
            break
    assert {turn.state for turn in turns} == {"done"}
