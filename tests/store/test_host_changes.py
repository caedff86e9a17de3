"""Hosts that come back different: what is recorded, and what becomes of their tasks."""

import pytest

from opentwine.activities import job_commands
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.inventory import HostFacts
from opentwine.store.broker import hosts
from opentwine.store.shard import discovery
from opentwine.store.views.hosts import host_status
from support.bare_region import GIB, BareRegion
from support.pool_region import PoolRegion

PINNED = {"volumes": {"data": {"path": "/data"}}}
MOVABLE = {"volumes": {"data": {"path": "/data", "movable": True}}}
SSD = {"labels": {"disk": "ssd"}}


@pytest.fixture
def region(database, monkeypatch):
    made = BareRegion(database, monkeypatch)
    made.entitle("default")
    return made


def host(region, name="a"):
    return region.run(host_status, SYSTEM, name)


def import_host(region, replace=False, **facts):
    region.run(hosts.import_hosts, [HostFacts(name="a", **facts)], "ops", replace=replace)


def generations(region, job):
    return [task.generation for task in region.status(job).tasks]


def test_a_host_that_shrank_offers_its_true_size_and_what_no_longer_fits_is_shown_and_moved(region):
    region.add_host("a", memory=32 * GIB)
    region.apply("big", resources={"memory": "24Gi"})
    region.add_host("a", memory=4 * GIB)
    region.settle()
    assert host(region).memory == 4 * GIB
    assert region.events("host.changed") == ["a: memory changed from 32Gi to 4Gi"]
    waiting = region.status("big").waiting
    assert "a has 4Gi of memory, and its tasks reserve 24Gi; cannot be placed" in waiting

    region.add_host("b", memory=32 * GIB)
    region.wait(2)
    region.settle()
    assert region.places("big") == ["b"]
    region.apply("next", resources={"memory": "24Gi"})
    assert region.places("next") == []


@pytest.mark.parametrize(
    ("resources", "shrunk"),
    [
        ({"cpu": 3}, {"cpu_milli": 7000}),
        ({"memory": "16Gi"}, {"memory": 40 * GIB}),
        ({"disk": "100Gi"}, {"disk": 250 * GIB}),
    ],
)
def test_only_as_many_tasks_leave_as_must_and_those_with_data_stay(region, resources, shrunk):
    region.add_host("a")
    region.apply("first", resources=resources)
    region.apply("second", resources=resources)
    region.apply("stateful", resources=resources, **MOVABLE)
    region.add_host("b")
    region.add_host("a", **shrunk)
    region.settle()
    assert [region.places(job) for job in ("first", "second", "stateful")] == [["a"], ["b"], ["a"]]


@pytest.mark.parametrize(
    ("facts", "needs", "after", "why"),
    [
        (SSD, {"placement": {"require": {"disk": "ssd"}}}, {}, "a lacks disk=ssd"),
        ({"type": "big"}, {"placement": {"require": {"type": "big"}}}, {}, "a lacks type=big"),
        (SSD, {"entitlement": "fast"}, {"labels": {"disk": "hdd"}}, "a lacks disk=ssd"),
        ({}, {}, {"drivers": ["container"]}, "a lacks the process driver"),
        ({"gpus": 2}, {"resources": {"gpu": 2}}, {"gpus": 1}, "a no longer has its GPU"),
        (
            {"gpus": 1, "gpu_model": "A100"},
            {"resources": {"gpu": 1, "gpu_models": ["A100"]}},
            {"gpus": 1, "gpu_model": "T4"},
            "a lacks a GPU of model A100",
        ),
    ],
)
@pytest.mark.parametrize("kind", ["service", "batch"])
def test_a_task_leaves_a_host_that_no_longer_matches(region, kind, facts, needs, after, why):
    region.entitle("fast", require={"disk": "ssd"})
    region.add_host("a", **facts)
    region.apply("job", type=kind, **needs)
    region.add_host("b", **facts)
    region.add_host("a", **after)
    region.settle()
    assert region.places("job") == ["b"]
    assert region.events("task.unfit") == [f"task 0 cannot stay as it is: {why}"]


