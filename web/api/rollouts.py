"""Following rollouts."""

from fastapi import APIRouter

from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.jobs import RolloutView
from ...store.views import rollouts
from .common import PAGED, AfterNumber, IdPath, Limit, SessionDep

router = APIRouter(prefix="/rollouts", tags=["rollouts"])


@router.get("", responses=PAGED)
async def list_rollouts(
    session: SessionDep,
    job: str | None = None,
    under_way: bool = False,
    after: AfterNumber = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[RolloutView]:
    """Newest first."""
    return await session.page(
        rollouts.list_rollouts, job=job, under_way=under_way, after=after, limit=limit
    )


@router.get("/{rollout}")
async def get_rollout(session: SessionDep, rollout: IdPath) -> RolloutView:
    return await session.read(rollouts.get_rollout, rollout)
