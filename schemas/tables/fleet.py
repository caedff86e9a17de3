"""Hosts, their owners and their unavailability."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer, text
from sqlmodel import Field, SQLModel

from . import columns as c

TRANSACTION_ID = "pg_current_xact_id()::text::bigint"


class Host(SQLModel, table=True):
    __tablename__ = "hosts"
    __table_args__ = (
        Index("hosts_by_change", "changed"),
        Index("hosts_by_place", "datacenter", "power_domain", "rack"),
        Index("hosts_by_owner", "owner", postgresql_where=text("owner IS NOT NULL")),
        Index("hosts_by_borrower", "lent_to", postgresql_where=text("lent_to IS NOT NULL")),
        Index("hosts_not_healthy", "state", postgresql_where=text("state != 'healthy'")),
        Index("hosts_kept", "kept_until", postgresql_where=text("owner IS NULL")),
        Index("hosts_set_up", "owner", postgresql_where=text("profile_version != 0")),
    )

    name: str = c.key()
    kind: str = c.words("real")
    address: str = c.words()
    region: str = c.words()
    datacenter: str = c.words()
    power_domain: str = c.words()
    rack: str = c.words()
    type: str = c.words()
    labels: dict[str, str] = c.mapping()
    cpu: int = c.number()
    memory: int = c.number()
    disk: int = c.number()
    gpus: int = c.number()
    gpu_model: str = c.words()
    idle_watts: float | None = c.optional(Double)
    peak_watts: float | None = c.optional(Double)
    drivers: list[str] = c.array()
    # Those of `schemas.features` that its agent reported.
    features: list[str] = c.array()
    actions: list[str] = c.array()
    agent_id: str | None = c.optional()
    agent_version: str = c.words()
    # `planning/inventory.py` explains these three.
    imported: list[str] = c.array()
    reported: dict[str, Any] = c.mapping()
    lost_labels: list[str] = c.array()

    # expected (imported; its agent has not checked in), healthy, suspect, lost or retired.
    state: str = c.words("expected")
    state_since: float = c.time_of_insert()
    # An operator has confirmed that nothing runs there. Ends when the agent checks in.
    fenced: bool = c.flag()
    # Why the host is cordoned, or empty if it is not. See `planning.hosts.why_closed`.
    closed: str = c.words()

    # An entitlement that does not `share`. None: the free pool.
    owner: str | None = c.optional()
    lent_to: str | None = c.optional()
    # Kept by its owner, idle, and on offer to borrowers.
    offered: bool = c.flag()
    # The profile that was last verified here.
    profile: str | None = c.optional()
    profile_version: int = c.number()
    # The bytes of `memory` that the profile takes for huge pages.
    huge_pages: int = c.number()
    # False from when it joins a pool until it is set up for that pool.
    ready: bool = c.flag(True)
    # The pool whose logs and images may be there.
    last_user: str | None = c.optional()
    # Since when it has had no tenant. None while it has one, or if it never had.
    idle_since: float | None = c.optional(Double)
    # It was recalled, and is not lent again before then.
    kept_until: float = c.real()

    # Sums over `placements`. They exceed the size of a host that has shrunk.
    # `gpus_used` has one entry per GPU, and keeps those of missing GPUs that are still booked.
    cpu_used: int = c.number()
    memory_used: int = c.number()
    disk_used: int = c.number()
    gpus_used: list[int] = c.array(Integer)
    tenants: int = c.number()

    # The id of the last transaction to write this row, set by a trigger. Caches follow it.
    changed: int = Field(
        default=None, sa_type=BigInteger, sa_column_kwargs={"server_default": text(TRANSACTION_ID)}
    )


class Beat(SQLModel, table=True):
    """A host's last check-in. `store/broker/brokers.py` says how later heartbeats are known."""

    __tablename__ = "beats"
    __table_args__ = (
        Index("beats_by_broker", "broker"),
        Index("beats_ahead", "ahead_at", postgresql_where=text("ahead_at IS NOT NULL")),
    )

    host: str = c.key()
    # None once the host is late, or its broker has died.
    broker: str | None = c.optional()
    seen_at: float = c.real()
    # Silence before this time does not count, because the host's broker was down.
    excused_until: float = c.real()
    boot_id: str = c.words()
    profile_fault: str = c.words()
    # When it last reported a command that the database has no record of.
    ahead_at: float | None = c.optional(Double)


class Broker(SQLModel, table=True):
    """A broker's lease."""

    __tablename__ = "brokers"

    id: str = c.key()
    # Empty for the broker in a server.
    url: str = c.words()
    datacenter: str = c.words()
    renewals: int = c.number()
    renewed_at: float = c.real()
    # It has heard every one of its hosts since then.
    heard_since: float = c.real()
    # Once it has stopped renewing: when one of its hosts last checked in elsewhere.
    last_left_at: float = c.real()


class Listening(SQLModel, table=True):
    """One row: since when servers have taken heartbeats without a gap, and the failover brake."""

    __tablename__ = "listening"

    id: int = c.key(Integer)
    since: float = c.real()
    until: float = c.real()
    brake: str = c.words()
    # The brake does not apply to hosts that fell silent before this.
    released_at: float = c.real()


class DrainRequest(SQLModel, table=True):
    """A request to keep a host free of tasks. `planning/records.py` explains the fields."""

    __tablename__ = "drain_requests"
    __table_args__ = (
        Index(
            "drain_requests_open",
            "host",
            "owner",
            unique=True,
            postgresql_where=text("phase != 'ended'"),
        ),
        Index("drain_requests_by_owner", "owner", "phase"),
    )

    id: int = c.serial_key()
    host: str = c.required()
    owner: str = c.required()
    cause: str = c.required()
    impact: str = c.words("runtime_state")
    phase: str = c.words("notice")
    action: str | None = c.optional()
    starts_at: float = c.time_of_insert()
    ends_at: float | None = c.optional(Double)
    deadline: float | None = c.optional(Double)
    note: str = c.words()
    workflow: str = c.words()
    stops_allowed: bool = c.flag(True)
    began_at: float = c.real()
    retries: int = c.number()
    retry_at: float = c.real()


class Entitlement(SQLModel, table=True):
    __tablename__ = "entitlements"

    name: str = c.key()
    spec: dict[str, Any] = c.mapping()
    # Whose hosts it runs on: its own name, or the one that it shares.
    pool: str = c.required()
    # None until a scheduler is there to take it.
    shard: str | None = c.optional()
    shard_epoch: int = c.number()
    # The database that keeps its jobs and secrets: a shard's name, or empty for the region's.
    store: str = c.words()
    # Set while `ShardMigration` takes them to another database. They are frozen meanwhile.
    moving_from: str | None = c.optional()
    moving_to: str | None = c.optional()
    # Its team may read nothing from before then, since an earlier team may have had the name.
    created_at: float = c.time_of_insert()
    hosts_used: int = c.number()
    cpu_used: int = c.number()
    memory_used: int = c.number()


class Profile(SQLModel, table=True):
    __tablename__ = "profiles"

    name: str = c.key()
    version: int = c.number(1)
    spec: dict[str, Any] = c.mapping()
