"""Hosts joining an entitlement and going back to the free pool."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..planning.accounts import DoesNotFit, EntitlementAccount, OverQuota
from .database import Transaction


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

    @property
    def user(self) -> str | None:
        return self.lent_to or (None if self.offered else self.owner)

    def columns(self) -> dict[str, Any]:
        changeable = ("owner", "lent_to", "offered", "profile", "profile_version", "ready")
        return {name: getattr(self, name) for name in changeable}


class Owners:
    def __init__(self, tx: Transaction, entitlement: Callable[[str], EntitlementAccount]) -> None:
        self._tx = tx
        self._entitlement = entitlement
        self._profile_version = cache(self._read_profile_version)

    def admit(self, host: Ownership, pool: str) -> None:
        """Makes the host the pool's, if it is not already, or raises DoesNotFit."""
        if host.user == pool:
            return
        if host.owner or host.lent_to:
            raise DoesNotFit(f"{host.name} belongs to another entitlement")
        account = self._entitlement(pool)
        if account.claimable == 0:
            raise OverQuota(f"entitlement {pool} has all the hosts that its quota allows")
        account.hosts_used += 1
        host.owner = pool
        self._set_up_for(host, account.spec.profile)

    def release(self, host: Ownership) -> None:
        """The host's last tenant has gone."""
        if host.owner:
            self._entitlement(host.owner).hosts_used -= 1
            host.owner = None
            self._set_up_for(host, None)

    def _set_up_for(self, host: Ownership, profile: str | None) -> None:
        wanted = (profile, self._profile_version(profile))
        if host.kind == "inventory":
            host.profile, host.profile_version = wanted
        elif (host.profile, host.profile_version) != wanted:
            host.ready = False

    def _read_profile_version(self, profile: str | None) -> int:
        if profile is None:
            return 0
        return int(self._tx.value("SELECT version FROM profiles WHERE name = %(p)s", p=profile))
