"""Entitlements and profiles."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from ..base import Message, Spec
from ..units import Duration


class EntitlementView(Message):
    """`cpu_used` is in thousandths of a core, `memory_used` in bytes."""

    name: str
    # The entitlement whose hosts it runs on: itself, or the one named in `share`.
    pool: str
    profile: str | None
    opportunistic: bool
    # The quota from its document. A missing limit does not apply.
    quota: dict[str, Any]
    hosts_used: int
    cpu_used: int
    memory_used: int
    jobs: int
    shard: str | None


class LoanView(Message):
    id: int
    host: str
    # None: the free pool.
    lender: str | None
    borrower: str
    state: Literal["lent", "recalled", "ended"]
    started_at: datetime
    ended_at: datetime | None
    recalled_at: datetime | None
    deadline: datetime | None
    # Why it was recalled.
    reason: str


class HostHours(Message):
    """Totals since the entitlement was created. `held` is all hosts that counted against quota."""

    held: float = 0
    lent: float = 0
    borrowed: float = 0


class Recall(Spec):
    deadline: Duration | None = Field(default=None, description="Default: `recall_deadline`.")
    keep_for: Duration = Field(default=600.0, description="Until the hosts may be lent again.")


class Recalled(Message):
    entitlement: str
    # The hosts that this request recalled. Hosts already being recalled are left out.
    hosts: list[str]


class Retried(Message):
    profile: str
    # The hosts on which the profile had failed.
    hosts: list[str]


class EntitlementStatus(EntitlementView):
    # `offered` and `lent` count its own hosts: those idle and available to borrow, and those on
    # loan.
    hosts_offered: int
    hosts_lent: int
    hosts_borrowed: int
    jobs_waiting: int
    # The progress of the switch to its profile. Empty once every host has the profile.
    switching: str = ""
    host_hours: HostHours = Field(default_factory=HostHours)
    # The most recent loans.
    loans: list[LoanView] = Field(default_factory=list)
    spec: dict[str, Any]


class ProfileView(Message):
    name: str
    version: int
    entitlements: list[str]
    spec: dict[str, Any]


class ProfileStatus(ProfileView):
    # Hosts that have it, and those among them that have an earlier version.
    hosts: int
    hosts_outdated: int
    # For each host on which the current version failed, the reason.
    failures: dict[str, str] = Field(default_factory=dict)
    # Why the profile is no longer being applied to more hosts.
    halted: str = ""
