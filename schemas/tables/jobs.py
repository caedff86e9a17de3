"""Jobs and their tasks. `planning/records.py` explains the fields that the gate works on."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer, text
from sqlmodel import SQLModel

from . import columns as c


class Job(SQLModel, table=True):
    """Whoever changes a job or its tasks, operations or placements locks this row first."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index("jobs_by_entitlement", "entitlement", "name"),
        Index("jobs_by_reference", "refers_to", postgresql_using="gin"),
        Index("jobs_waiting", "waiting_since", postgresql_where=text("waiting_since IS NOT NULL")),
        Index("jobs_of_type_system", "entitlement", postgresql_where=text("type = 'system'")),
        Index(
            "jobs_by_backup_deadline",
            "backup_deadline",
            postgresql_where=text("backup_deadline IS NOT NULL"),
        ),
        Index("jobs_with_backup_fault", "name", postgresql_where=text("backup_fault != ''")),
    )

    name: str = c.key()
    entitlement: str = c.required()
    type: str = c.words("service")
    revision: int = c.number()
    stable_revision: int | None = c.optional(BigInteger)
    rollout_id: int | None = c.optional(BigInteger)
    queued_id: int | None = c.optional(BigInteger)
    count: int = c.number()
    goal: str = c.words("run")
    paused: bool = c.flag()
    delete_volumes: bool = c.flag()
    gone: bool = c.flag()
    generation: int = c.number()
    settled_generation: int = c.number()
    restart_before: int = c.number()
    operations_made: int = c.number()
    sequence: int = c.number()
    offer: dict[str, Any] | None = c.optional_mapping()
    gate_reason: str = c.words()
    controller_fault: str = c.words()
    backup_fault: str = c.words()
    backup_deadline: float | None = c.optional(Double)
    waiting: str = c.words()
    waiting_since: float | None = c.optional(Double)
    refers_to: list[str] = c.array()
    watches: list[str] = c.array()
    # The version of its endpoints when the jobs that watch it were last signalled.
    endpoints_told: str = c.words()
    created_at: float = c.time_of_insert()


class Watch(SQLModel, table=True):
    """`Job.watches`, in the region's store, where the watched job can find it from any other."""

    __tablename__ = "watches"

    watched: str = c.key()
    client: str = c.key()


class Revision(SQLModel, table=True):
    __tablename__ = "revisions"
    __table_args__ = (
        Index("revisions_autoscaled", "job", "number", postgresql_where=text("spec ? 'autoscale'")),
        Index("revisions_aliased", "job", "number", postgresql_where=text("spec ? 'aliases'")),
        Index("revisions_scheduled", "job", "number", postgresql_where=text("spec ? 'schedule'")),
    )

    job: str = c.key()
    number: int = c.key(BigInteger)
    spec: dict[str, Any] = c.mapping()
    task_version: int = c.number()
    image_digest: str | None = c.optional()
    other_digests: dict[str, str] = c.mapping()
    secret_versions: dict[str, int] = c.mapping()
    renewed_by: int | None = c.optional(BigInteger)
    author: str = c.words()
    note: str = c.words()
    created_at: float = c.time_of_insert()


class Rollout(SQLModel, table=True):
    __tablename__ = "rollouts"
    __table_args__ = (
        Index("rollouts_by_job", "job", "id"),
        Index("rollouts_open", "started_at", postgresql_where=text("ended_at IS NULL")),
    )

    id: int = c.serial_key()
    job: str = c.required()
    revision: int = c.number()
    workflow_id: str = c.required()
    author: str = c.words()
    state: str = c.words("running")
    promoted: bool = c.flag()
    is_revert: bool = c.flag()
    fallback_revision: int | None = c.optional(BigInteger)
    reverted_by: int | None = c.optional(BigInteger)
    reason: str = c.words()
    failed_task: int | None = c.optional(Integer)
    updated: int = c.number()
    warning: str = c.words()
    started_at: float = c.time_of_insert()
    ended_at: float | None = c.optional(Double)


class Receipt(SQLModel, table=True):
    """The result of submitting a `JobRollout`'s input, kept so that a retry gets the same one."""

    __tablename__ = "submissions"
    __table_args__ = (Index("submissions_by_workflow", "workflow_id"),)

    request_id: str = c.key()
    workflow_id: str = c.required()
    result: dict[str, Any] = c.mapping()
    created_at: float = c.time_of_insert()


class Task(SQLModel, table=True):
    __tablename__ = "tasks"

    job: str = c.key()
    index: int = c.key(Integer)
    revision: int = c.number()
    role: str = c.words("regular")
    host: str | None = c.optional()
    home: str | None = c.optional()
    generation: int = c.number()
    sent_at: float = c.real()
    attached: bool = c.flag()
    serving: bool = c.flag()
    has_run: bool = c.flag()
    restarts_told: int = c.number()
    replacement: bool = c.flag()
    joining: bool = c.flag()
    inputs: str = c.words()
    reloaded: int = c.number()
    unlisted_at: float | None = c.optional(Double)
    address: str = c.words()
    host_error: str = c.words()
    refused_since: float | None = c.optional(Double)
    place: dict[str, Any] | None = c.optional_mapping()
    outcome: str | None = c.optional()
    failures: int = c.number()
    not_before: float = c.real()
    request: dict[str, Any] | None = c.optional_mapping()
    choices: dict[str, str] = c.mapping()


