"""The event log."""

from fastapi import Response

from ...store.views.events import list_events, without_page
from .visit import PAGE_SIZE, After, VisitDep, page_router

router = page_router()


@router.get("/events")
async def event_log(
    visit: VisitDep,
    text: str = "",
    kind: str = "",
    job: str = "",
    host: str = "",
    entitlement: str = "",
    after: After = None,
) -> Response:
    # A search with few matches reads the whole log, so live refreshes use a cached result.
    found = await visit.listing(
        list_events,
        text=text.strip() or None,
        kind=kind.strip() or None,
        job=job.strip() or None,
        host=host.strip() or None,
        entitlement=entitlement.strip() or None,
        after=after,
        limit=PAGE_SIZE,
    )
    gone = await visit.read(without_page, found.value.items if found.value else [])
    return visit.show("events", events=found, gone=gone)
