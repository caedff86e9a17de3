from dataclasses import replace

import pytest

from opentwine.planning.allocator import Demand, Host, Shape
from opentwine.planning.capacity import (
    Amounts,
    Footprint,
    HostType,
    Rating,
    pool_usage,
    stranded,
    what_if,
    worst_domain_loss,
)
from opentwine.schemas.errors import BadInput

TASK = Shape(cpu=2000, memory=4)


def host(name, tasks=0, domain="a", **fields):
    used = {"cpu_used": tasks * TASK.cpu, "memory_used": tasks * TASK.memory}
    owner = {"user": "default" if tasks else None}
    return Host(name, 8000, 16, power_domain=domain, **(used | owner | fields))


@pytest.mark.parametrize(
    ("cpu_used", "memory_used", "shapes", "expected"),
    [
        pytest.param(0, 0, [Shape(1000, 8)], Amounts(), id="an empty host"),
        pytest.param(4000, 8, [TASK], Amounts(), id="even use"),
        pytest.param(2000, 16, [TASK], Amounts(cpu=6000), id="memory ran out"),
        pytest.param(2000, 12, [TASK], Amounts(cpu=4000), id="memory will run out"),
        pytest.param(7000, 14, [TASK], Amounts(1000, 2), id="nothing fits"),
        pytest.param(2000, 12, [TASK, Shape(3000, 1)], Amounts(), id="another shape uses it"),
    ],
)
def test_stranded_is_what_no_shape_can_reach(cpu_used, memory_used, shapes, expected):
    one = Host("h", 8000, 16, disk=100, cpu_used=cpu_used, memory_used=memory_used)
    assert stranded([one], shapes) == expected


def test_halves_of_two_gpus_are_stranded_for_a_task_that_needs_a_whole_one():
    assert stranded([host("h", 1, gpus_used=(500, 500))], [Shape(1, 1, gpu=1000)]).gpu == 1000


def test_usage_is_by_pool_and_idle_hosts_count_for_their_lender():
    hosts = [host("a", 1, memory_used=16), host("b", lender="default"), host("c")]
    usage = pool_usage(hosts, [Demand(TASK, 1)])
    assert (usage["default"].hosts, usage[None].hosts) == (2, 1)
    assert usage["default"].capacity == Amounts(16000, 32)
    assert usage["default"].reserved == Amounts(2000, 16)
    assert usage["default"].stranded == Amounts(cpu=6000)


def test_losing_the_largest_domain_shows_the_shortfall_and_the_tasks_left_over():
    hosts = [host("a1", 4), host("a2", 2), host("b1", 1, "b")]
    loss = worst_domain_loss(hosts, {"web": Demand(TASK, 7, staying={"a1": 4, "a2": 2, "b1": 1})})
    assert (loss.power_domain, loss.hosts_lost, loss.hosts_left) == ("a", 2, 1)
    assert loss.spare == Amounts(-6000, -12)
    assert (loss.tasks_displaced, loss.unplaced) == (6, {"web": 3})


def test_a_pool_at_its_quota_replaces_lost_hosts_but_takes_no_more():
    hosts = [
        replace(host("big", 8), cpu=16000, memory=32),
        host("b", domain="b"),
        host("c", domain="c"),
    ]
    job = Demand(TASK, 4, staying={"big": 4}, claimable=0)
    loss = worst_domain_loss(hosts, {"one": job, "two": job})
    assert loss.spare.cpu == 0
    assert sum(loss.unplaced.values()) == 4


def test_losing_the_only_domain_leaves_nothing():
    loss = worst_domain_loss([host("a", 2)], {"web": Demand(TASK, 2, staying={"a": 2})})
    assert (loss.capacity_left, loss.unplaced) == (Amounts(), {"web": 2})
    assert worst_domain_loss([host("a", closed="lost")], {}) is None


FLEET = [host("a", 4), host("b", 4), host("idle")]
RATINGS = dict.fromkeys(("a", "b", "idle"), Rating(100, 300, cost=10))
WEB = Demand(TASK, 8, staying={"a": 4, "b": 4}, require={"disk": "ssd"}, claimable=0)
SMALL = HostType(4000, 16, rating=Rating(40, 120, cost=4))


def test_what_if_compares_hosts_watts_and_cost():
    answer = what_if(FLEET, RATINGS, {"web": WEB}, SMALL)
    assert answer.today == Footprint(2, 600, 20)
    assert answer.proposed == Footprint(4, 480, 16)
    assert not answer.unplaced


@pytest.mark.parametrize(
    ("jobs", "kind", "hosts"),
    [
        pytest.param({"web": WEB}, replace(SMALL, core_speed=2), 2, id="faster cores"),
        pytest.param({"web": replace(WEB, max_per_host=1)}, SMALL, 8, id="per-host limit"),
        pytest.param({"a": Demand(TASK, 1), "b": Demand(TASK, 1)}, SMALL, 1, id="one pool"),
        pytest.param({"a": Demand(TASK, 1), "b": Demand(TASK, 1, "x")}, SMALL, 2, id="two pools"),
        pytest.param({"a": Demand(TASK, 0)}, SMALL, 0, id="a stopped job"),
    ],
)
def test_what_if_follows_the_placement_rules(jobs, kind, hosts):
    answer = what_if(FLEET, RATINGS, jobs, kind)
    assert (answer.proposed.hosts, answer.unplaced) == (hosts, {})


def test_what_if_names_the_jobs_that_do_not_fit_the_type():
    jobs = {"web": WEB, "db": Demand(Shape(6000, 1), 2), "ml": Demand(Shape(1, 1, gpu=500), 1)}
    assert what_if(FLEET, RATINGS, jobs, SMALL).unplaced == {"db": 2, "ml": 1}


def test_a_missing_rating_is_unknown_rather_than_zero():
    assert what_if(FLEET, {"a": RATINGS["a"]}, {"web": WEB}, SMALL).today == Footprint(
        2, None, None
    )


def test_a_host_type_without_cpu_is_refused():
    with pytest.raises(BadInput, match="needs CPU"):
        HostType(0, 16)
