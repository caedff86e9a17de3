"""The database's tables. Importing this package registers all of them with SQLModel."""

from . import control, fleet, jobs, maintenance

__all__ = ["control", "fleet", "jobs", "maintenance"]
