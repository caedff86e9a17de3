"""Profile switches, on the real store and gate."""

import pytest

from opentwine.activities import entitlements, heartbeats, job_commands
from opentwine.activities.maintenance_commands import undrain
from opentwine.planning import drains
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_api import PROTOCOL, Enrolment, Heartbeat
from opentwine.schemas.pool import ProfileSpec
from opentwine.store.broker import health, hosts
from opentwine.store.views.pools import profile_status

UNKNOWN = {"net.core.no_such_knob": "1"}
APART = {"placement": {"max_per_host": 1}}
PINNED = APART | {"volumes": {"data": {"path": "/data"}}}


def fast_entitlement(region, hosts, **fields):
    region.add_hosts(hosts)
    region.define("fast", 1111)
    region.entitle("shop", profile="fast", **fields)


def running(region, job, count):
    return lambda: len(region.places(job)) == count and not region.status(job).operations


def test_a_task_starts_only_once_its_hosts_profile_is_verified(region):
    fast_entitlement(region, 1)
    region.slow.add("host-1")
    region.apply("db", entitlement="shop")
    assert "set up with its profile" in region.status("db").waiting
    assert (region.starts, region.host("host-1").profile) == ([], None)
    assert "host-1: being given profile fast" in region.entitlement("shop").switching

    region.slow.clear()
    region.until(running(region, "db", 1))
    host = region.host("host-1")
    assert region.starts == [("db", "host-1", 1111)]
    assert (host.profile, host.profile_private, host.switching) == ("fast", True, "")


def test_a_host_that_matches_already_is_not_switched(region):
    region.add_hosts(1)
    region.entitle("other")
    region.apply("web")
    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    region.settle()
    region.apply("db", entitlement="other")
    assert region.places("db") == ["host-1"]
    assert region.applied == region.sql("SELECT * FROM host_setups") == []


def test_a_released_host_is_preferred_while_it_keeps_its_profile_and_then_restored(region):
    fast_entitlement(region, 5)
    region.apply("db", entitlement="shop")
    (host,) = region.places("db")
    region.run(job_commands.run, SYSTEM, "db", job_rules.scale, 0)
    region.pass_time(10)
    assert (region.host(host).entitlement, region.host(host).profile) == (None, "fast")

    region.run(job_commands.run, SYSTEM, "db", job_rules.scale, 1)
    region.until(running(region, "db", 1))
    assert (region.places("db"), len(region.applied)) == ([host], 1)

    region.run(job_commands.run, SYSTEM, "db", job_rules.scale, 0)
    assert 28 < region.until(lambda: region.host(host).profile is None) < 35
    assert region.knob(host) is None
    # A finished job's logs stay until somebody else gets the host.
    assert region.applied[-1] == (host, None, False)
    region.settle()
    assert region.sql("SELECT * FROM outbox") == []


def test_an_edit_switches_one_host_at_a_time_and_only_as_the_controller_allows(region):
    fast_entitlement(region, 3)
    region.apply("db", entitlement="shop", count=3, controller={"name": "db"}, **PINNED)
    region.controller = lambda request: []
    assert region.define("fast", 2222).notes == [
        "switches entitlement shop's hosts, 1 at a time: host-1, host-2, host-3",
        "moves or restarts the tasks of these jobs, as they allow: db",
    ]
    region.pass_time(30)
    assert [op.cause for op in region.requests[-1].pending] == ["profile"]
    assert [region.knob(host) for host in region.hosts] == [1111] * 3

    def is_done():
        assert len(region.where("closed != ''")) <= 1 and len(region.places("db")) >= 2
        return len(region.starts) == 6 and not region.entitlement("shop").switching

    region.controller = lambda request: [op.id for op in request.pending]
    region.until(is_done)
    assert sorted(region.starts[3:]) == [("db", host, 2222) for host in region.hosts]
    assert region.deleted_volumes == []


def test_tasks_move_once_each_when_their_entitlement_changes_its_profile(region):
    fast_entitlement(region, 4)
    region.define("slow", 3333)
    region.apply(
        "web", entitlement="shop", count=3, placement={"spread": ["rack"]}, resources={"cpu": 4}
    )
    region.starts.clear()
    region.entitle("shop", profile="slow")
    region.until(lambda: not region.entitlement("shop").switching and running(region, "web", 3)())
    assert [knob for *_, knob in region.starts] == [3333] * 3


