"""Books placements against hosts and entitlements, on rows that stay locked until the commit."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field
from operator import attrgetter
from random import Random
from typing import Any

from ...planning.accounts import DoesNotFit, EntitlementAccount, HostAccount, OverQuota, fit
from ...planning.gate.records import Placement, Revision
from ...schemas.pool import EntitlementSpec
from ..broker import hosts
from ..db.database import Transaction
from ..pooling.ownership import Owners, Ownership
from .tracking import column_list

_USAGE = ("cpu_used", "memory_used", "disk_used", "gpus_used", "tenants")
_usage_of = attrgetter(*_USAGE)


@dataclass
class LockedHost:
    account: HostAccount
    ownership: Ownership
    closed: str
    # As the database has them.
    columns: dict[str, Any] = field(default_factory=dict)
    user: str | None = None

    def remember(self) -> bool:
        """Takes the present values for the database's. True if any differed."""
        usage = dict(zip(_USAGE, _usage_of(self.account), strict=True))
        before, self.columns = self.columns, usage | self.ownership.columns()
        self.user = self.ownership.user
        return before != self.columns


class Ledger:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._random = Random()
        self.entitlements: dict[str, EntitlementAccount] = {}
        self._entitlements_as_read: dict[str, EntitlementAccount] = {}
        self.hosts: dict[str, LockedHost] = {}
        self.owners = Owners(tx, self.entitlement)

    def lock_entitlements(self, names: Collection[str]) -> None:
        """With the pools that they share."""
        missing = [name for name in names if name not in self.entitlements]
        if not missing:
            return
        for name, spec, *columns in self._tx.tuples(
            "SELECT name, spec, pool, hosts_used, cpu_used, memory_used FROM entitlements "
            "WHERE name IN (SELECT unnest(ARRAY[name, pool]) FROM entitlements "
            "WHERE name = ANY(%(names)s)) ORDER BY name FOR NO KEY UPDATE",
            names=missing,
        ):
            if name not in self.entitlements:
                account = EntitlementAccount(EntitlementSpec.model_validate(spec), *columns)
                self.entitlements[name] = account
                self._entitlements_as_read[name] = copy(account)

    def entitlement(self, name: str) -> EntitlementAccount:
        if name not in self.entitlements:
            self.lock_entitlements([name])
        return self.entitlements[name]

    def lock_hosts(self, names: Collection[str], *, ports: bool = False, wait: bool = True) -> None:
        """Without `wait`, hosts that another transaction has locked are left out."""
        missing = [name for name in names if name not in self.hosts]
        if not missing:
            return
        usage = len(_USAGE) + 4
        for row in self._tx.tuples(
            f"SELECT name, cpu, memory, disk, {', '.join(_USAGE)}, closed, "
            f"{column_list(Ownership)} "
            "FROM hosts WHERE name = ANY(%(names)s) ORDER BY name FOR NO KEY UPDATE"
            + ("" if wait else " SKIP LOCKED"),
            names=missing,
        ):
            account, ownership = HostAccount(*row[:usage]), Ownership(*row[usage + 1 :])
            self.hosts[account.name] = host = LockedHost(account, ownership, row[usage])
            host.remember()
        if ports:
            for name, taken in self._tx.tuples(
                "SELECT host, taken_ports FROM placements WHERE host = ANY(%(names)s)",
                names=[name for name in missing if name in self.hosts],
            ):
                self.hosts[name].account.ports.update(taken)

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
        grown = fit(host.account, revision, present, self._random, gpus)
        if grown.charged:
            paid = not is_new and present.entitlement == grown.entitlement
            cpu, memory = (present.cpu, present.memory) if paid else (0, 0)
            if short := entitlement.shortfall(grown.cpu - cpu, grown.memory - memory):
                raise OverQuota(short)
        if grown.tenant:
            self.owners.admit(host.ownership, entitlement.pool)
        self._book(None if is_new else present, grown)
        return grown

    def book_all(self, changes: list[tuple[Placement | None, Placement | None]]) -> None:
        """For the gate's own changes, which only ever give resources back."""
        changes = [(before, after) for before, after in changes if _usage(before) != _usage(after)]
        placements = [each for pair in changes for each in pair if each]
        self.lock_entitlements({each.entitlement for each in placements})
        self.lock_hosts({each.host for each in placements})
        for before, after in changes:
            self._book(before, after)

    def _book(self, before: Placement | None, after: Placement | None) -> None:
        for placement, sign in ((before, -1), (after, 1)):
            if placement:
                self.hosts[placement.host].account.add(placement, sign)
                self.entitlement(placement.entitlement).add(placement, sign)

    def commit(self) -> None:
        """Writes what has been booked since the last call."""
        rows, changed_hands = [], False
        for name, host in self.hosts.items():
            if host.columns["tenants"] and not host.account.tenants:
                self.owners.release(host.ownership)
            changed_hands |= host.ownership.user != host.user
            if host.remember():
                rows.append({"name": name, **host.columns})
        self._tx.update("hosts", ["name"], rows)
        self.owners.commit()
        self._tx.update(
            "entitlements",
            ["name"],
            [
                {
                    "name": name,
                    "hosts_used": e.hosts_used,
                    "cpu_used": e.cpu_used,
                    "memory_used": e.memory_used,
                }
                for name, e in self.entitlements.items()
                if e != self._entitlements_as_read[name]
            ],
        )
        self._entitlements_as_read = {name: copy(e) for name, e in self.entitlements.items()}
        if changed_hands:
            hosts.wake_system_jobs(self._tx)


def _usage(placement: Placement | None) -> object:
    if placement is None:
        return None
    sizes = (placement.cpu, placement.memory, placement.disk, placement.gpu_shares)
    return (placement.entitlement, placement.charged, sizes, placement.taken_ports)
