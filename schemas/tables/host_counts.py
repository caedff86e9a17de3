"""How many hosts each entitlement has had, for its chart."""

from sqlalchemy import BigInteger
from sqlmodel import SQLModel

from . import columns as c


class HostCount(SQLModel, table=True):
    """The count at the end of a minute. A minute without a change has no row."""

    __tablename__ = "host_counts"

    entitlement: str = c.key()
    minute: int = c.key(BigInteger)
    hosts: int = c.number()
    at: float = c.real()