def test_a_failed_switch_sets_the_host_aside_until_it_is_undrained(region):
    region.add_hosts(1, labels={"liked": "yes"})
    fast_entitlement(region, 2)
    region.faulty.add("host-1")
    job = {"entitlement": "shop", "placement": {"prefer": {"liked": "yes"}, "max_per_host": 1}}
    region.apply("db", **job)
    region.until(running(region, "db", 1))
    host = region.host("host-1")
    assert region.places("db") != ["host-1"]
    assert (host.closed, host.entitlement, host.profile) == ("set aside", None, None)
    assert host.switching == "set aside, as profile fast failed: it has no such knob"

    region.apply("db", count=3, **job)
    assert "profile fast failed" in region.status("db").waiting
    region.faulty.clear()
    region.run(undrain, SYSTEM, ["host-1"], region.settings)
    region.until(running(region, "db", 3))
    assert region.knob("host-1") == 1111


@pytest.mark.parametrize(("fleet", "tasks"), [(1, 1), (6, 1), (6, 6)])
def test_a_profile_that_fails_everywhere_leaves_the_free_pool_usable(region, fleet, tasks):
    region.add_hosts(fleet)
    region.define("fast", sysctls={"net.core.somaxconn": "1111", **UNKNOWN})
    region.entitle("shop", profile="fast")
    region.apply("db", entitlement="shop", count=tasks, **APART)
    region.pass_time(15)
    assert "no_such_knob" in region.status("db").waiting
    assert ("halted" in region.status("db").waiting) == (fleet > 2)
    assert len(region.applied) == max(min(3, fleet), tasks)
    assert region.starts == region.where("owner IS NOT NULL") == []
    assert len(region.where("closed != ''")) == fleet // 3

    usable = fleet - fleet // 3
    region.apply("web", count=usable, **APART)
    assert [knob for *_, knob in region.starts] == [None] * usable
    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    region.define("fast", 1111)
    region.until(running(region, "db", tasks))
    assert region.where("closed != ''") == []


def test_a_bad_edit_halts_and_its_tasks_run_on_with_the_earlier_values(region):
    fast_entitlement(region, 5)
    region.apply("db", entitlement="shop", count=5, **PINNED)
    region.faulty.update(region.hosts)
    region.define("fast", 2222)
    region.until(lambda: "halted" in region.entitlement("shop").switching)
    region.pass_time(25)
    assert len(region.places("db")) == 5
    assert [knob for *_, knob in region.starts[5:]] == [1111] * 3
    assert len(region.run(profile_status, SYSTEM, "fast").failures) == 3

    region.faulty.clear()
    assert len(region.run(entitlements.retry_profile, SYSTEM, "fast")) == 3
    region.until(lambda: not region.entitlement("shop").switching and running(region, "db", 5)())
    assert [region.knob(host) for host in region.hosts] == [2222] * 5


@pytest.mark.parametrize("next_profile", [None, "slow"])
def test_a_host_that_changes_hands_during_a_switch_ends_with_its_new_users_profile(
    region, next_profile
):
    fast_entitlement(region, 1)
    region.define("slow", 3333)
    region.entitle("other", profile=next_profile)
    region.slow.add("host-1")
    region.apply("db", entitlement="shop")
    region.run(job_commands.run, SYSTEM, "db", job_rules.delete)
    region.settle()
    region.apply("web", entitlement="other")
    assert (region.host("host-1").entitlement, region.starts) == ("other", [])

    region.slow.clear()
    region.until(running(region, "web", 1))
    assert region.starts == [("web", "host-1", next_profile and 3333)]
    assert (region.host("host-1").profile, region.host("host-1").closed) == (next_profile, "")


def test_a_new_profile_with_a_deleted_ones_name_is_applied(region):
    fast_entitlement(region, 1)
    region.apply("db", entitlement="shop")
    with pytest.raises(Conflict, match="shop uses the profile"):
        region.run(entitlements.delete_profile, SYSTEM, "fast")
    region.run(job_commands.run, SYSTEM, "db", job_rules.delete)
    region.settle()
    region.entitle("shop")
    region.run(entitlements.delete_profile, SYSTEM, "fast")
    region.define("fast", 2222)
    region.entitle("shop", profile="fast")
    region.apply("db", entitlement="shop")
    assert region.starts[-1] == ("db", "host-1", 2222)


