import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from opentwine.planning.allocator import Host, Shape
from opentwine.planning.rebalance import (
    HostLoad,
    JobRules,
    PowerLimit,
    Settings,
    TaskLoad,
    rebalance,
)
from opentwine.schemas.errors import BadInput

WEB = JobRules("web")
# Large enough that a host with one task does not count as fragmented.
SHAPE = Shape(cpu=100, memory=40)


def host(name, user="default", **fields):
    fields = {"cpu": 1000, "memory": 100, "rack": name} | fields
    return HostLoad(Host(name, user=user, **fields), network=100, idle_watts=100, peak_watts=300)


def tasks_on(name, *loads, job="web", shape=SHAPE, **fields):
    return [TaskLoad(job, 0, name, shape, cpu, **fields) for cpu in loads]


def plan_for(hosts, tasks, jobs=(WEB,), **options):
    """Numbers the tasks and adds their reservations to their hosts."""
    tasks = [replace(task, index=index) for index, task in enumerate(tasks)]
    filled = []
    for load in hosts:
        shapes = [task.shape for task in tasks if task.host == load.host.name]
        used = {
            f"{field}_used": getattr(load.host, f"{field}_used")
            + sum(getattr(shape, field) for shape in shapes)
            for field in ("cpu", "memory", "disk")
        }
        filled.append(replace(load, host=replace(load.host, **used)))
    return rebalance(filled, jobs, tasks, **options)


def trips(plan):
    return [(move.source, move.destination, move.cause) for move in plan.moves]


HOT = tasks_on("a", 500, 450) + tasks_on("b", 50)


def test_a_hot_host_sheds_the_lightest_task_that_cools_it():
    plan = plan_for([host("a"), host("b")], HOT)
    assert [(move.index, move.destination) for move in plan.moves] == [(1, "b")]
    assert plan.moves[0].reason == "a uses 95.0% of its CPU, over the limit of 60.0%"
    assert "hot hosts from 1 to 0" in plan.gain


def test_a_busy_link_makes_a_host_hot():
    tasks = tasks_on("a", 10, 10, network=48) + tasks_on("b", 10)
    assert "of its network" in plan_for([host("a"), host("b")], tasks).moves[0].reason


def test_uneven_but_calm_hosts_are_left_alone():
    plan = plan_for([host("a"), host("b")], tasks_on("a", 250, 250) + tasks_on("b", 1))
    assert plan.gain == "No move is proposed."


def test_a_task_that_overloads_every_host_stays_where_it_is():
    plan = plan_for([host("a"), host("b"), host("c")], tasks_on("a", 950) + tasks_on("b", 10))
    assert not plan.moves
    assert plan.unresolved[0].endswith("and no allowed move helps")


@pytest.mark.parametrize(
    ("other", "rules", "changes"),
    [
        pytest.param(host("b", closed="in maintenance"), {}, {}, id="closed"),
        pytest.param(host("b", user="batch"), {}, {}, id="another pool's"),
        pytest.param(host("b", cpu_used=850), {}, {}, id="cpu reserved"),
        pytest.param(host("b", memory_used=30), {}, {}, id="memory reserved"),
        pytest.param(host("b"), {}, {"shape": Shape(1, 40, disk=1)}, id="no disk"),
        pytest.param(host("b"), {}, {"shape": Shape(1, 40, gpu=500)}, id="gpu task"),
        pytest.param(host("b"), {}, {"movable": False}, id="immovable"),
        pytest.param(host("b"), {"eligible": {"a"}}, {}, id="not eligible"),
        pytest.param(host("b"), {"max_per_host": 1}, {}, id="per host"),
        pytest.param(host("b"), {"max_per_rack": 1}, {}, id="per rack"),
        pytest.param(host("b"), {"ports": [80]}, {}, id="port taken"),
        pytest.param(host("b"), {"system": True}, {}, id="system job"),
    ],
)
def test_heat_breaks_no_placement_rule(other, rules, changes):
    tasks = [replace(task, **changes) for task in HOT]
    plan = plan_for([host("a"), other], tasks, [replace(WEB, **rules)])
    assert (plan.moves, plan.after.hot_hosts) == ((), 1)


