"""What each store has on a host, when shards have databases of their own.

The region's database decides who owns a host, and a shard's database decides what runs on it.
Three rules keep them in step, whichever messages are lost, repeated or late:

1. A store may place a task on a host where the same pool already has one. For any other host it
   first commits a claim in the region, which admits the pool and raises the share's epoch.
2. A store reports its whole share, never a difference. It reads the epoch, waits for the claims
   that are under way, and then measures. The region takes the report only at that same epoch.
3. The region frees a host when no share has a tenant. A claim that its store never committed is
   undone by the next report, which follows every change of the epoch.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from .accounts import DoesNotFit, HostAccount
from .booking import Reservations
from .records import Placement


@dataclass(frozen=True)
class Share:
    cpu: int = 0
    memory: int = 0
    disk: int = 0
    gpu_shares: list[int] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    tenants: int = 0
    # The pool of those tenants.
    pool: str | None = None
    placements: int = 0
    cleanups: bool = False
    # A cleanup is for a task that may still be running.
    old_tasks: bool = False
    strays: bool = False
    # A system task on this host must not be stopped for a drain yet.
    tenants_remain: bool = False


def share_of(placement: Placement, pool: str) -> Share:
    sizes = (placement.cpu, placement.memory, placement.disk, placement.gpu_shares)
    tenant = placement.tenant
    return Share(*sizes, placement.taken_ports, int(tenant), pool if tenant else None, placements=1)


def growth(before: Placement | None, after: Placement, pool: str) -> Share:
    """What a booking adds to a store's share."""
    old, new = share_of(before, pool) if before else Share(), share_of(after, pool)
    return replace(
        new,
        cpu=new.cpu - old.cpu,
        memory=new.memory - old.memory,
        disk=new.disk - old.disk,
        gpu_shares=_sums([new.gpu_shares, [-each for each in old.gpu_shares]]),
        tenants=new.tenants - old.tenants,
        placements=new.placements - old.placements,
    )


def total(shares: Iterable[Share]) -> Share:
    parts = list(shares)
    return Share(
        sum(each.cpu for each in parts),
        sum(each.memory for each in parts),
        sum(each.disk for each in parts),
        _sums([each.gpu_shares for each in parts]),
        sorted({port for each in parts for port in each.ports}),
        sum(each.tenants for each in parts),
        next((each.pool for each in parts if each.pool), None),
        sum(each.placements for each in parts),
        any(each.cleanups for each in parts),
        any(each.old_tasks for each in parts),
        any(each.strays for each in parts),
        any(each.tenants_remain for each in parts),
    )


def _sums(rows: Sequence[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip_longest(*rows, fillvalue=0)]


def add(account: HostAccount, share: Share) -> None:
    account.cpu_used += share.cpu
    account.memory_used += share.memory
    account.disk_used += share.disk
    account.tenants += share.tenants
    account.gpus_used = _sums([account.gpus_used, share.gpu_shares])


def settle(reservations: Reservations, name: str, used: Share) -> None:
    """Sets a locked host's account to the total of all stores, and frees the host if empty."""
    host = reservations.hosts[name]
    account, was_occupied = host.account, host.account.tenants > 0
    account.cpu_used = account.memory_used = account.disk_used = account.tenants = 0
    account.gpus_used = [0] * len(account.gpus_used)
    add(account, used)
    if was_occupied and not used.tenants:
        reservations.release(host)
    elif used.pool and not was_occupied and reservations.decides_ownership:
        # Tenants without a claim mean that the region's database was restored to an earlier time.
        with suppress(DoesNotFit):
            reservations.owners.admit(host.ownership, used.pool)
