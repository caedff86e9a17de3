"""Work on volumes, and what hosts report of them."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer, text
from sqlmodel import SQLModel

from . import columns as c


class VolumeWork(SQLModel, table=True):
    """`planning/records.py` explains the fields. Whoever changes a row locks its job first.

    The rows of backups that succeeded are also the list of backups.
    """

    __tablename__ = "volume_work"
    __table_args__ = (
        Index("volume_work_by_end", "job", "ended_at"),
        Index("volume_work_open", "entitlement", postgresql_where=text("ended_at IS NULL")),
    )

    job: str = c.key()
    id: int = c.key(BigInteger)
    index: int = c.required(Integer)
    kind: str = c.required()
    entitlement: str = c.required()
    host: str = c.required()
    volume_id: int = c.number()
    started_at: float = c.real()
    phase_at: float = c.real()
    to_host: str | None = c.optional()
    author: str = c.words()
    phase: str = c.required()
    ready: bool = c.flag()
    error: str = c.words()
    ended_at: float | None = c.optional(Double)
    action: str = c.words()
    serial: int = c.number()
    action_began_at: float = c.real()
    heard_at: float = c.real()
    failures: int = c.number()
    retry_at: float = c.real()
    bytes: int = c.number()
    percent: int = c.number()
    passes: int = c.number()
    offer: dict[str, Any] | None = c.optional_mapping()
    changed_since: float | None = c.optional(Double)
    repository: str = c.words()
    snapshot: str = c.words()
    volumes: list[str] = c.array()
    consistency: str | None = c.optional()
    # What a move's destination shows its source.
    token: str = c.random_text()
    # The backup is beyond `keep`, and its row stays until restic has deleted it.
    expired: bool = c.flag()


class VolumeUse(SQLModel, table=True):
    """A volume as its host last measured it. This is the region's, like other facts of hosts."""

    __tablename__ = "volume_use"
    __table_args__ = (Index("volume_use_by_slot", "job", "index"),)

    host: str = c.key()
    job: str = c.key()
    index: int = c.key(Integer)
    volume_id: int = c.key(BigInteger)
    name: str = c.key()
    used: int = c.number()
    enforced: bool = c.flag()
    # It was larger than its `size` at that report, and an event has said so.
    too_large: bool = c.flag()
