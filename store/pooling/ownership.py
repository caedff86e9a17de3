"""Hosts changing hands. The caller has locked the host, and the entitlements that it names.

| `owner` | `offered` | `lent_to` | Whose tasks run there            |
|---------|-----------|-----------|----------------------------------|
| none    | no        | none      | nobody's: it is in the free pool |
| E       | no        | none      | E's                              |
| E       | yes       | none      | nobody's: E offers it            |
| any     | any       | B         | B's, until the loan ends         |
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from ...planning.accounts import DoesNotFit, EntitlementAccount, OverQuota
from ...schemas.messages.pool_steps import FREE_POOL, HANDOFF_WAKE, SWITCH_WAKE
from ..db.database import Transaction
from . import host_counts

# As a `profile_version`: nobody knows what the host has, so it matches no profile.
UNVERIFIED = -1


@dataclass(slots=True)
class Ownership:
    """The columns of a locked host that say whose it is."""

    name: str
    kind: str
    owner: str | None
    lent_to: str | None
    offered: bool
    profile: str | None
    profile_version: int
    ready: bool
    last_user: str | None
    idle_since: float | None
    kept_until: float

    @property
    def user(self) -> str | None:
        return self.lent_to or (None if self.offered else self.owner)

    @property
    def keeper(self) -> str:
        """The pool whose profile it is to have."""
        return self.lent_to or self.owner or FREE_POOL

    def columns(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[2:]}


@dataclass(frozen=True, slots=True)
class _Pool:
    profile: str | None = None
    version: int = 0
    borrows: bool = False


class Owners:
    def __init__(self, tx: Transaction, entitlement: Callable[[str], EntitlementAccount]) -> None:
        self._tx = tx
        self._entitlement = entitlement
        self._pool = cache(self._read_pool)
        self._gained: Counter[str] = Counter()
        self._begun: dict[str, dict[str, Any]] = {}
        self._ended: list[str] = []

    def admit(self, host: Ownership, pool: str) -> None:
        """Makes the host the pool's, if it is not already, or raises DoesNotFit."""
        spec = self._entitlement(pool).spec
        if host.user != pool:
            if host.user or (host.owner not in (None, pool) and not spec.opportunistic):
                raise DoesNotFit(f"{host.name} belongs to another entitlement")
            if spec.opportunistic:
                self._lend(host, pool)
            elif host.owner is None:
                self.claim(host, pool)
            else:
                host.offered = False
            self._hand_over(host)
        if host.idle_since is not None and spec.lend and spec.lend.keep_hosts:
            self._tx.wake(HANDOFF_WAKE, pool)
        host.idle_since = None

    def release(self, host: Ownership) -> None:
        """The host's last tenant has gone."""
        if not host.ready:
            self._tx.wake(SWITCH_WAKE, host.keeper)
        host.idle_since = self._tx.now
        if host.lent_to:
            self._end_loan(host, host.lent_to)
        elif host.owner and self._entitlement(host.owner).spec.lend:
            host.kept_until = 0
            self._tx.wake(HANDOFF_WAKE, host.owner)
        elif host.owner:
            self.disown(host)

    def claim(self, host: Ownership, pool: str) -> None:
        """Charges a host of the free pool to the quota. A loan of it goes on."""
        self._charge(pool)
        host.owner = pool

    def disown(self, host: Ownership) -> None:
        """Gives a host that is idle or lent to the free pool. A loan of it goes on."""
        assert host.owner is not None
        self._refund(host.owner)
        host.owner, host.offered, host.kept_until = None, False, 0
        if host.lent_to is None:
            self._hand_over(host)

    def set_offered(self, host: Ownership, offered: bool) -> None:
        """For an idle host that has an owner."""
        host.offered = offered
        self._hand_over(host)

    def commit(self) -> None:
        """Writes the records of what has changed hands since the last call."""
        tx = self._tx
        if self._ended:
            tx.execute(
                "UPDATE loans SET ended_at = %(now)s WHERE host = ANY(%(hosts)s) "
                "AND ended_at IS NULL",
                now=tx.now,
                hosts=self._ended,
            )
        tx.insert("loans", list(self._begun.values()))
        tx.insert(
            "host_time",
            [{"entitlement": e, "hosts": n, "as_of": tx.now} for e, n in self._gained.items() if n],
            "ON CONFLICT (entitlement) DO UPDATE SET hosts = host_time.hosts + EXCLUDED.hosts, "
            "seconds = host_time.seconds + host_time.hosts * (EXCLUDED.as_of - host_time.as_of), "
            "as_of = EXCLUDED.as_of",
        )
        host_counts.note(tx, [name for name, gained in self._gained.items() if gained])
        self._gained, self._begun, self._ended = Counter(), {}, []

    def _charge(self, pool: str) -> None:
        account = self._entitlement(pool)
        if account.claimable == 0:
            raise OverQuota(f"entitlement {pool} has all the hosts that its quota allows")
        account.hosts_used += 1
        self._gained[pool] += 1

    def _refund(self, pool: str) -> None:
        self._entitlement(pool).hosts_used -= 1
        self._gained[pool] -= 1

    def _lend(self, host: Ownership, borrower: str) -> None:
        tx, name = self._tx, host.name
        if host.kept_until > tx.now:
            raise DoesNotFit(f"{name} was recalled a moment ago")
        self._charge(borrower)
        host.lent_to = borrower
        loan = {"host": name, "lender": host.owner, "borrower": borrower, "started_at": tx.now}
        self._begun[name] = loan
        message = f"{host.owner or 'the free pool'} lent {name} to {borrower}"
        for party in filter(None, (host.owner, borrower)):
            tx.record("loan.began", message, entitlement=party, host=name)

    def _end_loan(self, host: Ownership, borrower: str) -> None:
        self._refund(borrower)
        host.lent_to = None
        self._ended.append(host.name)
        self._hand_over(host)
        self._tx.wake(HANDOFF_WAKE, host.keeper)
        message = f"{borrower} gave {host.name} back to {host.owner or 'the free pool'}"
        for party in filter(None, (host.owner, borrower)):
            self._tx.record("loan.ended", message, entitlement=party, host=host.name)

    def _hand_over(self, host: Ownership) -> None:
        """Holds the host's new user off until it is set up, and has that seen to."""
        user, pool = host.user, self._pool(host.keeper)
        if host.kind == "inventory":
            host.profile, host.profile_version = pool.profile, pool.version
            return
        matches = (host.profile, host.profile_version) == (pool.profile, pool.version)
        is_handoff = (
            user is not None
            and host.last_user not in (None, user)
            and (pool.borrows or self._pool(host.last_user).borrows)
        )
        host.ready = user is None or (matches and not is_handoff)
        if user and host.ready:
            host.last_user = user
        if is_handoff or not matches:
            self._tx.wake(SWITCH_WAKE, host.keeper)

    def _read_pool(self, name: str | None) -> _Pool:
        if name == FREE_POOL:
            return _Pool()
        found = self._tx.tuples(
            "SELECT p.name, coalesce(p.version, 0), e.spec @> '{\"opportunistic\": true}' "
            "FROM entitlements e LEFT JOIN profiles p ON p.name = e.spec ->> 'profile' "
            "WHERE e.name = %(name)s",
            name=name,
        )
        # Of one that has been deleted nothing is known, so what it left is cleared away.
        return _Pool(*found[0]) if found else _Pool(borrows=True)