def test_a_task_whose_data_cannot_move_stays_and_says_why_until_the_host_is_repaired(region):
    region.add_host("a", **SSD)
    region.apply("db", placement={"require": {"disk": "ssd"}}, **PINNED)
    before = generations(region, "db")
    region.add_host("b", **SSD)
    region.add_host("a")
    region.settle()
    assert "a lacks disk=ssd; its volume is not movable" in region.status("db").waiting
    region.add_host("a", **SSD)
    region.settle()
    assert (region.status("db").waiting, generations(region, "db")) == ("", before)


def test_a_smaller_revision_cures_a_task_that_cannot_leave_its_shrunken_host(region):
    region.add_host("a")
    region.apply("db", resources={"memory": "24Gi"}, **PINNED)
    region.add_host("a", memory=4 * GIB)
    region.settle()
    region.apply("db", resources={"memory": "2Gi"}, **PINNED)
    status = region.status("db")
    assert (status.state, status.waiting, host(region).memory_used) == ("running", "", 2 * GIB)


def test_a_stopped_task_with_a_movable_volume_starts_elsewhere_if_its_host_is_too_small(region):
    region.add_host("a")
    region.apply("cache", resources={"memory": "24Gi"}, **MOVABLE)
    region.run(job_commands.run, SYSTEM, "cache", commands.stop)
    region.settle()
    region.add_host("b")
    region.add_host("a", memory=4 * GIB)
    region.run(job_commands.run, SYSTEM, "cache", commands.start)
    region.settle()
    assert region.places("cache") == ["b"]


def test_a_missing_gpu_is_not_given_out_and_a_pinned_task_takes_one_that_is_left(region):
    region.add_host("a", gpus=2)
    region.apply("first", resources={"gpu": 1})
    region.apply("pinned", resources={"gpu": 1}, **PINNED)
    region.run(job_commands.run, SYSTEM, "first", commands.delete)
    region.settle()
    region.add_host("a", gpus=1)
    region.settle()
    region.apply("late", resources={"gpu": 1})
    assert region.sql("SELECT job, gpus FROM placements") == [("pinned", [0])]
    assert (host(region).gpus, region.places("pinned")) == (1, ["a"])


def test_a_new_rule_moves_no_task_past_a_pause_and_an_entitlements_moves_none(region):
    region.add_host("a", labels={"old": "yes"})
    region.apply("web")
    region.add_host("b", **SSD)
    region.add_host("a")
    region.entitle("default", require={"disk": "ssd"})
    region.run(job_commands.run, SYSTEM, "web", commands.pause)
    region.apply("web", placement={"require": {"disk": "ssd"}})
    assert region.places("web") == ["a"]


def test_a_host_that_joins_a_full_rack_loses_its_task(region):
    region.add_host("a")
    region.add_host("b")
    region.apply("web", count=2, placement={"max_per_rack": 1})
    region.add_host("c")
    region.add_host("b", rack="a-rack")
    region.settle()
    assert len(region.places("web")) == 2
    assert "c" in region.places("web")


def test_a_new_address_restarts_the_tasks_that_use_it_even_in_a_paused_job(region):
    region.add_host("a")
    region.apply("binds", env={"BIND": "${host.address}"})
    region.apply("listens", ports={"http": "auto"})
    region.apply("client", env={"PEER": "${jobs.listens.address}"})
    region.apply("worker")
    region.run(job_commands.run, SYSTEM, "binds", commands.pause)
    jobs = ("binds", "listens", "client", "worker")
    before = {job: generations(region, job) for job in jobs}
    region.add_host("a", address="127.0.0.2")
    region.settle()
    assert [job for job in jobs if generations(region, job) == before[job]] == ["worker"]
    (listed,) = region.run(discovery.endpoints_of, ["listens"])
    assert [peer.address for peer in listed.endpoints] == ["127.0.0.2"]


