"""Recovery after a restore of the database."""

from fastapi import APIRouter

from ...activities import adoption
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.recovery import Decided, RecoveryStatus, StrayChoice, StrayView
from ...store.shard import restore, strays
from ...store.views.strays import list_strays as strays_page
from .common import PAGED, AfterName, Limit, SessionDep

router = APIRouter(tags=["recovery"])


@router.get("/recovery")
async def recovery_status(session: SessionDep) -> RecoveryStatus:
    return await session.read(restore.status)


@router.post("/recovery/finish")
async def finish_recovery(session: SessionDep) -> RecoveryStatus:
    """Ends the pause, so the region acts on the database again. Strays still need a decision."""
    await session.change(restore.finish)
    return await session.read(restore.status)


@router.get("/strays", responses=PAGED)
async def list_strays(
    session: SessionDep,
    job: str | None = None,
    host: str | None = None,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[StrayView]:
    """Live tasks that the database has no record of."""
    return await session.page(strays_page, job=job, host=host, after=after, limit=limit)


@router.post("/strays/adopt")
async def adopt_strays(session: SessionDep, body: StrayChoice) -> Decided:
    """Records the strays as their jobs' tasks, without a restart."""
    return await session.change(adoption.adopt, body, session.services.settings.suspect_after)


@router.post("/strays/stop")
async def stop_strays(session: SessionDep, body: StrayChoice) -> Decided:
    """Stops the strays together, with their grace period. Their volumes stay."""
    return await session.change(strays.stop, body)
