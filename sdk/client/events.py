"""The event log."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypedDict, Unpack

from ...schemas.errors import Unavailable
from ...schemas.views.events import EventView
from .transport import Resource

_FOLLOW_PAUSE = 0.5
# Events may commit out of id order, so each poll reads the last few seconds again.
_OVERLAP = 3.0


class EventFilter(TypedDict, total=False):
    job: str | None
    host: str | None
    entitlement: str | None
    kind: str | None
    text: str | None


class Events(Resource):
    def list(
        self, *, limit: int | None = None, **filters: Unpack[EventFilter]
    ) -> Iterator[EventView]:
        """Newest first."""
        return self._api.pages(EventView, "/events", limit, **filters)

    def follow(self, *, tail: int = 0, **filters: Unpack[EventFilter]) -> Iterator[EventView]:
        """Yields the last `tail` events, then each new one, even if the control plane restarts."""
        latest = [*self.list(limit=tail + 1, **filters)]
        floor = latest[tail].id if len(latest) > tail else 0
        seen: dict[int, float] = {}
        while True:
            with suppress(Unavailable):
                asked = time.monotonic()
                for event in self._api.pages(
                    EventView, "/events", oldest_first=True, after=floor, **filters
                ):
                    if event.id not in seen:
                        seen[event.id] = time.monotonic()
                        yield event
                floor = max([floor, *(id for id, at in seen.items() if at < asked - _OVERLAP)])
                seen = {id: at for id, at in seen.items() if id > floor}
            time.sleep(_FOLLOW_PAUSE)
