"""Other regions, and rollouts through them."""

from typing import Any

from sqlalchemy import Double, Index, text
from sqlmodel import SQLModel

from . import columns as c


class Peer(SQLModel, table=True):
    __tablename__ = "peers"

    name: str = c.key()
    url: str = c.required()
    sealed_token: str = c.required()
    # PEM. Empty: the system's authorities.
    authority: str = c.words()
    author: str = c.words()
    created_at: float = c.time_of_insert()


class GlobalRollout(SQLModel, table=True):
    __tablename__ = "global_rollouts"
    __table_args__ = (
        Index("global_rollouts_by_job", "job", "id"),
        Index(
            "global_rollouts_open", "job", unique=True, postgresql_where=text("ended_at IS NULL")
        ),
    )

    id: int = c.serial_key()
    job: str = c.required()
    entitlement: str = c.required()
    spec: dict[str, Any] = c.mapping()
    author: str = c.words()
    by_admin: bool = c.flag()
    # Lets a region tell a repeated request from a new one.
    nonce: str = c.words()
    # A `schemas.messages.regions.GlobalProgress`.
    journey: dict[str, Any] = c.mapping()
    started_at: float = c.time_of_insert()
    ended_at: float | None = c.optional(Double)