class Attempt(SQLModel, table=True):
    """Inserted by the gate; from then on written by heartbeats, and by failover."""

    __tablename__ = "attempts"
    __table_args__ = (
        Index("attempts_live_by_host", "host", postgresql_where=text("state != 'exited'")),
        Index(
            "attempts_crashing",
            "job",
            postgresql_where=text("short_runs >= 2 AND state != 'exited'"),
        ),
        Index("attempts_exited", "changed_at", postgresql_where=text("state = 'exited'")),
    )

    job: str = c.key()
    index: int = c.key(Integer)
    generation: int = c.key(BigInteger)
    host: str = c.required()
    revision: int = c.number()
    ports: dict[str, int] = c.mapping()
    gpus: list[int] = c.array(Integer)
    state: str = c.words("preparing")
    serial: int = c.number()
    healthy: bool = c.flag()
    pid: int | None = c.optional(Integer)
    restarts: int = c.number()
    exit_code: int | None = c.optional(Integer)
    reason: str = c.words()
    ports_in_use: list[str] = c.array()
    started_at: float | None = c.optional(Double)
    run_started_at: float | None = c.optional(Double)
    last_run_seconds: float | None = c.optional(Double)
    short_runs: int = c.number()
    cannot_start: bool = c.flag()
    parts: list[dict[str, Any]] | None = c.optional_mapping()
    received: dict[str, str] = c.mapping()
    loaded: dict[str, str] = c.mapping()
    reload_error: str = c.words()
    changed_at: float = c.real()
    created_at: float = c.time_of_insert()


class Operation(SQLModel, table=True):
    __tablename__ = "operations"
    __table_args__ = (Index("operations_by_slot", "job", "index"),)

    job: str = c.key()
    number: int = c.key(BigInteger)
    index: int = c.required(Integer)
    kind: str = c.required()
    cause: str = c.required()
    revision: int = c.number()
    created_at: float = c.real()
    state: str = c.words("pending")
    from_host: str | None = c.optional()
    to_host: str | None = c.optional()
    only_host: str | None = c.optional()
    drain: int | None = c.optional(BigInteger)
    deadline: float | None = c.optional(Double)
    gated: bool = c.flag(True)
    leave: bool = c.flag()
    discard: bool = c.flag()
    keeps_data: bool = c.flag()
    start_first: bool = c.flag()
    surge_index: int | None = c.optional(Integer)
    no_room: str = c.words()
    fallback: bool = c.flag()
    fetched: bool = c.flag()
    fetch_error: str = c.words()
    failing_since: float | None = c.optional(Double)
    retry_at: float = c.real()
    why: str = c.words()
    blocked: str = c.words()
    reason: str = c.words()
    ready_since: int | None = c.optional(BigInteger)
    overridden: bool = c.flag()
    forced: bool = c.flag()
    approved_at: float | None = c.optional(Double)
    outcome: str | None = c.optional()
    ended_at: float | None = c.optional(Double)


class Placement(SQLModel, table=True):
    """What a slot has taken on a host."""

    __tablename__ = "placements"
    __table_args__ = (
        Index("placements_by_host", "host"),
        Index(
            "placements_by_port",
            "taken_ports",
            postgresql_using="gin",
            postgresql_where=text("taken_ports != '{}'"),
        ),
    )

    job: str = c.key()
    index: int = c.key(Integer)
    host: str = c.key()
    entitlement: str = c.required()
    shape: str = c.words()
    cpu: int = c.number()
    memory: int = c.number()
    disk: int = c.number()
    gpus: list[int] = c.array(Integer)
    gpu_shares: list[int] = c.array(Integer)
    ports: dict[str, int] = c.mapping()
    taken_ports: list[int] = c.array(Integer)
    volume_id: int = c.number()
    tenant: bool = c.flag(True)
    charged: bool = c.flag(True)
    cleared_for: list[int] = c.array(BigInteger)


class PendingCleanup(SQLModel, table=True):
    """What a slot has left on a host, until the host confirms that it is gone."""

    __tablename__ = "cleanups"
    __table_args__ = (Index("cleanups_by_host", "host"),)

    job: str = c.key()
    index: int = c.key(Integer)
    generation: int = c.key(BigInteger)
    host: str = c.key()
    delete_volume: int | None = c.optional(BigInteger)
    may_run: bool = c.flag()
    only_if_unused: bool = c.flag()
    sent_at: float = c.real()


class WholeRequest(SQLModel, table=True):
    """A job's latest TaskControl request, kept only when it was too long to send whole."""

    __tablename__ = "whole_requests"

    job: str = c.key()
    sequence: int = c.number()
    body: str = c.words()
