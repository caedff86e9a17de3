"""Volumes. A move, a backup or a restore returns once it is recorded, and then goes on."""

from typing import Annotated

from fastapi import APIRouter, Query

from ...activities import volume_commands
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.volumes import (
    BackUp,
    BackupView,
    MoveVolume,
    RestoreVolume,
    VolumeView,
    WorkView,
)
from ...store.views import volumes
from .common import PAGED, AfterName, AfterNumber, IdPath, Limit, NamePath, SessionDep

router = APIRouter(tags=["volumes"])


@router.get("/volumes", responses=PAGED)
async def list_volumes(
    session: SessionDep,
    job: str | None = None,
    host: str | None = None,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[VolumeView]:
    return await session.page(volumes.list_volumes, job=job, host=host, after=after, limit=limit)


@router.get("/jobs/{job}/backups", responses=PAGED)
async def list_backups(
    session: SessionDep,
    job: NamePath,
    task: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    after: AfterNumber = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[BackupView]:
    """Newest first."""
    return await session.page(volumes.list_backups, job, index=task, after=after, limit=limit)


@router.post("/jobs/{job}/volumes/move")
async def move_volumes(session: SessionDep, job: NamePath, body: MoveVolume) -> WorkView:
    """Moves a task to another host, with its data."""
    ids = await session.change(volume_commands.move, job, body.task, body.to)
    return (await session.read(volumes.work_on, job, ids))[0]


@router.post("/jobs/{job}/volumes/backup")
async def back_up_volumes(
    session: SessionDep, job: NamePath, body: BackUp | None = None
) -> list[WorkView]:
    settings, task = session.services.settings, body.task if body else None
    ids = await session.change(volume_commands.back_up, settings, job, task)
    return await session.read(volumes.work_on, job, ids)


@router.post("/jobs/{job}/volumes/restore")
async def restore_volumes(session: SessionDep, job: NamePath, body: RestoreVolume) -> WorkView:
    """Restarts a task on a backup. What it replaces is kept until the task is healthy."""
    ids = await session.change(volume_commands.restore, job, body.task, body.backup)
    return (await session.read(volumes.work_on, job, ids))[0]


@router.get("/jobs/{job}/volumes/work/{work}")
async def volume_work(session: SessionDep, job: NamePath, work: IdPath) -> WorkView:
    return (await session.read(volumes.work_on, job, [work]))[0]
