"""The pure decisions behind profile switches and loans."""

from dataclasses import replace
from random import Random

import pytest

from opentwine.planning import drains, lending, profiles, records
from opentwine.planning.allocator import Demand, Host, Shape
from opentwine.planning.lending import Idle
from opentwine.planning.ownership import Ownership, PoolProfile
from opentwine.planning.profiles import Candidate, Failures, Setup
from opentwine.planning.records import DrainRequest, PendingCleanup
from opentwine.schemas.pool import EntitlementSpec, Lend
from support.world import World

NOON = 12 * 3600.0


OWNER, TARGET = "profile/pool", PoolProfile("p", 1)


def candidate(
    name, *, ready=True, tenants=0, matches=False, drain=None, unused_since=None, **facts
):
    """A host of the pool, and the jobs on it."""
    host = records.Host(name, tenants=tenants, lost=facts.get("lost", False))
    host.drains += [replace(drain, owner=OWNER)] if drain else []
    host.drains += (
        [DrainRequest(9, "maintenance", phase=facts["other"])] if "other" in facts else []
    )
    ownership = Ownership(
        name, owner="pool", offered=unused_since is not None, ready=ready, idle_since=unused_since
    )
    ownership.profile, ownership.profile_version = ("p", 1) if matches else (None, 0)
    ownership.last_user = "another" if facts.get("needs_clearing") else "pool"
    failures = Failures(
        {name: "no"} if facts.get("failed") else {}, "halted" * facts.get("halted", 0)
    )
    setup = Setup(name, state="asked" if facts.get("asked") else "void")
    world = World(hosts=1)
    job = world.apply().state
    world.run()
    cleared = [drain.id] if facts.get("emptied") else []
    placement = replace(job.placements[0, "host-0"], host=name, cleared_for=cleared)
    job.placements = {(0, name): placement} if tenants and ready else {}
    job.cleanups = [PendingCleanup(0, 1, name)] if facts.get("tearing_down") else []
    return Candidate(host, ownership, setup, TARGET, failures), [job]


def steps_for(*hosts, batch=1):
    """What `ProfileRollout` does with each host, and then its `HostProfileSwitch`."""
    jobs = {each.name: found for each, found in hosts}
    choice = profiles.choose(
        "pool", [each for each, _ in hosts], jobs, room=batch, keep=60, now=1000
    )
    steps = {"make_ready": choice.make_ready, "switch": [], "drain": []}
    steps["end_drain"] = [name for name, request in choice.requests.items() if request is None]
    steps["close"] = [name for name, r in choice.requests.items() if r and r.phase == "closed"]
    for each, found in hosts:
        if any(each.name in batch for batch in choice.batches):
            if not profiles.is_empty(each, found):
                steps["drain"] += [] if each.host.active_drain else [each.name]
            elif not profiles.why_not_yet(each, found):
                steps["switch"].append(each.name)
    return {step: names for step, names in steps.items() if names}


DRAINING = DrainRequest(1, "profile", stops_allowed=False, began_at=990)


def test_a_stalled_drain_gives_way_only_where_it_does_harm_and_then_rests():
    def review(request, **options):
        return drains.check("a", request, [], 1000, **options)

    stalled = replace(DRAINING, began_at=0)
    assert review(stalled).is_active
    assert not review(replace(stalled, stops_allowed=True)).is_active
    assert not review(stalled, others_wait=True).is_active
    assert review(replace(stalled, retries=1), others_wait=True).is_active
    resting = review(stalled, others_wait=True)
    assert steps_for(candidate("a", tenants=1, drain=resting)) == {}
    assert steps_for(candidate("a", tenants=1, drain=resting), candidate("b", tenants=1)) == {
        "drain": ["b"]
    }
    assert steps_for(candidate("a", tenants=1, drain=replace(resting, retry_at=999))) == {
        "drain": ["a"]
    }


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ({"ready": False, "tenants": 1}, ["switch"]),
        ({"ready": False, "matches": True}, ["make_ready"]),
        ({"ready": False, "matches": True, "needs_clearing": True}, ["switch"]),
        ({"ready": False, "tearing_down": True}, []),
        ({"ready": False, "other": "handed_over"}, []),
        ({"ready": False, "tenants": 1, "failed": True}, ["close"]),
        ({"tenants": 1}, ["drain"]),
        ({"tenants": 1, "other": "draining"}, []),
        ({"tenants": 1, "drain": DRAINING}, []),
        ({"tenants": 1, "drain": DRAINING, "emptied": True}, ["switch"]),
        ({"tenants": 1, "drain": DRAINING, "lost": True}, ["end_drain"]),
        ({"unused_since": 990}, []),
        ({"unused_since": 900}, ["switch"]),
    ],
)
def test_the_next_step_for_one_host(host, expected):
    assert list(steps_for(candidate("a", **host))) == expected


def test_a_halt_lets_switches_in_flight_finish_and_begins_no_other():
    assert steps_for(
        candidate("asked", ready=False, asked=True, tenants=1, drain=DRAINING, halted=True),
        candidate("draining", tenants=1, drain=DRAINING, halted=True),
        candidate("next", tenants=1, halted=True),
        batch=5,
    ) == {"switch": ["asked"], "end_drain": ["draining"]}


def test_an_edit_takes_a_batch_of_hosts_the_emptiest_first():
    hosts = [candidate(f"h{n}", tenants=n) for n in (5, 0, 3, 1)]
    under_way = candidate("busy", tenants=1, drain=DRAINING)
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
    assert offered(1, False) == offered(lending.LONGEST_EXTRA_KEEP, True) == ["a"]


def test_a_window_across_midnight_turns_at_its_edges():
    lend = Lend(window="22:00-06:00")
    assert lending.window_changes_at(lend, NOON) == 22 * 3600
    assert lending.window_changes_at(lend, 22 * 3600) == 30 * 3600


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
