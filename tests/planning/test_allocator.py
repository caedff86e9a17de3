from collections import Counter
from dataclasses import replace

import pytest

from opentwine.planning.allocator import Choice, Demand, Fleet, Host, Shape, allocate, explain

GIB = 1 << 30
SMALL = Shape(1000, GIB)
SPREAD = ("datacenter", "power_domain", "rack")


def host(name, **fields):
    return Host(name, **{"cpu": 4000, "memory": 8 * GIB, **fields})


def fleet_of(*hosts, seed=0):
    fleet = Fleet(seed)
    fleet.update(hosts)
    return fleet


def placed(fleet, demand):
    return Counter(choice.host for choice in allocate(fleet, demand).choices)


def large_fleet(seed=0, size=6000, **fields):
    """Three data centers of two power domains, whose names repeat, in racks of 20."""
    hosts = (
        host(
            f"h{n}",
            datacenter=f"dc{n // 20 % 3}",
            power_domain=f"p{n // 60 % 2}",
            rack=f"r{n // 120}",
            labels={"serial": f"s{n}"},
            **fields,
        )
        for n in range(size)
    )
    return fleet_of(*hosts, seed=seed)


@pytest.mark.parametrize(
    ("better", "worse", "demand"),
    [
        pytest.param({"user": "default"}, {"lender": "default"}, {}, id="own before own idle"),
        pytest.param({"lender": "default"}, {}, {}, id="own idle before free"),
        pytest.param({}, {"lender": "x"}, {"opportunistic": True}, id="free before lent"),
        pytest.param({"profile": "huge"}, {}, {"profile": "huge"}, id="has the profile"),
        pytest.param(
            {"labels": {"a": "b"}}, {"user": "default"}, {"prefer": {"a": "b"}}, id="preferred"
        ),
        pytest.param({}, {"user": "default"}, {"failing": ["worse"]}, id="a claim before failing"),
        pytest.param({}, {"gpus_used": [0], "user": "default"}, {}, id="no needless GPUs"),
        pytest.param({"cpu_used": 2000}, {}, {}, id="the fuller"),
    ],
)
def test_preferences(better, worse, demand):
    for seed in range(5):
        fleet = fleet_of(host("worse", **worse), host("better", **better), seed=seed)
        assert placed(fleet, Demand(SMALL, 1, **demand)) == {"better": 1}
        assert placed(fleet, Demand(SMALL, 2, **demand)) == {"better": 2}
        assert "worse" in placed(fleet, Demand(SMALL, 5, **demand))


def test_spreading_claims_hosts_in_other_data_centers_but_not_in_other_racks():
    fleet = fleet_of(
        host("own", datacenter="a", rack="1", user="default"),
        host("next-rack", datacenter="a", rack="2"),
        host("far", datacenter="b", rack="1"),
    )
    assert placed(fleet, Demand(SMALL, 6, spread=SPREAD)) == {"own": 3, "far": 3}
    assert placed(fleet, Demand(SMALL, 3, spread=["host"])) == {"own": 1, "next-rack": 1, "far": 1}


def test_tasks_on_their_way_out_count_towards_limits_but_not_towards_spread():
    fleet = fleet_of(host("a", datacenter="a"), host("b", datacenter="b"))
    demand = Demand(SMALL, 1, spread=SPREAD, staying={"a": 1}, leaving={"b": 2})
    assert placed(fleet, demand) == {"b": 1}
    assert placed(fleet, replace(demand, max_per_host=2)) == {"a": 1}


def test_a_tight_quota_goes_to_the_hosts_that_hold_the_whole_job():
    fleet = fleet_of(
        host("small", datacenter="a", profile="p"), host("big", datacenter="b", cpu=8000)
    )
    assert placed(fleet, Demand(SMALL, 8, claimable=1, profile="p", spread=SPREAD)) == {"big": 8}