@pytest.mark.parametrize(
    ("claimable", "moves"), [({}, 0), ({"default": 1}, 1), ({"default": None}, 2)]
)
def test_free_hosts_are_claimed_only_within_quota(claimable, moves):
    hosts = [host("a"), host("b"), host("x", None), host("y", None), host("z", None, lender="db")]
    tasks = tasks_on("a", 500, 500) + tasks_on("b", 500, 500)
    plan = plan_for(hosts, tasks, claimable=claimable)
    assert [m.destination for m in plan.moves] == ["x", "y"][:moves]


def test_an_unmeasured_task_counts_at_its_request_and_stays():
    tasks = tasks_on("a", math.nan, shape=Shape(700, 1)) + tasks_on("a", 250) + tasks_on("b", 1)
    assert [move.index for move in plan_for([host("a"), host("b")], tasks).moves] == [1]


def test_spread_is_repaired_when_a_data_center_returns():
    hosts = [host("a", datacenter="1"), host("b", datacenter="2"), host("c", None, datacenter="3")]
    jobs = [replace(WEB, spread=["datacenter"])]
    plan = plan_for(hosts, tasks_on("a", 1, 1) + tasks_on("b", 1), jobs, claimable={"default": 1})
    assert trips(plan) == [("a", "c", "spread")]
    assert plan.moves[0].reason == "datacenter 1 holds 2 of the job's tasks and 3 holds 0"


def test_no_host_is_claimed_to_spread_over_racks():
    jobs = [replace(WEB, spread=["rack"])]
    hosts = [host("a"), host("b", None)]
    assert not plan_for(hosts, tasks_on("a", 1, 1), jobs, claimable={"default": 1}).moves


SCRAPS = tasks_on("a", 10, 10, shape=Shape(10, 10)) + tasks_on("b", 10)


def test_a_fragmented_host_is_emptied_though_system_tasks_stay():
    tasks = SCRAPS + tasks_on("a", 1, job="logs", shape=Shape(1, 1))
    plan = plan_for([host("a"), host("b")], tasks, [WEB, JobRules("logs", system=True)])
    assert trips(plan) == [("a", "b", "fragmentation")] * 2
    assert plan.gain == "Takes hosts in use from 2 to 1."


@pytest.mark.parametrize(
    ("hosts", "options"),
    [
        pytest.param([host("a"), host("b", memory_used=45)], {}, id="only one task fits"),
        pytest.param([replace(host("a"), pinned=True), host("b")], {}, id="it holds a volume"),
        pytest.param([host("a", memory_used=1), host("b")], {}, id="it holds a reservation"),
        pytest.param([host("a"), host("b")], {"settings": Settings(max_moves=1)}, id="budget"),
        pytest.param(
            [host("a"), host("b")], {"jobs": [JobRules("web", spread=["rack"])]}, id="spread"
        ),
    ],
)
def test_a_host_is_emptied_wholly_or_not_at_all(hosts, options):
    assert not plan_for(hosts, SCRAPS, **options).moves


def test_a_rack_over_its_power_limit_sheds_load_to_one_with_room():
    hosts = [host("a"), host("b"), host("c")]
    tasks = tasks_on("a", 300, 200) + tasks_on("b", 10) + tasks_on("c", 100)
    limits = [PowerLimit("rack", "a", 150), PowerLimit("rack", "b", 120)]
    plan = plan_for(hosts, tasks, power_limits=limits)
    assert trips(plan) == [("a", "c", "power")]
    assert plan.moves[0].reason == "rack a draws 50 W over its limit"
    assert (plan.before.watts_over, plan.after.watts_over) == (50, 0)


def test_a_pushed_power_reading_overrules_the_estimate():
    tasks, limits = tasks_on("a", 300, 200) + tasks_on("b", 10), [PowerLimit("rack", "a", 150)]
    hosts = [replace(host("a"), watts=140), host("b")]
    assert not plan_for(hosts, tasks, power_limits=limits).moves


