"""Volumes: where each is, how full, and when it was last backed up."""

from fastapi import Response

from ...store.views.volumes import list_volumes
from .visit import PAGE_SIZE, VisitDep, page_router

router = page_router()


@router.get("/volumes")
async def volume_list(
    visit: VisitDep, job: str = "", host: str = "", after: str | None = None
) -> Response:
    found = await visit.read(
        list_volumes,
        job=job.strip() or None,
        host=host.strip() or None,
        after=after,
        limit=PAGE_SIZE,
    )
    return visit.show("volumes", volumes=found)