def test_a_new_agent_gets_the_profile_before_the_hosts_task_starts_again(region):
    fast_entitlement(region, 1)
    region.apply("db", entitlement="shop", **PINNED)
    region.lose("host-1")
    region.run(health.fence, SYSTEM, "host-1")
    region.install_agent("host-1")
    facts = HostFacts(name="host-1")
    new = Enrolment(
        protocol=PROTOCOL, version="0", agent_id="host-1", facts=facts, drivers=["process"]
    )
    region.run(hosts.enrol, new, "local")
    region.beat({"db": 137})
    region.until(lambda: len(region.starts) == 2)
    assert region.starts[1] == ("db", "host-1", 1111)


def test_a_profile_that_a_host_cannot_keep_is_applied_again_through_the_gate(region):
    fast_entitlement(region, 1)
    region.apply("db", entitlement="shop", **PINNED)
    beat = Heartbeat(host="host-1", agent_id="host-1", boot_id="1", full=True, serial=0)
    fault = beat.model_copy(update={"profile_fault": "volumes are not on xfs"})
    for _ in range(2):
        region.run(heartbeats.record_reports, [fault])
    region.until(lambda: len(region.applied) == 2 and running(region, "db", 1)())
    assert region.events("profile.drifted") == [
        "host-1 cannot keep its profile: volumes are not on xfs"
    ]


def test_a_lost_host_does_not_hold_up_an_edit_and_catches_up_on_its_return(region):
    fast_entitlement(region, 2)
    region.apply(
        "db", entitlement="shop", count=2, update={"max_unavailable": 2, "min_healthy": 0}, **PINNED
    )
    region.slow.add("host-1")
    region.define("fast", 2222)
    region.until(lambda: "being given" in region.host("host-1").switching)
    region.lose("host-1")
    region.until(lambda: region.starts[-1] == ("db", "host-2", 2222))

    region.lose_workflows()
    region.slow.clear()
    region.bring_back("host-1")
    region.until(lambda: len(region.starts) == 4)
    assert region.starts[-1] == ("db", "host-1", 2222)


def test_a_host_whose_agent_takes_no_calls_is_given_up(region):
    region.add_hosts(1, labels={"liked": "yes"})
    fast_entitlement(region, 1)
    region.deaf.add("host-1")
    region.apply("db", entitlement="shop", placement={"prefer": {"liked": "yes"}})
    region.until(running(region, "db", 1))
    assert region.places("db") == ["host-2"]
    assert "its agent is not answering" in region.host("host-1").switching


def test_a_reboot_for_kernel_arguments_is_not_taken_for_a_failure(region):
    region.add_hosts(2)
    region.run(entitlements.apply_profile, SYSTEM, ProfileSpec(name="fast", kernel_args=["nosmt"]))
    region.entitle("shop", profile="fast")
    region.slow.update(region.hosts)
    region.apply("db", entitlement="shop")
    (rebooting,) = region.where("owner = 'shop'")
    region.hosts.clear()
    region.wait(120)
    region.run(lambda tx: tx.execute("UPDATE listening SET since = 0, until = %(t)s", t=tx.now))
    region.run(health.find_suspects, region.settings.model_copy(update={"suspect_after": 20.0}))
    assert region.where("state = 'healthy'") == [rebooting]


def test_a_drain_that_keeps_a_task_down_is_given_up_and_tried_again_later(region, monkeypatch):
    monkeypatch.setattr(drains, "TIMEOUT", 40)
    fast_entitlement(region, 1)
    region.apply("db", entitlement="shop", count=1, **PINNED)
    region.apply("slow", entitlement="shop", count=1, controller={"name": "slow"}, **PINNED)
    region.controller = lambda request: []
    region.define("fast", 2222)
    region.until(lambda: not region.places("db"))
    region.pass_time(45)
    region.until(running(region, "db", 1))
    assert (region.knob("host-1"), region.where("closed != ''")) == (1111, [])
    region.controller = lambda request: [op.id for op in request.pending]
    region.pass_time(30)
    assert region.knob("host-1") == 1111
    region.pass_time(150)
    region.until(lambda: region.knob("host-1") == 2222)
