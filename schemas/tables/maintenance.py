"""Maintenances. `planning/maintenance.py` explains the states."""

from typing import Any

from sqlalchemy import Double, Index, text
from sqlmodel import SQLModel

from . import columns as c


class Maintenance(SQLModel, table=True):
    __tablename__ = "maintenances"
    __table_args__ = (
        Index("maintenances_open", "starts_at", postgresql_where=text("ended_at IS NULL")),
    )

    name: str = c.key()
    # As it was applied. `tw maintenance extend` changes only the columns below.
    spec: dict[str, Any] = c.mapping()
    # Made by `tw host drain`: all hosts at once, until they are undrained.
    drain: bool = c.flag()
    author: str = c.words()
    created_at: float = c.real()
    starts_at: float = c.real()
    deadline: float | None = c.optional(Double)
    duration: float | None = c.optional(Double)
    # scheduled, queued, running, paused, halted, cancelling, done or cancelled.
    state: str = c.words("scheduled")
    # What it waits for, and whether only a person can end that wait.
    reason: str = c.words()
    needs_person: bool = c.flag()
    # The fault domain whose turn it is.
    domain: str | None = c.optional()
    # Hosts flagged since it began or was last resumed.
    failures: int = c.number()
    # Hosts were holding each other up, so only one drains until it is handed over.
    single_file: bool = c.flag()
    progress_at: float = c.real()
    began_at: float | None = c.optional(Double)
    ended_at: float | None = c.optional(Double)


class MaintenanceHost(SQLModel, table=True):
    __tablename__ = "maintenance_hosts"
    __table_args__ = (
        Index("maintenance_hosts_by_state", "maintenance", "state", "domain"),
        Index("maintenance_hosts_by_host", "host"),
    )

    maintenance: str = c.key()
    host: str = c.key()
    domain: str = c.words()
    state: str = c.words("waiting")
    since: float = c.real()
    reason: str = c.words()
    # How many slots were still in the way when it was last looked at.
    remaining: int = c.number()
    # Which try of the action this is, and whether the work on the host is over.
    tries: int = c.number()
    worked: bool = c.flag()
    # The tasks, as `JOB/INDEX`, that were healthy here when its drain began.
    awaited: list[str] = c.array()
