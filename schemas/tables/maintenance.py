"""Maintenances. `planning/maintenance/model.py` explains the fields."""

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
    spec: dict[str, Any] = c.mapping()
    drain: bool = c.flag()
    author: str = c.words()
    created_at: float = c.real()
    starts_at: float = c.real()
    deadline: float | None = c.optional(Double)
    duration: float | None = c.optional(Double)
    state: str = c.words("scheduled")
    reason: str = c.words()
    needs_person: bool = c.flag()
    domain: str | None = c.optional()
    failures: int = c.number()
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
    remaining: int = c.number()
    tries: int = c.number()
    worked: bool = c.flag()
    awaited: list[str] = c.array()
    blocked: bool = c.flag()
