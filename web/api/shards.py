"""Shards."""

from fastapi import APIRouter

from ...schemas.messages.shards import MoveTo, MoveView, ShardView
from ...schemas.views.common import DEFAULT_PAGE
from ...store.directory import shards
from ...store.views import shards as views
from .common import PAGED, AfterName, Limit, NamePath, SessionDep

router = APIRouter(tags=["shards"])


@router.get("/shards", responses=PAGED)
async def list_shards(
    session: SessionDep, after: AfterName = None, limit: Limit = DEFAULT_PAGE
) -> list[ShardView]:
    return await session.page(views.list_shards, after=after, limit=limit)


@router.post("/entitlements/{entitlement}/move")
async def move_entitlement(session: SessionDep, entitlement: NamePath, body: MoveTo) -> MoveView:
    """Starts `ShardMigration`. No task restarts."""
    await session.change(shards.move, entitlement, body.shard)
    return await session.read(views.latest_move, entitlement)


@router.get("/entitlements/{entitlement}/move")
async def latest_move(session: SessionDep, entitlement: NamePath) -> MoveView:
    return await session.read(views.latest_move, entitlement)
