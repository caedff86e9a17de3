"""The event log."""

from typing import Annotated

from fastapi import APIRouter, Query

from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.events import EventView
from ...store.views import events
from .common import PAGED, AfterNumber, Limit, SessionDep

router = APIRouter(prefix="/events", tags=["events"])


@router.get("", responses=PAGED)
async def list_events(
    session: SessionDep,
    job: str | None = None,
    host: str | None = None,
    entitlement: str | None = None,
    kind: Annotated[str | None, Query(description="Such as `rollout` or `job.scaled`.")] = None,
    text: Annotated[str | None, Query(description="Part of the message or the author.")] = None,
    oldest_first: bool = False,
    after: AfterNumber = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[EventView]:
    """Newest first. To follow the log, ask for `oldest_first` after an event's id."""
    return await session.page(
        events.list_events,
        job=job,
        host=host,
        entitlement=entitlement,
        kind=kind,
        text=text,
        oldest_first=oldest_first,
        after=after,
        limit=limit,
    )
