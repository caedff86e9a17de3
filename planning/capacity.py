"""Capacity questions: what is stranded, what a power failure leaves, what other hosts would cost.

Hosts and jobs use the allocator's types. A job is one `Demand`, whose `count` is its whole size and
whose `staying` says where its tasks are now. Leave system jobs out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import count

import numpy as np

from ..schemas.errors import BadInput
from .allocator import Demand, Fleet, Host, Shape, allocate
from .allocator.tables import WHOLE_GPU


@dataclass(frozen=True)
class Amounts:
    """CPU and GPU in thousandths, sizes in bytes."""

    cpu: int = 0
    memory: int = 0
    disk: int = 0
    gpu: int = 0


@dataclass(frozen=True)
class PoolUsage:
    hosts: int
    capacity: Amounts
    reserved: Amounts
    stranded: Amounts


@dataclass(frozen=True)
class DomainLoss:
    datacenter: str
    power_domain: str
    hosts_lost: int
    hosts_left: int
    capacity_left: Amounts
    # The capacity left minus current reservations. A negative value is a shortfall.
    spare: Amounts
    tasks_displaced: int
    # Job to the number of its displaced tasks that no remaining host can take.
    unplaced: dict[str, int]


@dataclass(frozen=True)
class Rating:
    """What one host draws and costs. None: not known."""

    idle_watts: float | None = None
    peak_watts: float | None = None
    cost: float | None = None


@dataclass(frozen=True)
class HostType:
    # What tasks may reserve, after the system's own share.
    cpu: int
    memory: int
    disk: int = 0
    gpus: int = 0
    gpu_model: str = ""
    rating: Rating = Rating()
    # The speed of its cores, relative to today's.
    core_speed: float = 1.0

    def __post_init__(self) -> None:
        if not (self.cpu > 0 and self.memory > 0 and 0 < self.core_speed < math.inf):
            raise BadInput("a host type needs CPU, memory and a core speed above 0")


@dataclass(frozen=True)
class Footprint:
    """The hosts that hold tasks. Watts are with every reserved core busy. None: not known."""

    hosts: int
    watts: float | None
    cost: float | None


@dataclass(frozen=True)
class WhatIf:
    today: Footprint
    proposed: Footprint
    # Job to the number of its tasks that do not fit the type. `proposed` leaves them out.
    unplaced: dict[str, int]


def pool_usage(hosts: Iterable[Host], jobs: Iterable[Demand]) -> dict[str | None, PoolUsage]:
    """By the pool that uses or keeps the hosts. The key None stands for the free pool."""
    members: defaultdict[str | None, list[Host]] = defaultdict(list)
    for host in hosts:
        members[host.user or host.lender].append(host)
    shapes: defaultdict[str | None, set[Shape]] = defaultdict(set)
    for job in jobs:
        shapes[job.pool].add(job.shape)
    return {
        pool: PoolUsage(
            hosts=len(own),
            capacity=_total(map(_size, own)),
            reserved=_total(map(_reserved, own)),
            stranded=stranded(own, shapes[pool]),
        )
        for pool, own in members.items()
    }


def stranded(hosts: Iterable[Host], shapes: Iterable[Shape]) -> Amounts:
    """Free resources on used hosts that tasks cannot use, because another resource ran out.

    Each resource is judged by the fitting shape that would use most of it. Where no shape fits,
    all that is free is stranded. A resource that no shape asks for is spare, not stranded.
    """
    used = [host for host in hosts if not host.closed and any(_reserved(host))]
    if not used:
        return Amounts()
    free = np.maximum(np.array([_size(h) for h in used]) - [_reserved(h) for h in used], 0.0)
    usable, wanted = np.zeros_like(free), np.zeros(4, bool)
    for shape in set(shapes):
        ask = np.array([shape.cpu, shape.memory, shape.disk, shape.gpu])
        wanted |= ask > 0
        if ask.any():
            copies = (free[:, ask > 0] / ask[ask > 0]).min(axis=1)
            fits = copies >= 1
            if shape.gpu:
                fits &= [_gpu_slots(host, shape) > 0 for host in used]
            usable = np.maximum(usable, (copies * fits)[:, None] * ask)
    return Amounts(*(round(amount) for amount in ((free - usable) * wanted).sum(axis=0)))


def worst_domain_loss(hosts: Iterable[Host], jobs: Mapping[str, Demand]) -> DomainLoss | None:
    """Simulates losing the power domain with the largest share of CPU, memory or GPUs.

    Its tasks are placed again. Cordoned hosts count as already gone. For one pool's view, pass its
    hosts, the free hosts and its jobs. Returns None if every host is cordoned.
    """
    domains: defaultdict[tuple[str, str], list[Host]] = defaultdict(list)
    for host in hosts:
        if not host.closed:
            domains[host.datacenter, host.power_domain].append(host)
    if not domains:
        return None
    everything = [host for members in domains.values() for host in members]
    whole, reserved = _total(map(_size, everything)), _total(map(_reserved, everything))

    def weight(domain: tuple[str, str]) -> tuple[float, int]:
        part = _total(map(_size, domains[domain]))
        pairs = (part.cpu, whole.cpu), (part.memory, whole.memory), (part.gpu, whole.gpu)
        busy = sum(host.cpu_used for host in domains[domain])
        return max(mine / max(total, 1) for mine, total in pairs), busy

    worst = max(sorted(domains), key=weight)
    lost = {host.name for host in domains[worst]}
    left = [host for host in everything if host.name not in lost]
    fleet = Fleet()
    fleet.update(left)
    claimed: Counter[str] = Counter()
    displaced, unplaced = 0, {}
    for name, job in _largest_first(jobs):
        staying = {host: tasks for host, tasks in job.staying.items() if host not in lost}
        if not (tasks := sum(job.staying.values()) - sum(staying.values())):
            continue
        # Lost hosts are given back, which makes room in the quota.
        room = job.claimable
        if room is not None:
            given_back = sum(job.pool in (host.user, host.lender) for host in domains[worst])
            room += given_back - claimed[job.pool]
        demand = replace(job, count=tasks, staying=staying, claimable=room, gang=False)
        choices = allocate(fleet, demand).choices
        chosen = map(fleet.host, {choice.host for choice in choices})
        claimed[job.pool] += sum(job.pool not in (host.user, host.lender) for host in chosen)
        if choices:
            fleet.take(demand, choices)
        displaced += tasks
        if len(choices) < tasks:
            unplaced[name] = tasks - len(choices)
    spare = _total([*map(_size, left), tuple(-amount for amount in astuple(reserved))])
    return DomainLoss(
        *worst, len(lost), len(left), _total(map(_size, left)), spare, displaced, unplaced
    )


def vacated(host: Host, lender: str | None) -> Host:
    """The host once its borrower, if it has one, has left."""
    return replace(
        host,
        user=None,
        lender=lender,
        closed="" if host.closed == "recalled" else host.closed,
        gpus_used=(0,) * len(host.gpus_used),
        cpu_used=0,
        memory_used=0,
        disk_used=0,
    )


def empty_hosts_needed(
    hosts: Iterable[Host], away: Collection[str], growth: Mapping[str, Demand]
) -> int:
    """How many of a pool's idle or lent hosts (`away`) its jobs need for `count` more tasks."""
    fleet, taken = Fleet(), set()
    fleet.update(vacated(host, None) if host.name in away else host for host in hosts)
    for _, job in _largest_first(growth):
        # Spreading is no reason to evict a borrower.
        demand = replace(job, spread=(), claimable=None)
        if choices := allocate(fleet, demand).choices:
            fleet.take(demand, choices)
            taken |= {choice.host for choice in choices if choice.host in away}
    return len(taken)


