"""Entitlements and profiles."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from ..base import Message, Spec
from ..units import Duration


class EntitlementView(Message):
    """`cpu_used` is in thousandths of a core, `memory_used` in bytes."""

    name: str
    # Whose hosts it runs on: its own name, or the one that it shares.
    pool: str
    profile: str | None
    opportunistic: bool
    # As its document has it. A limit that is missing does not apply.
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
    """Since the entitlement was made. `held` has every host that counted in its quota."""

    held: float = 0
    lent: float = 0
    borrowed: float = 0


class Recall(Spec):
    deadline: Duration | None = Field(default=None, description="Default: `recall_deadline`.")
    keep_for: Duration = Field(default=600.0, description="Until the hosts may be lent again.")


class Recalled(Message):
    entitlement: str
    # Those that were lent and not recalled already.
    hosts: list[str]


class Retried(Message):
    profile: str
    # Where it had failed.
    hosts: list[str]


class EntitlementStatus(EntitlementView):
    # Of its own hosts, those that are idle and on offer, and those that others have.
    hosts_offered: int
    hosts_lent: int
    hosts_borrowed: int
    jobs_waiting: int
    # How far the switch to its profile has come. Empty once every host has it.
    switching: str = ""
    host_hours: HostHours = Field(default_factory=HostHours)
    # The latest ones.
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
    # Host to why the profile, as it is now, did not hold there.
    failures: dict[str, str] = Field(default_factory=dict)
    # Why it is tried on no further host.
    halted: str = ""
