"""Deletes what a database no longer needs, in short transactions."""

import asyncio

from ..schemas.settings import Settings
from ..store.db import Database, retention
from ..store.shard import history


async def prune(store: Database, settings: Settings) -> None:
    """Old attempts go first, since they keep their revisions, which keep values of secrets."""
    while await store.call(retention.prune, settings):
        await asyncio.sleep(0.2)
    for job in await store.call(history.jobs_to_prune, settings):
        await store.call(history.prune_job, settings, job)
    for entitlement in await store.call(history.entitlements_to_prune, settings):
        await store.call(history.prune_secrets, settings, entitlement)