def what_if(
    hosts: Sequence[Host], ratings: Mapping[str, Rating], jobs: Mapping[str, Demand], kind: HostType
) -> WhatIf:
    """Packs the jobs onto as many new hosts of one type as they need. `ratings` is by host name.

    Pools, spread and per-host limits apply, over today's power domains. Labels and quotas do not.
    """
    domains = sorted({(host.datacenter, host.power_domain) for host in hosts}) or [("", "")]
    blank = Host(
        name="",
        cpu=max(1, round(kind.cpu * kind.core_speed)),
        memory=kind.memory,
        disk=kind.disk,
        gpu_model=kind.gpu_model,
        gpus_used=(0,) * kind.gpus,
    )
    fleet, names = Fleet(), (f"new-{number}" for number in count())
    for job in jobs.values():
        fleet.observe(job.shape, job.count)
    free: dict[tuple[str, str], set[str]] = {domain: set() for domain in domains}
    taken: set[str] = set()
    unplaced = {}
    for name, job in _largest_first(jobs):
        per_host = min(_copies(blank, job.shape), job.max_per_host or job.count)
        per_host = min(per_host, job.max_per_rack or job.count)
        choices = []
        if per_host:
            for (datacenter, domain), spare in free.items():
                missing = math.ceil(job.count / per_host / len(domains)) - len(spare)
                new = [next(names) for _ in range(missing)]
                spare.update(new)
                fleet.update(
                    replace(blank, name=n, rack=n, datacenter=datacenter, power_domain=domain)
                    for n in new
                )
            demand = Demand(
                job.shape,
                job.count,
                job.pool,
                spread=job.spread,
                max_per_host=job.max_per_host,
                max_per_rack=job.max_per_rack,
            )
            choices = allocate(fleet, demand).choices
            fleet.take(demand, choices)
            chosen = {choice.host for choice in choices}
            taken |= chosen
            for spare in free.values():
                spare -= chosen
        if len(choices) < job.count:
            unplaced[name] = job.count - len(choices)
    in_use = {host for job in jobs.values() for host, tasks in job.staying.items() if tasks}
    today = [(host, ratings.get(host.name, Rating())) for host in hosts if host.name in in_use]
    proposed = [(fleet.host(name), kind.rating) for name in sorted(taken)]
    return WhatIf(_footprint(today), _footprint(proposed), unplaced)


