"""Books placements against hosts and entitlements.

`Reservations` is a working copy of their accounts. The store fills it from rows that it has locked
and writes it back. The simulation fills it from memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from random import Random

from .accounts import DoesNotFit, EntitlementAccount, HostAccount, OverQuota, fit
from .ownership import Owners, Ownership, PoolProfile
from .records import Placement, Revision


@dataclass
class BookedHost:
    account: HostAccount
    ownership: Ownership
    closed: str


class Reservations(ABC):
    # False in a shard's own database, which reports an empty host for the region to free.
    decides_ownership = True

    def __init__(self, now: float, random: Random) -> None:
        self.now, self._random = now, random
        self.entitlements: dict[str, EntitlementAccount] = {}
        self.hosts: dict[str, BookedHost] = {}
        self.owners = Owners(now, self.entitlement, self.profile_of)

    @abstractmethod
    def lock_entitlements(self, names: Collection[str]) -> None:
        """Loads these into `entitlements`, with the pools that they share."""

    @abstractmethod
    def lock_hosts(self, names: Collection[str], *, ports: bool = False, wait: bool = True) -> None:
        """Loads these into `hosts`. Without `wait`, those that are locked already are left out."""

    @abstractmethod
    def profile_of(self, pool: str) -> PoolProfile: ...

    def entitlement(self, name: str) -> EntitlementAccount:
        if name not in self.entitlements:
            self.lock_entitlements([name])
        return self.entitlements[name]

    def reserve(
        self, revision: Revision, present: Placement, *, is_new: bool, gpus: tuple[int, ...] = ()
    ) -> Placement:
        """Checks and books in one step, or raises DoesNotFit and books nothing."""
        host = self.hosts.get(present.host)
        if host is None:
            raise DoesNotFit(f"{present.host} is being changed by someone else")
        if host.closed and not present.shape:
            raise DoesNotFit(f"{present.host} is {host.closed}")
        entitlement = self.entitlement(revision.spec.entitlement)
        grown = fit(
            self._usable(host, present, entitlement.pool), revision, present, self._random, gpus
        )
        if grown.charged:
            paid = not is_new and present.entitlement == grown.entitlement
            cpu, memory = (present.cpu, present.memory) if paid else (0, 0)
            if short := entitlement.shortfall(grown.cpu - cpu, grown.memory - memory):
                raise OverQuota(short)
        if grown.tenant:
            self.owners.admit(host.ownership, entitlement.pool)
        self.book(None if is_new else present, grown)
        return grown

    def _usable(self, host: BookedHost, placement: Placement, pool: str) -> HostAccount:
        """The account without the huge pages that the host has, or will be given for this pool."""
        keeps_its_own = host.ownership.pool == pool or not placement.tenant
        taken = max(
            host.ownership.huge_pages if keeps_its_own else 0,
            self.profile_of(pool).huge_pages if placement.tenant else 0,
        )
        return replace(host.account, memory=host.account.memory - taken) if taken else host.account

    def give_back(self, changes: Iterable[tuple[Placement | None, Placement | None]]) -> None:
        """Books the gate's own changes, which need no check, and frees emptied hosts."""
        changes = [(before, after) for before, after in changes if _usage(before) != _usage(after)]
        placements = [each for pair in changes for each in pair if each]
        self.lock_entitlements({each.entitlement for each in placements})
        self.lock_hosts({each.host for each in placements})
        occupied = {each.host for each in placements if self.hosts[each.host].account.tenants}
        for before, after in changes:
            self.book(before, after)
        for name in sorted(occupied):
            if not self.hosts[name].account.tenants:
                self.release(self.hosts[name])

    def release(self, host: BookedHost) -> None:
        if self.decides_ownership:
            self.owners.release(host.ownership)

    def book(self, before: Placement | None, after: Placement | None) -> None:
        for placement, sign in ((before, -1), (after, 1)):
            if placement:
                self.hosts[placement.host].account.add(placement, sign)
                self.entitlement(placement.entitlement).add(placement, sign)


def _usage(placement: Placement | None) -> object:
    if placement is None:
        return None
    sizes = (placement.cpu, placement.memory, placement.disk, placement.gpu_shares)
    return (placement.entitlement, placement.charged, sizes, placement.taken_ports)
