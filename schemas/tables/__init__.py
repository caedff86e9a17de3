"""The database's tables. Importing this package registers all of them with SQLModel."""

from . import control, fleet, jobs

__all__ = ["control", "fleet", "jobs"]
