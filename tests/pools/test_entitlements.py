"""Quotas, sharing and hosts changing hands, on the real store and gate."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from opentwine.activities import job_commands, job_control, lending
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.messages.steps import StepCall
from opentwine.store.broker import hosts
from opentwine.store.broker.fleet_cache import FleetCache
from support.pool_region import check_books

WHOLE_HOST = {"resources": {"cpu": 10}}


def test_a_job_past_its_quota_says_by_how_much_and_goes_on_when_it_is_raised(region):
    region.add_hosts(4)
    region.entitle("shop", quota={"hosts": 1})
    region.apply("web", entitlement="shop", count=3, **WHOLE_HOST)
    assert len(region.places("web")) == 1
    assert "the quota is short by 2 hosts" in region.status("web").waiting

    region.entitle("shop", quota={"cpu": 25})
    region.settle()
    assert len(region.places("web")) == 2
    assert "the quota of entitlement shop is short by 5 cores" in region.status("web").waiting
    with pytest.raises(Conflict, match="uses 2 hosts, more than its new quota"):
        region.entitle("shop", quota={"hosts": 1})


def test_an_entitlement_takes_only_hosts_with_the_labels_that_it_requires(region):
    region.add_hosts(2)
    region.add_hosts(1, labels={"disk": "ssd"})
    region.entitle("shop", require={"disk": "ssd"})
    region.apply("web", entitlement="shop", count=2, **WHOLE_HOST)
    assert region.places("web") == ["host-3"]
    assert "2 lack disk=ssd" in region.status("web").waiting


def test_a_sharing_entitlement_runs_on_the_others_hosts_and_profile_within_its_own_quota(region):
    region.add_hosts(3)
    region.define("fast", 1111)
    region.entitle("shop", profile="fast", quota={"hosts": 1})
    region.entitle("reports", share="shop", quota={"cpu": 2})
    region.apply("web", entitlement="shop")
    region.apply("sums", entitlement="reports", count=3)
    assert region.places("sums") == region.places("web") * 2
    assert {knob for *_, knob in region.starts} == {1111}
    assert "entitlement reports is short by 1 core" in region.status("sums").waiting
    assert (region.entitlement("shop").cpu_used, region.entitlement("reports").hosts_used) == (
        1000,
        0,
    )


def test_a_host_goes_back_once_it_is_empty_but_not_while_it_holds_a_volume(region):
    region.add_hosts(2)
    region.entitle("shop")
    region.apply("web", entitlement="shop", **WHOLE_HOST)
    region.apply("db", entitlement="shop", volumes={"data": {"path": "/data"}})
    with_data = region.places("db")
    for job in ("web", "db"):
        region.run(job_commands.run, SYSTEM, job, job_rules.delete)
    region.settle()
    assert region.where("owner = 'shop'") == with_data

    region.run(job_commands.run, SYSTEM, "db", job_rules.delete, True)
    region.settle()
    assert region.where("owner = 'shop'") == []
    assert region.deleted_volumes == with_data


def test_a_change_of_entitlement_is_a_rolling_move(region):
    region.add_hosts(4)
    region.define("fast", 1111)
    region.entitle("shop", profile="fast")
    job = {"count": 3, "controller": {"name": "web"}, **WHOLE_HOST}
    region.apply("web", **job)
    region.submit("web", entitlement="shop", **job)

    def has_moved():
        assert len(region.places("web")) >= 2
        return len(region.starts) == 6 and len(region.places("web")) == 3

    region.until(has_moved)
    assert (
        region.where("owner IS NOT NULL") == region.where("owner = 'shop'") == region.places("web")
    )
    assert [knob for *_, knob in region.starts[3:]] == [1111] * 3
    offered = {(op.kind, op.cause) for request in region.requests for op in request.pending}
    assert offered == {("move", "rollout")}


def test_a_system_task_waits_for_the_profile_and_keeps_no_host_from_going_back(region):
    region.add_hosts(1)
    region.define("fast", 1111)
    region.entitle("shop", profile="fast")
    region.slow.add("host-1")
    region.apply("monitor", entitlement="shop", type="system")
    region.apply("web", entitlement="shop")
    region.slow.clear()
    region.until(lambda: len(region.starts) == 2)
    assert {knob for *_, knob in region.starts} == {1111}

    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    region.until(lambda: region.host("host-1").profile is None)
    assert (region.places("monitor"), region.host("host-1").entitlement) == ([], None)


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_allocators_never_over_commit_pass_a_quota_or_share_a_host(region, seed):
    database, settings = region.database, region.settings
    size = {"kind": "inventory", "cpu_milli": 8000, "memory": 2**35, "disk": 2**40}
    fleet = [HostFacts(name=f"host-{n}", datacenter=f"dc-{n % 3}", **size) for n in range(10)]
    region.run(hosts.import_hosts, fleet, "a test")
    region.entitle("a", quota={"hosts": 4}, lend={"recall_deadline": "1s"})
    region.entitle("b", quota={"hosts": 5, "cpu": 30})
    region.entitle("c", share="b", quota={"cpu": 9})
    region.entitle("d", opportunistic=True, quota={"hosts": 6})
    region.entitle("e")

    def submit_and_place(worker):
        random, cache = Random(f"{seed}-{worker}"), FleetCache()
        jobs = {}
        for _ in range(12):
            team = random.choice("abcde")
            name = f"{team}-{worker}"
            if name in jobs:
                region.run(
                    job_commands.run, SYSTEM, name, job_rules.scale, random.choice([0, 0, 2, 7])
                )
            else:
                jobs[name] = {
                    "count": random.randint(1, 6),
                    "resources": {"cpu": random.randint(1, 7)},
                }
                region.submit(name, entitlement=team, **jobs[name])
            for job in (name, random.choice(list(jobs))):
                if job_control.round_for(database, settings, RoundInput(job=job)).allocate:
                    job_control.allocate_for(database, settings, cache, RoundInput(job=job))
                    job_control.round_for(database, settings, RoundInput(job=job))
            if random.random() < 0.2:
                region.run(lending.recall_for, "a", 2, "a peak")
            pool = random.choice(["a", "b", "e"])
            region.run_step(lending.offer_idle_hosts, StepCall(kind=None, key=pool))
            for (key,) in region.sql("SELECT DISTINCT handoff FROM loans WHERE drain IS NOT NULL"):
                call = StepCall(kind=None, key=key)
                region.run_step(lending.evict_borrower, call)
                call.arguments = [region.run_step(lending.borrower_has_left, call).value or []]
                region.run_step(lending.return_to_owner, call)
            check_books(database)
            region.wait(0.3)

    with ThreadPoolExecutor(5) as workers:
        list(workers.map(submit_and_place, range(5)))
    # The fleet was fought over.
    assert region.sql("SELECT 1 FROM operations WHERE no_room != '' LIMIT 1")
    assert len(region.sql("SELECT * FROM host_time")) >= 3
