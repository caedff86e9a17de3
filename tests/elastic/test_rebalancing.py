"""The rebalancer and the capacity report, on the real database and through the real gate."""

import pytest

from opentwine.activities import job_commands, rebalancing
from opentwine.planning import jobs as job_rules
from opentwine.planning import swaps
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import NotFound
from opentwine.schemas.views.capacity import HostType
from opentwine.schemas.views.rebalancing import SetPowerLimit
from opentwine.store.broker import power
from opentwine.store.views import capacity

PACKED = {"spread": []}


def rebalance(region, hosts=None):
    return rebalancing.relieve(region.database, region.settings, region.usage(), SYSTEM, hosts)


def preview(region):
    return rebalancing.preview(region.database, region.settings, region.usage(), SYSTEM)


def limit_power(region, rack, watts):
    region.run(power.set_limit, SYSTEM, SetPowerLimit(level="rack", name=rack, watts=watts))
    return region.run(power.list_limits, SYSTEM, region.usage())


def heat_one_host(region, **fields):
    """Four tasks use all of `a`, and `b` is free."""
    region.add_host("a")
    region.cpu["web"] = 2500
    region.apply("web", count=4, placement=PACKED, **fields)
    region.add_host("b")


def test_a_hot_host_is_relieved_through_the_gate_and_then_nothing_moves(region):
    heat_one_host(region)
    planned = preview(region)
    assert [(m.source, m.destination, m.cause) for m in planned.moves] == [("a", "b", "heat")]
    assert region.sql("SELECT * FROM tasks WHERE request IS NOT NULL") == []
    assert [move.requested for move in rebalance(region).moves] == [True]
    # The move is not made twice while it is under way.
    assert not [move for move in preview(region).moves if move.source == "a"]
    region.settle()
    assert region.places("web") == ["a", "a", "a", "b"]
    assert any("(rebalance)" in message for message in region.events("operations.approved"))
    for _ in range(3):
        rebalance(region)
        region.settle()
    assert region.places("web") == ["a", "a", "b", "b"]
    assert preview(region).moves == []


def test_a_task_that_would_overload_any_host_stays(region):
    region.add_host("a")
    region.cpu["big"] = 9800
    region.apply("big")
    region.add_host("b")
    done = rebalance(region)
    assert done.moves == [] and "a uses 98.0% of its CPU" in done.unresolved[0]


def test_a_controller_can_hold_a_move_until_it_expires(region):
    heat_one_host(region, controller={"name": "silent"})
    rebalance(region)
    region.settle()
    assert [(op.cause, op.state, op.to) for op in region.status("web").operations] == [
        ("rebalance", "pending", "b")
    ]
    region.wait(700)
    region.settle()
    assert region.status("web").operations == [] and region.places("web") == ["a"] * 4
    assert region.sql("SELECT owner FROM hosts WHERE name = 'b'") == [(None,)]


@pytest.mark.parametrize("kind", ["volume", "batch", "paused", "rolling out"])
def test_some_tasks_are_left_alone(region, kind):
    fields = {"volume": {"volumes": {"d": {"path": "/d", "size": "1Gi", "movable": True}}}}.get(
        kind, {}
    )
    heat_one_host(region, type="batch" if kind == "batch" else "service", **fields)
    if kind == "paused":
        region.run(job_commands.run, SYSTEM, "web", job_rules.pause)
    if kind == "rolling out":
        region.submit("web", count=4, placement=PACKED, env={"V": "2"})
    done = rebalance(region)
    assert done.before.hot_hosts == 1 and done.moves == []


def test_the_move_budget_is_kept_in_the_database_for_an_hour(region):
    region.settings.rebalance_moves_per_hour = 1
    heat_one_host(region)
    assert rebalance(region).budget_left == 0
    region.settle()
    spent = rebalance(region)
    assert spent.moves == [] and "the hourly move budget is spent" in spent.unresolved
    region.wait(3601)
    assert len(rebalance(region).moves) == 1


def test_a_background_run_needs_old_tasks_and_trouble_that_lasts(region):
    heat_one_host(region)
    assert rebalancing.troubled_hosts(region.database, region.settings, region.usage()) == []
    region.wait(601)
    assert rebalancing.troubled_hosts(region.database, region.settings, region.usage()) == ["a"]
    assert not any(move.requested for move in rebalance(region, ["b"]).moves)
    assert any(move.requested for move in rebalance(region, ["a"]).moves)


def test_spread_is_repaired_once_a_data_center_is_back(region):
    region.add_host("a")
    region.apply("web", count=2)
    region.add_host("b", datacenter="other")
    assert [move.cause for move in rebalance(region).moves] == ["spread"]
    region.settle()
    assert region.places("web") == ["a", "b"]


