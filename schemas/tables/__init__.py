"""The database's tables. Importing this package registers all of them with SQLModel."""

from . import control, elastic, fleet, jobs, maintenance, pools, regions, shards

__all__ = ["control", "elastic", "fleet", "jobs", "maintenance", "pools", "regions", "shards"]
