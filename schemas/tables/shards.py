"""Scheduler processes, and entitlements on their way between shards."""

from sqlalchemy import Double
from sqlmodel import SQLModel

from . import columns as c


class Scheduler(SQLModel, table=True):
    """One process of a shard."""

    __tablename__ = "schedulers"

    id: str = c.key()
    shard: str = c.required()
    machine: str = c.words()
    version: str = c.words()
    seen_at: float = c.real()


class ShardMove(SQLModel, table=True):
    """An entitlement's latest move."""

    __tablename__ = "shard_moves"

    entitlement: str = c.key()
    epoch: int = c.number()
    source: str | None = c.optional()
    target: str = c.required()
    author: str = c.words()
    # Jobs whose workflow was last seen on another shard's queue.
    jobs_left: int = c.number()
    started_at: float = c.real()
    ended_at: float | None = c.optional(Double)
