"""What is kept while a database that is older than its fleet catches up."""

from sqlalchemy import BigInteger, Double, Index, Integer, text
from sqlmodel import SQLModel

from . import columns as c


class Lineage(SQLModel, table=True):
    """One row that notes where PostgreSQL has stored it. A restored copy is stored elsewhere."""

    __tablename__ = "lineage"

    id: int = c.key(Integer)
    mark: str = c.words()


class Recovery(SQLModel, table=True):
    """While one is open, the region changes nothing on its hosts."""

    __tablename__ = "recoveries"
    __table_args__ = (Index("recoveries_open", "open", unique=True, postgresql_where=text("open")),)

    id: int = c.serial_key()
    open: bool = c.flag(True)
    reason: str = c.words()
    # False if the only evidence is an agent's report.
    certain: bool = c.flag()
    # Up to when the database knows what its hosts did. None: it knows no host.
    known_until: float | None = c.optional(Double)
    began_at: float = c.time_of_insert()


class Stray(SQLModel, table=True):
    """A live attempt that a host reports and the database has no record of."""

    __tablename__ = "strays"
    __table_args__ = (Index("strays_by_host", "host"),)

    job: str = c.key()
    index: int = c.key(Integer)
    generation: int = c.key(BigInteger)
    host: str = c.key()
    state: str = c.words()
    serial: int = c.number()
    healthy: bool = c.flag()
    pid: int | None = c.optional(Integer)
    restarts: int = c.number()
    # What its agent was told to run, as JSON, once the agent has said.
    description: str | None = c.optional()
    entitlement: str | None = c.optional()
    ports: dict[str, int] = c.mapping()
    # Found after a certain restore: discovery lists it.
    trusted: bool = c.flag()
    # Its host reported it while the region was paused. See `restores.why_job_is_blocked`.
    after_restore: bool = c.flag()
    # An operator has asked to stop it.
    doomed: bool = c.flag()
    found_at: float = c.time_of_insert()