def _footprint(hosts: Sequence[tuple[Host, Rating]]) -> Footprint:
    watts = [
        r.idle_watts + (r.peak_watts - r.idle_watts) * min(1.0, host.cpu_used / max(host.cpu, 1))
        for host, r in hosts
        if r.idle_watts is not None and r.peak_watts is not None
    ]
    costs = [rating.cost for _, rating in hosts if rating.cost is not None]
    return Footprint(
        hosts=len(hosts),
        watts=sum(watts) if len(watts) == len(hosts) else None,
        cost=sum(costs) if len(costs) == len(hosts) else None,
    )


def _largest_first(jobs: Mapping[str, Demand]) -> list[tuple[str, Demand]]:
    def size(item: tuple[str, Demand]) -> tuple[int, int, int]:
        shape = item[1].shape
        return shape.gpu, shape.cpu, shape.memory

    return sorted(jobs.items(), key=size, reverse=True)


def _copies(empty: Host, shape: Shape) -> int:
    """How many tasks of the shape an empty host holds."""
    pairs = (empty.cpu, shape.cpu), (empty.memory, shape.memory), (empty.disk, shape.disk)
    limits = [have // want for have, want in pairs if want]
    if shape.gpu:
        limits.append(_gpu_slots(empty, shape))
    return min(limits, default=2**31)


def _gpu_slots(host: Host, shape: Shape) -> int:
    if shape.gpu_models and host.gpu_model not in shape.gpu_models:
        return 0
    share = min(shape.gpu, WHOLE_GPU)
    slots = sum((WHOLE_GPU - used) // share for used in host.gpus_used)
    return slots // math.ceil(shape.gpu / WHOLE_GPU)


def _size(host: Host) -> tuple[int, ...]:
    return host.cpu, host.memory, host.disk, WHOLE_GPU * len(host.gpus_used)


def _reserved(host: Host) -> tuple[int, ...]:
    return host.cpu_used, host.memory_used, host.disk_used, sum(host.gpus_used)


def _total(rows: Iterable[tuple[int, ...]]) -> Amounts:
    return Amounts(*map(sum, zip(*rows, strict=True)))
