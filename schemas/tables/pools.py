"""Profile switches, loans, and the time for which entitlements have had hosts."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, text
from sqlmodel import SQLModel

from . import columns as c


class HostSetup(SQLModel, table=True):
    """The latest `ApplyProfile` for a host. Written under the host's lock."""

    __tablename__ = "host_setups"
    __table_args__ = (Index("host_setups_by_profile", "profile", "version"),)

    host: str = c.key()
    generation: int = c.number()
    profile: str | None = c.optional()
    version: int = c.number()
    clear: bool = c.flag()
    # asked, verified, failed or void.
    state: str = c.words("asked")
    detail: str = c.words()
    # Calls that went unanswered while the host was sending heartbeats.
    silences: int = c.number()
    # The host may have a profile's kernel arguments, so its next switch may reboot it.
    has_kernel_args: bool = c.flag()
    # Until then, missing heartbeats are put down to that reboot.
    quiet_until: float = c.real()
    private: bool = c.flag()


class ProfileSwitch(SQLModel, table=True):
    """A host that a `HostProfileSwitch` is working on."""

    __tablename__ = "profile_switches"
    __table_args__ = (Index("profile_switches_by_batch", "batch"),)

    host: str = c.key()
    batch: str = c.required()
    pool: str = c.required()


class ProfileFailure(SQLModel, table=True):
    """This version of a profile failed on a host. It is not tried there again."""

    __tablename__ = "profile_failures"

    # Empty for the host's own values.
    profile: str = c.key()
    host: str = c.key()
    version: int = c.number()
    detail: str = c.words()
    # The drain request that quarantines the host, if one does. Ending it resets the failure.
    quarantine: int | None = c.optional(BigInteger)
    # This failure halted the profile.
    halts: bool = c.flag()
    at: float = c.time_of_insert()


class Loan(SQLModel, table=True):
    __tablename__ = "loans"
    __table_args__ = (
        Index("loans_open", "host", unique=True, postgresql_where=text("ended_at IS NULL")),
        Index("loans_by_lender", "lender", "id"),
        Index("loans_by_borrower", "borrower", "id"),
        Index("loans_by_drain", "drain", postgresql_where=text("drain IS NOT NULL")),
        Index("loans_by_handoff", "handoff"),
    )

    id: int = c.serial_key()
    host: str = c.required()
    # None: the free pool.
    lender: str | None = c.optional()
    borrower: str = c.required()
    started_at: float = c.real()
    ended_at: float | None = c.optional(Double)
    recalled_at: float | None = c.optional(Double)
    deadline: float | None = c.optional(Double)
    reason: str = c.words()
    # The recall's drain request, until the host is back.
    drain: int | None = c.optional(BigInteger)
    # How long it is then kept from borrowers. None: the setting `owners_turn`.
    keep_for: float | None = c.optional(Double)
    # The room that waiting jobs count on: job to [cpu, memory, disk].
    promised: dict[str, Any] = c.mapping()
    # The key of the `ElasticHandoff` that follows it.
    handoff: str = c.words()


class HostTime(SQLModel, table=True):
    """An entitlement had used `seconds` of hosts by `as_of`, and has had `hosts` since."""

    __tablename__ = "host_time"

    entitlement: str = c.key()
    seconds: float = c.real()
    hosts: int = c.number()
    as_of: float = c.real()
    # Seconds of the loans whose rows have been deleted.
    lent: float = c.real()
    borrowed: float = c.real()
