"""The allocator against a reference that looks at every host for every task."""

import importlib
import random
from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest

from opentwine.planning.allocator import (
    Demand,
    Fleet,
    Host,
    Shape,
    allocate,
    index,
    shortlist,
    traits,
)

LEVELS = ("datacenter", "power_domain", "rack", "host")
ANY = 10**9


@pytest.fixture(params=["scanned", "shortlisted", "indexed"])
def path(request, monkeypatch):
    """Sends small fleets down the paths that large ones take."""
    if request.param != "scanned":
        monkeypatch.setattr(shortlist, "TAKE_ALL", 0)
        monkeypatch.setattr(shortlist, "TAKE_ALL_FOR_ONE", 1)
    if request.param == "indexed":
        monkeypatch.setattr(index, "DIVIDE_ABOVE", 2)
        monkeypatch.setattr(index, "HOSTS_PER_DOMAIN", 0)
        monkeypatch.setattr(traits, "_COMMON_VALUES", 2)
    return request.param


def place(host):
    return host.datacenter, host.power_domain, host.rack, host.name


def labels(host):
    return {**host.labels, **dict(zip(LEVELS[:3], place(host), strict=False))}


class Reference:
    def __init__(self, hosts, demand):
        self.hosts, self.demand = {host.name: host for host in hosts}, demand
        self.claims_left = ANY if demand.claimable is None else demand.claimable
        self.staying, self.present = Counter(), Counter()
        for name, tasks in demand.staying.items():
            self._count(name, tasks, self.staying, self.present)
        for name, tasks in demand.leaving.items():
            self._count(name, tasks, self.present)

    def _count(self, name, tasks, *counters):
        for counter in counters if name in self.hosts else ():
            counter.update({place(self.hosts[name])[:depth]: tasks for depth in (1, 2, 3, 4)})

    def standing(self, host):
        if host.user:
            return 0 if host.user == self.demand.pool else None
        if host.lender == self.demand.pool:
            return 1
        return 2 if not host.lender else 3 if self.demand.opportunistic else None

    def capacity(self, host):
        demand, shape = self.demand, self.demand.shape
        if (
            host.closed
            or self.standing(host) is None
            or demand.driver not in (None, *host.drivers)
            or not demand.require.items() <= labels(host).items()
            or any(host.name in names for names in demand.refused.values())
            or (demand.only is not None and host.name not in demand.only)
            or (shape.gpu and shape.gpu_models and host.gpu_model not in shape.gpu_models)
        ):
            return 0
        limits = [(demand.max_per_host or ANY) - self.present[place(host)]]
        for resource in ("cpu", "memory", "disk"):
            if need := getattr(shape, resource):
                limits.append((getattr(host, resource) - getattr(host, f"{resource}_used")) // need)
        if shape.gpu >= 1000:
            limits.append(host.gpus_used.count(0) // (shape.gpu // 1000))
        elif shape.gpu:
            limits.append(sum((1000 - used) // shape.gpu for used in host.gpus_used))
        return max(min(limits), 0)

    def rack_room(self, rack):
        return max((self.demand.max_per_rack or ANY) - self.present[rack], 0)

    def eligible(self):
        return [
            host
            for host in self.hosts.values()
            if self.capacity(host) and self.rack_room(place(host)[:3])
            if self.claims_left or self.standing(host) < 2
        ]

    def most_that_fit(self, quota):
        usable = [host for host in self.hosts.values() if self.capacity(host)]
        own = [host for host in usable if self.standing(host) < 2]
        free = [host for host in usable if self.standing(host) >= 2]

        def total(hosts):
            racks = Counter()
            for host in hosts:
                racks[place(host)[:3]] += self.capacity(host)
            return sum(min(tasks, self.rack_room(rack)) for rack, tasks in racks.items())

        claims = combinations(free, min(len(free), quota))
        return min(self.demand.count, max(total([*own, *claimed]) for claimed in claims))

    def key(self, host):
        demand = self.demand
        datacenter, domain, rack, alone = (
            self.staying[place(host)[:depth]] * (level in demand.spread)
            for depth, level in enumerate(LEVELS, 1)
        )
        return (
            host.name in demand.failing,
            datacenter,
            domain,
            alone,
            -len(demand.prefer.items() & labels(host).items()),
            bool(host.gpus_used) and not demand.shape.gpu,
            self.standing(host),
            host.profile != demand.profile,
            rack,
            self.staying[place(host)] * bool(demand.spread),
        )

    def take(self, choice):
        host, shape = self.hosts[choice.host], self.demand.shape
        assert host in self.eligible()
        assert len(set(choice.gpus)) == len(choice.gpus) == -(-shape.gpu // 1000)
        gpus = list(host.gpus_used)
        for gpu in choice.gpus:
            gpus[gpu] += min(shape.gpu, 1000)
            assert gpus[gpu] <= 1000
        self.claims_left -= self.standing(host) >= 2
        self._count(host.name, 1, self.staying, self.present)
        self.hosts[host.name] = replace(
            host,
            user=self.demand.pool,
            lender=None,
            profile=self.demand.profile,
            cpu_used=host.cpu_used + shape.cpu,
            memory_used=host.memory_used + shape.memory,
            disk_used=host.disk_used + shape.disk,
            gpus_used=tuple(gpus),
        )


def random_host(rng, name, domains=2):
    cpu, memory = rng.choice([2000, 4000, 8000]), rng.choice([4, 16]) << 30
    gpus = rng.choice([0, 0, 2, 4])
    user = rng.choice([None, None, None, "ours", "ours", "theirs"])
    return Host(
        name,
        cpu,
        memory,
        disk=rng.choice([0, 10, 10, 10]),
        datacenter=rng.choice("abc"),
        power_domain=f"p{rng.randrange(domains)}",
        rack=rng.choice(["r1", "r2", "r3"]),
        labels=rng.choice([{}, {"disk": "ssd"}, {"disk": "hdd", "row": rng.choice("wxyz")}]),
        gpu_model=rng.choice(["A", "B"]) if gpus else "",
        gpus_used=tuple(rng.choice([0, 0, 300, 600, 1000]) for _ in range(gpus)),
        cpu_used=rng.choice([0, rng.randrange(cpu + 500)]),
        memory_used=rng.choice([0, rng.randrange(memory)]),
        user=user,
        lender=None if user else rng.choice([None, None, None, "ours", "theirs"]),
        profile=rng.choice([None, "huge"]),
        drivers=rng.choice([("container", "process"), ("container", "process"), ("process",)]),
        closed=rng.choice([""] * 10 + ["lost", "in maintenance"]),
    )


def random_demand(rng, names, quotas):
    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.25 else otherwise

    def some_hosts():
        return rng.sample([*names, "unknown"], rng.randint(0, len(names) // 2))

    def some_labels():
        known = [("disk", "ssd"), ("row", rng.choice("wxyz")), ("no", "such")]
        return dict(
            rng.sample(
                [*known, *zip(LEVELS, ("a", "p1", "r2"), strict=False)], rng.choice([1, 1, 2])
            )
        )

    gpu = sometimes(rng.choice([300, 500, 1000, 2000]), 0)
    return Demand(
        Shape(
            rng.choice([0, 700, 1500, 3000]),
            rng.choice([1, 3]) << 30,
            sometimes(4, 0),
            gpu,
            sometimes(("A",), ()),
        ),
        count=rng.choice([1, 1, 2, 3, 7, 25]),
        pool="ours",
        claimable=rng.choice(quotas),
        opportunistic=sometimes(True, False),
        profile=sometimes("huge"),
        driver=sometimes("container"),
        require=sometimes(some_labels(), {}),
        prefer=sometimes(some_labels(), {}),
        spread=rng.choice([LEVELS[:3], [level for level in LEVELS if rng.random() < 0.5]]),
        max_per_host=sometimes(rng.randint(1, 2)),
        max_per_rack=sometimes(rng.randint(1, 3)),
        gang=sometimes(True, False),
        staying=rng.choice([{}, {name: rng.randint(1, 2) for name in some_hosts()}]),
        leaving=sometimes(dict.fromkeys(some_hosts(), 1), {}),
        refused=sometimes({"port 80 is taken": some_hosts()}, {}),
        failing=sometimes(some_hosts(), ()),
        only=sometimes(sometimes(some_hosts())),
    )


def churned_fleet(rng, size, domains=2):
    """A fleet that has seen hosts come, change and go, and the hosts that it should now hold."""
    fleet, hosts = Fleet(seed=rng.randrange(100)), {}
    for _ in range(3):
        gone = rng.sample(sorted(hosts), len(hosts) // 4)
        fleet.remove(gone)
        changed = [random_host(rng, f"h{rng.randrange(size)}", domains) for _ in range(size)]
        fleet.update(changed)
        hosts = {name: host for name, host in hosts.items() if name not in gone}
        hosts |= {host.name: host for host in changed}
    fleet.remove([hosts.popitem()[0]])
    return fleet, hosts


def test_places_every_task_that_fits_and_breaks_no_rule(path):
    outcomes = Counter()
    for seed in range(100):
        rng = random.Random(seed)
        fleet, hosts = churned_fleet(rng, 16)
        for _ in range(4):
            demand = random_demand(rng, sorted(hosts), [None, 0, 1, 2, 3])
            fleet.observe(demand.shape, demand.count)
            reference = Reference(hosts.values(), demand)
            fitting = reference.most_that_fit(reference.claims_left)

            allocation = allocate(fleet, demand)

            assert {name: fleet.host(name) for name in hosts} == hosts, seed
            refused_gang = demand.gang and fitting < demand.count
            assert len(allocation.choices) == (0 if refused_gang else fitting), seed
            assert allocation.gang_room == (fitting if refused_gang else 0), seed
            if short := allocation.hosts_over_quota:
                quota, most = demand.claimable + short, reference.most_that_fit(ANY)
                assert reference.most_that_fit(quota - 1) < reference.most_that_fit(quota) == most
            else:
                assert fitting == reference.most_that_fit(ANY), seed
            if fitting < demand.count:
                considered = hosts.keys() if demand.only is None else hosts.keys() & demand.only
                assert sum(allocation.refusals.values()) == len(considered), seed
            for choice in allocation.choices:
                reference.take(choice)
            fleet.take(demand, allocation.choices)
            hosts = reference.hosts
            outcomes[fitting == demand.count, bool(short)] += 1
    assert len(outcomes) == 3 and min(outcomes.values()) > 10


def test_each_task_gets_the_best_host_left(path):
    checked = 0
    for seed in range(30):
        rng = random.Random(seed)
        fleet, hosts = churned_fleet(rng, 150, domains=rng.choice([1, 2, 15]))
        for _ in range(4):
            demand = random_demand(rng, sorted(hosts), [0, 1000])
            reference = Reference(hosts.values(), demand)
            choices = allocate(fleet, demand).choices
            for choice in choices:
                chosen, eligible = hosts[choice.host], reference.eligible()
                key = reference.key(reference.hosts[choice.host])
                if path == "scanned":
                    assert key == min(map(reference.key, eligible)), seed
                else:
                    # A shortlist is exact in spread, and in rank within an area.
                    assert key[:3] == min(map(reference.key, eligible))[:3], seed
                    near = [host for host in eligible if place(host)[:2] == place(chosen)[:2]]
                    assert key[:8] == min(map(reference.key, near))[:8], seed
                reference.take(choice)
                checked += 1
            assert len(choices) == demand.count or demand.gang or not reference.eligible(), seed
    assert checked > 200


def test_a_plan_made_in_some_power_domains_is_as_well_spread_as_any(monkeypatch):
    module = importlib.import_module("opentwine.planning.allocator.allocate")
    monkeypatch.setattr(module, "TRY_SOME_DOMAINS_ABOVE", 0)
    attempt, accepted = module._in_some_domains, []
    monkeypatch.setattr(
        module, "_in_some_domains", lambda *args: accepted.append(attempt(*args)) or accepted[-1]
    )
    for seed in range(25):
        rng = random.Random(seed)
        owner = {"user": "ours", "lender": None, "profile": None, "gpus_used": ()}
        hosts = [random_host(rng, f"h{n}", domains=40) for n in range(400)]
        hosts = [replace(host, **owner) if rng.random() < 0.7 else host for host in hosts]
        fleet = Fleet(seed)
        fleet.update(hosts)
        for _ in range(4):
            demand = random_demand(rng, [host.name for host in hosts], [0, 1000])
            demand = replace(
                demand, count=rng.choice([1, 4, 9]), spread=rng.choice([LEVELS[:3], LEVELS[1:]])
            )
            reference = Reference(hosts, demand)
            for choice in allocate(fleet, demand).choices:
                key = reference.key(reference.hosts[choice.host])
                assert key[:3] == min(map(reference.key, reference.eligible()))[:3], seed
                reference.take(choice)
    assert 10 < accepted.count(None) < len(accepted) - 10