def test_an_agents_facts_are_followed_fewer_as_well_as_more_with_an_event_for_each(region):
    region.add_host("a", labels={"disk": "ssd", "nic": "25g"}, gpus=2, gpu_model="T4", type="big")
    region.add_host("a", labels={"nic": "100g", "new": "yes"}, gpus=0, cpu_milli=12_000)
    region.add_host("a", labels={"nic": "100g", "new": "yes"}, gpus=0, cpu_milli=12_000)
    found = host(region)
    assert (found.labels, found.gpus, found.gpu_model) == ({"nic": "100g", "new": "yes"}, 0, "")
    assert region.events("host.changed") == [
        "a: cpu changed from 10 cores to 12 cores",
        "a: gpu_model changed from T4 to none",
        "a: gpus changed from 2 to none",
        "a: label disk changed from ssd to none",
        "a: label new changed from none to yes",
        "a: label nic changed from 25g to 100g",
        "a: type changed from big to none",
    ]


@pytest.mark.parametrize("imported_first", [True, False])
def test_what_the_operator_set_wins_and_the_conflict_is_one_event(region, imported_first):
    claims = {"labels": {"tier": "pci", "nic": "25g"}, "rack": "r2"}
    if not imported_first:
        region.add_host("a", **claims)
    import_host(region, labels={"tier": "dmz"}, rack="r1", memory=GIB)
    region.add_host("a", **claims)
    region.add_host("a", **claims)
    found = host(region)
    assert (found.labels, found.rack) == ({"tier": "dmz", "nic": "25g"}, "r1")
    assert found.memory == 64 * GIB
    assert region.events("host.conflict") == [
        "a: its agent reports label tier pci, but it was imported with dmz; the import wins",
        "a: its agent reports rack r2, but it was imported with r1; the import wins",
    ]
    region.add_host("a")
    assert host(region).labels == {"tier": "dmz"}


def test_an_import_adds_to_earlier_ones_unless_it_replaces_them(region):
    region.add_host("a", labels={"nic": "25g"})
    import_host(region, labels={"tier": "dmz", "nic": "1g"}, rack="r1")
    import_host(region, labels={"owner": "ops"})
    assert host(region).labels == {"tier": "dmz", "nic": "1g", "owner": "ops"}
    import_host(region, labels={"owner": "ops"}, replace=True)
    found = host(region)
    assert found.labels == {"nic": "25g", "owner": "ops"}
    assert (found.rack, found.region) == ("a-rack", "local")


@pytest.fixture
def pools(database, monkeypatch, tmp_path):
    made = PoolRegion(database, monkeypatch, tmp_path)
    made.add_hosts(1, memory=GIB)
    return made


def test_huge_pages_are_subtracted_before_a_host_is_claimed(pools):
    pools.define("paged", 500, hugepages={"2Mi": 256})
    pools.entitle("team", profile="paged")
    pools.apply("web", entitlement="team", count=3, resources={"memory": "256Mi"})
    assert pools.places("web") == ["host-1", "host-1"]
    assert "lacks memory" in pools.status("web").waiting
    assert (pools.host("host-1").memory, pools.events("task.unfit")) == (GIB // 2, [])


def test_huge_pages_that_are_added_later_move_what_no_longer_fits(pools):
    pools.define("paged", 500)
    pools.entitle("team", profile="paged")
    for name in ("first", "second"):
        pools.apply(name, entitlement="team", resources={"memory": "400Mi"}, **MOVABLE)
    pools.add_hosts(1, memory=GIB)
    pools.define("paged", 500, hugepages={"2Mi": 256})
    pools.until(lambda: pools.places("first") + pools.places("second") == ["host-1", "host-2"])