def forget_setup(tx: Transaction, host: str) -> None:
    """A new agent has the locked host: what the last one verified, or was asked, is void."""
    tx.execute("UPDATE host_setups SET state = 'void' WHERE host = %(host)s", host=host)
    keepers = tx.values(
        "UPDATE hosts SET ready = lent_to IS NULL AND offered WHERE name = %(host)s "
        "AND (owner IS NOT NULL OR lent_to IS NOT NULL) RETURNING coalesce(lent_to, owner)",
        host=host,
    )
    tx.wake(SWITCH_WAKE, keepers)


def note_check_ins(tx: Transaction, back: list[str], faults: dict[str, str]) -> None:
    """For hosts that have returned, and hosts that say that their profile does not hold.

    Call it before their beats are written. A new fault has the profile applied afresh.
    """
    if not back and not faults:
        return
    known = tx.tuples(
        "SELECT host, profile_fault FROM beats WHERE host = ANY(%(names)s)", names=list(faults)
    )
    new = sorted(faults.keys() - {host for host, fault in known if fault})
    for name in new:
        message = f"{name} cannot keep its profile: {faults[name]}"
        tx.record("profile.drifted", message, author=name, host=name)
        tx.execute(
            "UPDATE hosts SET profile_version = %(unverified)s WHERE name = %(name)s",
            unverified=UNVERIFIED,
            name=name,
        )
    keepers = tx.values(
        "SELECT DISTINCT coalesce(lent_to, owner, %(free)s) FROM hosts h "
        "WHERE name = ANY(%(names)s) AND (profile_version != 0 OR NOT ready OR EXISTS (SELECT FROM "
        "entitlements WHERE name = coalesce(h.lent_to, h.owner) AND spec ? 'profile'))",
        free=FREE_POOL,
        names=back + new,
    )
    tx.wake(SWITCH_WAKE, keepers)
