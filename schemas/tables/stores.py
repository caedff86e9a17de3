"""What ties the region's database to those that shards have of their own."""

from sqlalchemy import BigInteger, Index, Integer, text
from sqlmodel import SQLModel

from . import columns as c


class HostShare(SQLModel, table=True):
    """What another store has on a host. `planning/shares.py` explains the fields.

    The region has a row for each shard's store that has used the host. A shard's store has one row
    for each host, with the sum of all the others.
    """

    __tablename__ = "host_shares"
    __table_args__ = (
        Index("host_shares_due", "store", postgresql_where=text("epoch != acknowledged")),
        Index("host_shares_with_strays", "host", postgresql_where=text("strays")),
    )

    host: str = c.key()
    store: str = c.key()
    # A trigger raises it whenever the region changes the host, its heartbeat or its drains.
    epoch: int = c.number()
    # The store has reported and copied the host as of this epoch.
    acknowledged: int = c.number(-1)

    cpu: int = c.number()
    memory: int = c.number()
    disk: int = c.number()
    gpu_shares: list[int] = c.array(Integer)
    ports: list[int] = c.array(Integer)
    tenants: int = c.number()
    pool: str | None = c.optional()
    placements: int = c.number()
    cleanups: bool = c.flag()
    old_tasks: bool = c.flag()
    strays: bool = c.flag()
    tenants_remain: bool = c.flag()


class JobHome(SQLModel, table=True):
    """A job that is kept in a shard's own database. Any other job is in the region's."""

    __tablename__ = "job_homes"

    name: str = c.key()
    store: str = c.required()


class ForwardedEvents(SQLModel, table=True):
    """The events that a shard's store sent last, so that it cannot send them twice."""

    __tablename__ = "forwarded_events"

    store: str = c.key()
    # Each event's time in microseconds plus its id, which a restored database may use again.
    marks: list[int] = c.array(BigInteger)