@pytest.mark.parametrize("observed", [0, 1])
@pytest.mark.parametrize("part", [50, 100, 250, 330, 400, 500])
def test_parts_of_a_gpu_share_one_and_leave_the_others_whole(part, observed):
    fleet = fleet_of(host("a", gpus_used=[0, 0, 0, 0]), host("b", gpus_used=[0, 0, 0, 0]))
    parts = Demand(Shape(100, 1, gpu=part), 1000 // part)
    fleet.observe(parts.shape, observed)
    first, *others = allocate(fleet, parts).choices
    assert others == [first] * (parts.count - 1)
    fleet.take(parts, [first, *others])
    assert allocate(fleet, Demand(Shape(100, GIB, gpu=3000), 1)).choices == [
        Choice(first.host, (1, 2, 3))
    ]


def test_packing_leaves_the_gap_that_submitted_tasks_can_fill():
    fleet = fleet_of(host("a", gpus_used=[500, 300], user="default"))
    demand = Demand(Shape(100, GIB, gpu=200), 1)
    assert allocate(fleet, demand).choices == [Choice("a", (0,))]
    fleet.observe(Shape(100, GIB, gpu=500), 10)
    assert allocate(fleet, demand).choices == [Choice("a", (1,))]


def test_tasks_that_take_any_gpu_leave_a_sought_after_model_alone():
    fleet = fleet_of(
        host("a", gpu_model="A", gpus_used=[0]), host("b", gpu_model="B", gpus_used=[0, 0])
    )
    demand = Demand(Shape(100, GIB, gpu=1000), 1)
    assert placed(fleet, demand) == {"a": 1}
    fleet.observe(replace(demand.shape, gpu_models=("A",)), 10)
    assert placed(fleet, demand) == {"b": 1}


def test_only_a_pool_without_a_host_limit_claims_a_host_to_avoid_stranding_gpus():
    fleet = fleet_of(
        host("own", gpus_used=[0, 0], user="default"), host("free", cpu=64000, gpus_used=[0, 0])
    )
    fleet.observe(Shape(2000, GIB, gpu=1000), 10)
    hungry = Demand(Shape(4000, GIB, gpu=1000), 1)
    assert placed(fleet, hungry) == {"free": 1}
    assert placed(fleet, replace(hungry, claimable=5)) == {"own": 1}


@pytest.mark.parametrize("gpu", [300, 500, 1000])
def test_like_gpu_tasks_fill_one_host_before_they_claim_the_next(gpu):
    fleet = fleet_of(*(host(f"h{n}", cpu=18000, gpus_used=[0] * 4) for n in range(5)))
    demand = Demand(Shape(4000, GIB, gpu=gpu), 8)
    fleet.observe(demand.shape, demand.count)
    assert list(placed(fleet, demand).values()) == [4, 4]


@pytest.mark.parametrize(
    ("hosts", "demand", "sentence"),
    [
        ([], {}, "no host fits: there are no hosts"),
        ([{}], {}, "every task fits"),
        (
            [{"memory": 1}] * 4 + [{"user": "x"}, {"lender": "x"}, {"closed": "in maintenance"}],
            {},
            "no host fits: 4 lack memory, 2 belong to other entitlements, 1 is in maintenance",
        ),
        ([{}] * 5, {"count": 13, "claimable": 1}, "the quota is short by 3 hosts"),
        ([{}], {"claimable": 0}, "the quota is short by 1 host"),
        ([{"cpu": 1}], {"claimable": 0}, "no host fits: 1 lacks CPU"),
        (
            [{}],
            {"refused": {"port 80 is taken": ["h0"]}},
            "no host fits: 1 is ruled out (port 80 is taken)",
        ),
        ([{}] * 2, {"require": {"disk": "ssd"}}, "no host fits: 2 lack disk=ssd"),
        (
            [{"drivers": ["process"]}],
            {"driver": "container"},
            "no host fits: 1 lacks the container driver",
        ),
        ([{}] * 2, {"count": 3, "max_per_host": 1}, "no host fits: 2 are at max_per_host"),
        (
            [{}] * 2,
            {"count": 2, "max_per_rack": 1},
            "no host fits: 2 are in a rack at max_per_rack",
        ),
        ([{}], {"only": ["gone"]}, "no host fits: none that it may use is known"),
        (
            [{"gpu_model": "A", "gpus_used": [0]}, {"gpu_model": "B", "gpus_used": [1]}],
            {"shape": Shape(1, 1, gpu=1000, gpu_models=("B", "C"))},
            "no host fits: 1 lacks a GPU of model B or C, 1 lacks free GPUs",
        ),
        (
            [{}],
            {"count": 5, "gang": True},
            "there is room for only 4 of the gang's 5 tasks: 1 lacks CPU",
        ),
    ],
)
def test_a_task_that_does_not_fit_says_why(hosts, demand, sentence):
    fleet = fleet_of(*(host(f"h{n}", **fields) for n, fields in enumerate(hosts)))
    demand = Demand(**{"shape": SMALL, "count": 1, **demand})
    assert explain(allocate(fleet, demand), demand) == sentence


@pytest.mark.parametrize("size", [3000, 6000])
def test_shards_with_different_seeds_rarely_choose_the_same_free_host(size):
    demand = Demand(Shape(4000, GIB), 30, spread=SPREAD)
    first, again, *others = (placed(large_fleet(seed, size), demand) for seed in (0, 0, 1, 2, 3))
    assert first == again
    assert sum(len(first & other) for other in others) <= 6


@pytest.mark.parametrize("user", [None, "default"])
def test_a_job_in_a_large_fleet_is_even_over_domains_and_shares_no_rack(user):
    fleet = large_fleet(user=user)
    hosts = [
        fleet.host(name) for name in placed(fleet, Demand(Shape(4000, GIB), 240, spread=SPREAD))
    ]
    assert list(Counter((h.datacenter, h.power_domain) for h in hosts).values()) == [40] * 6
    assert len({(h.datacenter, h.power_domain, h.rack) for h in hosts}) == 240


def test_a_large_fleet_gives_up_its_one_suitable_host():
    fleet = large_fleet(user="default", cpu_used=2900)
    assert placed(fleet, Demand(SMALL, 1, require={"serial": "s4321"})) == {"h4321": 1}
    assert placed(fleet, Demand(SMALL, 1, prefer={"serial": "s4321"})) == {"h4321": 1}
    fleet.update([replace(fleet.host("h777"), cpu_used=2500)])
    assert placed(fleet, Demand(Shape(1500, GIB), 2)) == {"h777": 1}


def test_a_large_free_pool_is_counted_in_full_when_the_quota_is_short():
    allocation = allocate(large_fleet(), Demand(SMALL, 100, claimable=5, spread=SPREAD))
    assert (len(allocation.choices), allocation.hosts_over_quota) == (20, 20)
    assert allocation.refusals == {"are beyond the quota": 5995, "lack CPU": 5}


def test_a_host_with_a_bad_number_changes_nothing():
    fleet = fleet_of(host("a"))
    with pytest.raises(OverflowError):
        fleet.update([host("b"), host("a", memory=1 << 70)])
    assert (len(fleet), fleet.host("a").memory) == (1, 8 * GIB)
