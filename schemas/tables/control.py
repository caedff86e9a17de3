"""The control plane's own records."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer, text
from sqlmodel import SQLModel

from . import columns as c


class Token(SQLModel, table=True):
    __tablename__ = "tokens"

    id: str = c.key()
    secret_hash: str = c.required()
    name: str = c.words()
    role: str = c.required()
    entitlement: str | None = c.optional()
    host: str | None = c.optional()
    # The identity provider's id of the person, if the token came from signing in.
    subject: str | None = c.optional()
    created_at: float = c.time_of_insert()
    expires_at: float | None = c.optional(Double)
    revoked_at: float | None = c.optional(Double)


class Event(SQLModel, table=True):
    """What happened, and who did it. Also the audit log."""

    __tablename__ = "events"
    __table_args__ = (
        Index("events_by_job", "job", "id"),
        Index("events_by_host", "host", "id"),
        Index("events_by_entitlement", "entitlement", "id"),
    )

    id: int = c.serial_key()
    at: float = c.time_of_insert()
    kind: str = c.required()
    message: str = c.words()
    author: str = c.words()
    entitlement: str | None = c.optional()
    job: str | None = c.optional()
    host: str | None = c.optional()
    data: dict[str, Any] = c.mapping()


class Shard(SQLModel, table=True):
    __tablename__ = "shards"

    name: str = c.key()
    seen_at: float = c.time_of_insert()
    # Workflow tasks that have failed in its processes, ever.
    task_failures: int = c.number()


class OutboxEntry(SQLModel, table=True):
    """A workflow that has work to do. `store/db/outbox.py` explains how it is signalled."""

    __tablename__ = "outbox"
    __table_args__ = (
        Index("outbox_by_due", "due"),
        Index("outbox_starved", "refused_at", postgresql_where=text("refused_at IS NOT NULL")),
    )

    kind: str = c.key()
    key: str = c.key()
    due: float = c.real()
    stamp: int = c.number()
    signalled: bool = c.flag()
    # For a job that waits for room: when the allocator last refused it, and when to try again
    # even if no host changes. See `store/shard/starved.py`.
    refused_at: float | None = c.optional(Double)
    retry_at: float | None = c.optional(Double)
    # For a large job. See `store/shard/bookmarks.py`.
    bookmark: str | None = c.optional()
    bookmark_stamp: int = c.number()
    reported: list[int] = c.array(Integer)
    # The error that the workflow's last step raised. The step is being tried again.
    fault: str = c.words()


class Secret(SQLModel, table=True):
    __tablename__ = "secrets"

    entitlement: str = c.key()
    name: str = c.key()
    version: int = c.key(BigInteger)
    sealed: str = c.required()
    author: str = c.words()
    created_at: float = c.time_of_insert()


class RelayQuestion(SQLModel, table=True):
    """Unlogged, like its answers: output passes through, and stays out of the WAL and backups."""

    __tablename__ = "relay_questions"
    __table_args__ = (Index("relay_questions_by_host", "host"), {"prefixes": ["UNLOGGED"]})

    id: str = c.key()
    host: str = c.required()
    # Emptied when the agent has collected it.
    body: str = c.words()
    wanted_at: float = c.time_of_insert()


class RelayAnswer(SQLModel, table=True):
    __tablename__ = "relay_answers"
    __table_args__ = (Index("relay_answers_by_question", "question"), {"prefixes": ["UNLOGGED"]})

    id: int = c.serial_key()
    question: str = c.required()
    body: str = c.words()