def test_a_pushed_reading_replaces_the_power_estimate_for_a_while(region):
    region.add_host("a")
    region.cpu["web"] = 2500
    region.apply("web", count=2, placement=PACKED)
    region.add_host("b")
    assert [limit.drawn for limit in limit_power(region, "a-rack", 250)] == [200]
    assert preview(region).moves == []
    region.run(power.push_readings, SYSTEM, {"a": 280})
    assert preview(region).before.watts_over == 30
    assert preview(region).moves[0].cause == "power"
    region.wait(601)
    assert preview(region).moves == []
    with pytest.raises(NotFound, match="no host stands in rack typo"):
        limit_power(region, "typo", 1)


@pytest.fixture
def swapping(region):
    """Two teams with one host each. The busy one's rack is over its limit."""
    region.cpu |= {"busy": 5000, "quiet": 100}

    def begin(**busy):
        for host, team, fields in (("a", "busy", busy), ("b", "quiet", {})):
            region.add_host(host)
            region.entitle(team, quota={"hosts": 1})
            region.apply(team, entitlement=team, ports={"http": "auto"}, **fields)
        limit_power(region, "a-rack", 150)
        assert [(m.swap, m.requested) for m in rebalance(region).moves] == [(True, True)] * 2

    return begin


def look_at_swap(region):
    """Lets `HostSwap` go as far as it can. None once it has ended."""
    region.procedures.signal("swap", "a+b")
    region.procedures.advance()
    return region.procedures.running or None


def test_a_swap_trades_owners_and_tasks_once_both_hosts_are_drained(region, swapping):
    swapping()
    assert look_at_swap(region) is not None
    region.settle()
    assert region.places("busy") == region.places("quiet") == []
    assert look_at_swap(region) is None
    owners = "SELECT name, owner, tenants, cpu_used, closed FROM hosts ORDER BY name"
    assert region.sql(owners) == [("a", "quiet", 1, 1000, ""), ("b", "busy", 1, 1000, "")]
    assert look_at_swap(region) is None
    region.settle()
    assert (region.places("busy"), region.places("quiet")) == (["b"], ["a"])
    used = "SELECT hosts_used, cpu_used FROM entitlements WHERE name != 'default'"
    assert region.sql(used) == [(1, 1000)] * 2
    assert preview(region).before.watts_over == 0


def test_a_swap_that_a_controller_refuses_is_called_off(region, swapping):
    swapping(controller={"name": "silent"})
    region.settle()
    assert look_at_swap(region) is not None
    region.wait(swaps.TIMEOUT + 1)
    assert look_at_swap(region) is None
    region.settle()
    assert (region.places("busy"), region.places("quiet")) == (["a"], ["b"])
    assert "not let go within 3m" in region.events("swap.called_off")[0]


def test_capacity_shows_quota_use_stranding_and_a_power_loss(region):
    region.add_host("a", labels={"cost": "10"})
    region.add_host("b", power_domain="other")
    region.entitle("shop", quota={"hosts": 2})
    region.cpu["web"] = 1500
    region.apply("web", entitlement="shop", count=2, resources={"cpu": 2, "memory": "60Gi"})
    found = region.run(capacity.survey, SYSTEM, region.job_usage())
    report = capacity.report(found)
    shop = report.entitlements[-1]
    assert (shop.name, shop.quota.hosts, shop.used.hosts, shop.used.cpu) == ("shop", 2, 2, 4000)
    assert (shop.cpu_measured, shop.stranded.cpu) == (3000, 16_000)
    assert shop.spare_after_loss.memory == -56 * 2**30
    assert report.worst_loss.unplaced == {"web": 1}

    kind = HostType(cores=4, memory="64Gi", idle_watts=40, peak_watts=100, cost=3, cost_today=5)
    answer = capacity.what_if(found, kind)
    assert dict(answer.today) == {"hosts": 2, "watts": 280, "cost": 15}
    assert dict(answer.proposed) == {"hosts": 2, "watts": 140, "cost": 6}

    other_team = Caller("", "them", "operator", "default")
    theirs = capacity.report(
        region.run(capacity.survey, other_team, region.job_usage())
    ).model_dump_json()
    assert "shop" not in theirs and "web" not in theirs


def test_a_lent_host_counts_as_room_after_a_power_loss(region):
    region.add_host("a", cpu_milli=20_000)
    region.apply("web", resources={"cpu": 8})
    region.add_host("b", power_domain="other")
    region.entitle("research", opportunistic=True)
    region.apply("fit", entitlement="research", type="batch", resources={"cpu": 10})
    report = capacity.report(region.run(capacity.survey, SYSTEM, region.job_usage()))
    assert (report.free.lent, report.entitlements[-1].borrowed) == (1, 1)
    assert (report.worst_loss.tasks_displaced, report.worst_loss.unplaced) == (1, {})
