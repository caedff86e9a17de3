"""Where notifications go, which events they are for, and those that are on their way."""

from sqlalchemy import BigInteger, Double, Index, text
from sqlmodel import SQLModel

from . import columns as c


class Destination(SQLModel, table=True):
    __tablename__ = "destinations"

    name: str = c.key()
    sealed_url: str = c.required()
    service: str = c.words()
    author: str = c.words()
    updated_at: float = c.real()
    error: str = c.words()


class Subscription(SQLModel, table=True):
    """A `kind: notification`."""

    __tablename__ = "subscriptions"

    name: str = c.key()
    entitlement: str | None = c.optional(foreign_key="entitlements.name", ondelete="CASCADE")
    events: list[str] = c.array()
    destination: str = c.required()
    author: str = c.words()
    # Events can be committed out of the order of their ids. So `newest` is the highest id at
    # `marked_at`, and becomes `read_up_to` only once every lower one must have been committed.
    read_up_to: int = c.number()
    newest: int = c.number()
    marked_at: float = c.real()


class Delivery(SQLModel, table=True):
    """It is kept after it was sent, so that its event is not queued again."""

    __tablename__ = "deliveries"
    __table_args__ = (
        Index("deliveries_due", "destination", "due", postgresql_where=text("due IS NOT NULL")),
    )

    event: int = c.key(BigInteger)
    destination: str = c.key()
    # None once it was sent, or given up.
    due: float | None = c.optional(Double)
    tries: int = c.number()
    created_at: float = c.time_of_insert()


class Problem(SQLModel, table=True):
    """A lasting problem whose event has been recorded. Each store has those of its own jobs."""

    __tablename__ = "problems"

    kind: str = c.key()
    name: str = c.key()
