"""Blocking reads of jobs' endpoints."""

import time
from collections.abc import Mapping

from ..schemas.messages.agent_api import Endpoints
from ..schemas.names import ENDPOINTS_CHANNEL
from ..store.shard.discovery import Askers, endpoints_of
from .context import Services


async def watch_endpoints(
    services: Services, known: Mapping[str, str], timeout: float, askers: Askers | None = None
) -> list[Endpoints]:
    """Waits until some jobs' endpoints differ from `known`, and returns those. [] on timeout.

    With `askers`, they are as those entitlements see them.
    """
    deadline = time.monotonic() + timeout
    with services.notifications.watch(ENDPOINTS_CHANNEL, known) as watch:
        while True:
            current = await services.run(endpoints_of, list(known))
            if askers is not None:
                current = [each.seen_by(askers[each.job]) for each in current]
            changed = [each for each in current if each.version != known[each.job]]
            remaining = deadline - time.monotonic()
            if changed or remaining <= 0:
                return changed
            await watch.wait(remaining)
