"""The database's tables. Importing this package registers all of them with SQLModel."""

from . import (
    control,
    elastic,
    fleet,
    host_counts,
    jobs,
    keys,
    maintenance,
    notifications,
    pools,
    recovery,
    regions,
    shards,
    sign_in,
    stores,
    volumes,
)

__all__ = [
    "control",
    "elastic",
    "fleet",
    "host_counts",
    "jobs",
    "keys",
    "maintenance",
    "notifications",
    "pools",
    "recovery",
    "regions",
    "shards",
    "sign_in",
    "stores",
    "volumes",
]
