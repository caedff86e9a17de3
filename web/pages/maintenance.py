"""Maintenances and drains: their schedule, their progress and what they wait for."""

from fastapi import Response

from ...store.views import maintenance
from ..api.common import NamePath
from .visit import PAGE_SIZE, VisitDep, page_router

router = page_router("/maintenance")


@router.get("")
async def maintenance_list(
    visit: VisitDep,
    ended: bool = False,
    waiting: bool = False,
    prefix: str = "",
    search: str = "",
    after: str | None = None,
) -> Response:
    found = await visit.read(
        maintenance.list_maintenances,
        open_only=not ended,
        prefix=prefix.strip() or None,
        search=search.strip() or None,
        waiting=waiting,
        after=after,
        limit=PAGE_SIZE,
        count=True,
    )
    return visit.show("maintenances", maintenances=found, ended=ended)


@router.get("/{name}")
async def maintenance_page(visit: VisitDep, name: NamePath) -> Response:
    status = await visit.read(maintenance.maintenance_status, name)
    return visit.show("maintenance", maintenance=status)
