"""The pure decisions behind profile switches and loans."""

from dataclasses import replace
from random import Random

import pytest

from opentwine.planning import lending, profiles
from opentwine.planning.allocator import Demand, Host, Shape
from opentwine.planning.lending import Idle
from opentwine.planning.profiles import Candidate
from opentwine.schemas.pool import EntitlementSpec, Lend

NOON = 12 * 3600.0


def steps_for(*hosts, batch=1, halted=False):
    steps = profiles.next_steps(hosts, batch=batch, halted=halted, keep=60, now=1000)
    return {step: names for step, names in vars(steps).items() if names and step != "again"}


def test_a_stalled_drain_gives_way_only_where_it_does_harm_and_then_rests():
    stalled = Candidate("a", tenants=1, hold="draining")
    waiting = Candidate("b", tenants=1)
    assert steps_for(stalled) == {}
    assert steps_for(replace(stalled, keeps_down=True)) == {"pass_over": ["a"]}
    assert steps_for(stalled, waiting) == {"pass_over": ["a"], "drain": ["b"]}
    assert steps_for(replace(stalled, passed_over=1), waiting) == {}
    assert steps_for(replace(waiting, passed_over=1)) == {}
    assert steps_for(replace(waiting, passed_over=1, passed_over_at=-3000)) == {"drain": ["b"]}


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ({"ready": False, "tenants": 1}, ["switch"]),
        ({"ready": False, "matches": True}, ["make_ready"]),
        ({"ready": False, "matches": True, "needs_clearing": True}, ["switch"]),
        ({"ready": False, "tearing_down": True}, []),
        ({"ready": False, "handed_over": True}, []),
        ({"ready": False, "tenants": 1, "failed": True}, ["turn_away"]),
        ({"tenants": 1}, ["drain"]),
        ({"tenants": 1, "held_by_others": True}, []),
        ({"tenants": 1, "hold": "draining"}, []),
        ({"tenants": 1, "hold": "draining", "emptied": True}, ["switch"]),
        ({"tenants": 1, "hold": "draining", "lost": True}, ["end_hold"]),
        ({"unused_since": 990}, []),
        ({"unused_since": 900}, ["switch"]),
    ],
    ids=str,
)
def test_the_next_step_for_one_host(host, expected):
    assert list(steps_for(Candidate("a", **host))) == expected


def test_a_halt_lets_switches_in_flight_finish_and_begins_no_other():
    assert steps_for(
        Candidate("asked", ready=False, asked=True, tenants=1, hold="draining"),
        Candidate("draining", tenants=1, hold="draining"),
        Candidate("next", tenants=1),
        batch=5,
        halted=True,
    ) == {"switch": ["asked"], "end_hold": ["draining"]}


def test_an_edit_takes_a_batch_of_hosts_the_emptiest_first():
    hosts = [Candidate(f"h{n}", tenants=n) for n in (5, 0, 3, 1)]
    under_way = Candidate("busy", tenants=1, hold="draining", held_since=990)
    assert steps_for(*hosts, under_way, batch=3) == {"switch": ["h0"], "drain": ["h1"]}


@pytest.mark.parametrize(
    ("failed", "verified", "halts"), [(2, 0, False), (3, 0, True), (3, 100, False), (25, 100, True)]
)
def test_a_few_bad_hosts_among_many_do_not_halt_a_profile(failed, verified, halts):
    assert profiles.halts(failed, verified) == halts


def test_a_returned_host_is_kept_longer_while_its_owner_still_waits_but_not_for_ever():
    def offered(late, starved):
        host = Idle("a", kept_until=NOON)
        return lending.plan_offers([host], Lend(), starved=starved, now=NOON + late).offer

    assert offered(-1, False) == offered(1, True) == []
    assert offered(1, False) == offered(lending.LONGEST_TURN, True) == ["a"]


def test_a_window_across_midnight_turns_at_its_edges():
    lend = Lend(window="22:00-06:00")
    assert lending.window_turns_at(lend, NOON) == 22 * 3600
    assert lending.window_turns_at(lend, 22 * 3600) == 30 * 3600


def test_a_borrower_cannot_lend():
    with pytest.raises(ValueError, match="a borrower owns no host"):
        EntitlementSpec(name="a", opportunistic=True, lend={})


@pytest.mark.parametrize("seed", range(20))
def test_a_recall_takes_the_fewest_hosts_and_the_pools_own_before_the_free_pools(seed):
    random = Random(seed)
    coming, own, free = (
        [
            Host(f"{kind}-{n}", 8000, 2**36, datacenter=f"dc-{n % 3}")
            for n in range(random.randint(0, 4))
        ]
        for kind in ("coming", "own", "free")
    )
    cpu, count, claimable = (
        random.choice([1000, 3000, 8000]),
        random.randint(1, 20),
        random.randint(0, 3),
    )
    demand = Demand(Shape(cpu, 2**30), count, claimable=claimable, spread=("datacenter",))
    tasks = lending.choose_recalls(demand, coming=coming, own=own, free=free)
    each = 8000 // cpu
    usable = [host.name.split("-")[0] for host in coming + own + free[:claimable]]
    assert tasks.total() == min(count, each * len(usable))
    assert sorted(name.split("-")[0] for name in tasks) == sorted(usable[: -(-count // each)])