@pytest.mark.parametrize("other_pool", ["db", None])
def test_hosts_are_swapped_between_entitlements_when_no_move_relieves_power(other_pool):
    hosts = [host("a", power_domain="p"), host("b", other_pool, power_domain="q")]
    tasks = tasks_on("a", 300, 250) + (tasks_on("b", 50, job="db") if other_pool else [])
    options = {
        "jobs": [WEB, JobRules("db", "db")],
        "power_limits": [PowerLimit("power_domain", "p", 150)],
    }
    plan = plan_for(hosts, tasks, **options)
    (swap,) = plan.swaps
    assert (swap.host, swap.pool, swap.other_host, swap.other_pool) == (
        "a",
        "default",
        "b",
        other_pool,
    )
    assert (len(swap.moves), plan.moves, plan.after.watts_over) == (len(tasks), (), 0)
    assert not plan_for(hosts, tasks, settings=Settings(max_moves=len(tasks) - 1), **options).swaps


def test_an_empty_fleet_needs_nothing():
    assert not rebalance([], [], [], power_limits=[PowerLimit("rack", "a", 1)]).moves


def test_a_task_on_an_unknown_host_is_refused():
    with pytest.raises(BadInput, match="'gone'"):
        plan_for([host("a")], tasks_on("gone", 1))


def random_fleet(rng):
    hosts = [
        host(f"h{n}", rng.choice(["p", "p", "q", None]), datacenter=f"d{n % 2}", rack=f"r{n % 6}")
        for n in range(14)
    ]
    spreads = [(), ("datacenter", "rack"), ("rack", "host")]
    jobs = [
        JobRules(f"j{n}", "pq"[n % 2], rng.choice(spreads), max_per_host=rng.choice([None, 2]))
        for n in range(6)
    ]
    tasks = [
        TaskLoad(
            rng.choice([job.name for job in jobs if job.pool == load.host.user]),
            0,
            load.host.name,
            Shape(50, rng.randint(5, 16)),
            rng.uniform(10, 350),
            rng.uniform(0, 25),
            rng.random() < 0.9,
        )
        for load in hosts
        for _ in range(rng.randint(1, 6) if load.host.user else 0)
    ]
    limits = [PowerLimit("rack", f"r{n}", rng.uniform(300, 600)) for n in range(3)]
    return hosts, jobs, tasks, limits


@pytest.mark.parametrize("seed", range(60))
def test_every_plan_is_legal_and_gains_and_a_steady_fleet_reaches_zero_moves(seed):
    rng = random.Random(seed)
    hosts, jobs, tasks, limits = random_fleet(rng)
    pool_of = {job.name: job.pool for job in jobs}
    settings = Settings(max_moves=rng.choice([3, 50]))
    quota = Counter(load.host.user for load in hosts) + Counter(p=seed % 2)
    for _ in range(25):
        owners = {task.host: pool_of[task.job] for task in tasks}
        hosts = [replace(h, host=replace(h.host, user=owners.get(h.host.name))) for h in hosts]
        claimable = {pool: quota[pool] - list(owners.values()).count(pool) for pool in "pq"}
        assert min(claimable.values()) >= 0
        plan = plan_for(
            hosts, tasks, jobs, claimable=claimable, power_limits=limits, settings=settings
        )
        moves = [*plan.moves, *(move for swap in plan.swaps for move in swap.moves)]
        if not moves:
            assert plan.after == plan.before
            return
        assert plan.after < plan.before
        assert len({move.index for move in moves}) == len(moves) <= settings.max_moves
        for move in moves:
            assert tasks[move.index].movable
            tasks[move.index] = replace(tasks[move.index], host=move.destination)
        for move in moves:
            there = [task for task in tasks if task.host == move.destination]
            most = next(job.max_per_host for job in jobs if job.name == move.job) or math.inf
            assert sum(task.shape.memory for task in there) <= 100
            assert sum(task.job == move.job for task in there) <= most
            assert len({pool_of[task.job] for task in there}) == 1
    pytest.fail("the fleet never settled")
