"""Which entitlement owns, offers or borrows each host.

| `owner` | `offered` | `lent_to` | Whose tasks run there            |
|---------|-----------|-----------|----------------------------------|
| none    | no        | none      | nobody's: it is in the free pool |
| E       | no        | none      | E's                              |
| E       | yes       | none      | nobody's: E offers it            |
| any     | any       | B         | B's, until the loan ends         |
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..schemas import names
from .accounts import DoesNotFit, EntitlementAccount, OverQuota
from .records import Event

# A `profile_version` for a host whose settings are unknown. It matches no profile.
UNVERIFIED = -1


@dataclass(slots=True)
class Ownership:
    """The columns of a host that say whose it is, and what it is set up for."""

    name: str
    kind: str = "real"
    owner: str | None = None
    lent_to: str | None = None
    offered: bool = False
    profile: str | None = None
    profile_version: int = 0
    huge_pages: int = 0
    ready: bool = True
    last_user: str | None = None
    idle_since: float | None = None
    kept_until: float = 0

    @property
    def pool(self) -> str | None:
        """The pool whose tasks may run here."""
        return self.lent_to or (None if self.offered else self.owner)

    @property
    def profile_pool(self) -> str:
        """The pool whose profile it should have."""
        return self.lent_to or self.owner or names.FREE_POOL

    def has(self, target: "PoolProfile") -> bool:
        return (self.profile, self.profile_version) == (target.profile, target.version)


@dataclass(frozen=True, slots=True)
class PoolProfile:
    profile: str | None = None
    version: int = 0
    borrows: bool = False
    # In bytes, on each host.
    huge_pages: int = 0

    @property
    def title(self) -> str:
        return f"profile {self.profile}" if self.profile else "its own settings"


@dataclass
class Transfers:
    """The side effects of ownership changes, for the store to write."""

    # How many hosts each entitlement has gained. A loss is negative.
    gained: Counter[str] = field(default_factory=Counter)
    # Host to lender and borrower.
    loans_begun: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    loans_ended: list[str] = field(default_factory=list)
    # The kinds and keys of the workflows to signal.
    signals: set[tuple[str, str]] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)


class Owners:
    """The rules of ownership, applied to the working copies that `Reservations` has loaded."""

    def __init__(
        self,
        now: float,
        entitlement: Callable[[str], EntitlementAccount],
        profile_of: Callable[[str], PoolProfile],
    ) -> None:
        self._now, self._entitlement, self._profile_of = now, entitlement, profile_of
        self.transfers = Transfers()

    def admit(self, host: Ownership, pool: str) -> None:
        """Makes the host the pool's, if it is not already, or raises DoesNotFit."""
        spec = self._entitlement(pool).spec
        if host.pool != pool:
            if host.pool or (host.owner not in (None, pool) and not spec.opportunistic):
                raise DoesNotFit(f"{host.name} belongs to another entitlement")
            if spec.opportunistic:
                self._lend(host, pool)
            elif host.owner is None:
                self.claim(host, pool)
            else:
                host.offered = False
            self._require_setup(host)
        if host.idle_since is not None and spec.lend and spec.lend.keep_hosts:
            self.signal_offers(pool)
        host.idle_since = None

    def release(self, host: Ownership) -> None:
        """Call this when the host's last placement, other than system tasks, is gone."""
        if not host.ready:
            self.transfers.signals.add((names.PROFILE_ROLLOUT, host.profile_pool))
        host.idle_since = self._now
        if host.lent_to:
            self._end_loan(host, host.lent_to)
        elif host.owner and self._entitlement(host.owner).spec.lend:
            host.kept_until = 0
            self.signal_offers(host.owner)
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
            self._require_setup(host)

    def set_offered(self, host: Ownership, offered: bool) -> None:
        """For an idle host that has an owner."""
        host.offered = offered
        self._require_setup(host)

    def retire(self, host: Ownership) -> None:
        if host.lent_to:
            self.release(host)
        if host.owner:
            self.disown(host)

    def signal_offers(self, pool: str) -> None:
        self.transfers.signals.add((names.OFFER_HOSTS, pool))

    def _charge(self, pool: str) -> None:
        account = self._entitlement(pool)
        if account.claimable == 0:
            raise OverQuota(f"entitlement {pool} has all the hosts that its quota allows")
        account.hosts_used += 1
        self.transfers.gained[pool] += 1

    def _refund(self, pool: str) -> None:
        self._entitlement(pool).hosts_used -= 1
        self.transfers.gained[pool] -= 1

    def _lend(self, host: Ownership, borrower: str) -> None:
        if host.kept_until > self._now:
            raise DoesNotFit(f"{host.name} was recalled a moment ago")
        self._charge(borrower)
        host.lent_to = borrower
        self.transfers.loans_begun[host.name] = (host.owner, borrower)
        message = f"{host.owner or 'the free pool'} lent {host.name} to {borrower}"
        self.transfers.events += loan_events("loan.began", message, host, borrower)

    def _end_loan(self, host: Ownership, borrower: str) -> None:
        self._refund(borrower)
        host.lent_to = None
        self.transfers.loans_ended.append(host.name)
        self._require_setup(host)
        if host.owner:
            self.signal_offers(host.owner)
        message = f"{borrower} gave {host.name} back to {host.owner or 'the free pool'}"
        self.transfers.events += loan_events("loan.ended", message, host, borrower)

    def _require_setup(self, host: Ownership) -> None:
        """Marks the host as not ready if it has to be set up, and has its profile switched."""
        pool, target = host.pool, self._profile_of(host.profile_pool)
        if pool or host.kind == "inventory":
            host.huge_pages = target.huge_pages
        if host.kind == "inventory":
            host.profile, host.profile_version = target.profile, target.version
            return
        # When a host is lent or returned, the previous pool's logs and images must be removed.
        must_clear = (
            pool is not None
            and host.last_user not in (None, pool)
            and (target.borrows or self._profile_of(str(host.last_user)).borrows)
        )
        host.ready = pool is None or (host.has(target) and not must_clear)
        if pool and host.ready:
            host.last_user = pool
        if must_clear or not host.has(target):
            self.transfers.signals.add((names.PROFILE_ROLLOUT, host.profile_pool))


def loan_events(
    kind: str, message: str, host: Ownership, borrower: str, author: str = "opentwine"
) -> list[Event]:
    """One event for each party to a loan, since a team sees only its own.

    The second is marked, so that those who see every team's events are shown only the first.
    """
    parties = filter(None, (host.owner, borrower))
    return [
        Event(kind, message, author, party, host=host.name, data={"copy": True} if at else {})
        for at, party in enumerate(parties)
    ]
