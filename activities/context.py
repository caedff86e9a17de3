"""What the control plane's activities share."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ..schemas.errors import Refusal, Unavailable
from ..schemas.settings import Settings
from ..store.broker.fleet_cache import FleetCache
from ..store.db import Database
from ..store.db.notifications import Notifications
from .live import Brokers
from .temporals import Temporals

Result = TypeVar("Result")

# More threads would only wait for the GIL while they hold locks in PostgreSQL.
_THREADS = 6


@dataclass
class Control:
    settings: Settings
    database: Database
    temporal: Client
    notifications: Notifications
    fleet: FleetCache = field(default_factory=FleetCache)
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(_THREADS))

    @cached_property
    def brokers(self) -> Brokers:
        return Brokers(self.settings, self.database, self.notifications)

    @cached_property
    def temporals(self) -> Temporals:
        return Temporals(self.settings, self.temporal)

    async def in_thread(self, work: Callable[..., Result], *arguments: Any) -> Result:
        loop = asyncio.get_running_loop()
        return await with_heartbeats(loop.run_in_executor(self.threads, partial(work, *arguments)))


async def with_heartbeats(work: Awaitable[Result]) -> Result:
    """Sends heartbeats, so that Temporal notices a dead process. A `Refusal` is not retried."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=1))[0]:
            # A local activity needs none, since its workflow task would time out.
            if not activity.info().is_local:
                activity.heartbeat()
        return task.result()
    except Unavailable as error:
        raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
    except Refusal as refusal:
        raise ApplicationError(
            str(refusal),
            type=refusal.code,
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        ) from None
    finally:
        task.cancel()
