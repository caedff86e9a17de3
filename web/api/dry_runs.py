"""What a command would do. Each route is the command's own, below `/dry-run`.

They have paths of their own because an older server would ignore a parameter, and act.
"""

from fastapi import APIRouter

from ...activities import dry_runs
from ...planning import jobs as commands
from ...schemas.messages.rollout import Revert
from ...schemas.plan import DryRun
from ...schemas.views.jobs import Replace, Restart, RevertTo, Scale
from ...schemas.views.maintenance import DrainHosts
from .common import NamePath, SessionDep

router = APIRouter(prefix="/dry-run", tags=["dry runs"])


@router.post("/jobs/{job}/revert")
async def try_revert(session: SessionDep, job: NamePath, body: RevertTo | None = None) -> DryRun:
    return await session.change(dry_runs.revert, Revert(job=job, to=body.to if body else None))


@router.post("/jobs/{job}/scale")
async def try_scale(session: SessionDep, job: NamePath, body: Scale) -> DryRun:
    return await session.change(dry_runs.job_command, job, commands.scale, body.count)


@router.post("/jobs/{job}/restart")
async def try_restart(session: SessionDep, job: NamePath, body: Restart | None = None) -> DryRun:
    task = body.task if body else None
    return await session.change(dry_runs.job_command, job, commands.restart, task)


@router.post("/jobs/{job}/replace")
async def try_replace(session: SessionDep, job: NamePath, body: Replace) -> DryRun:
    arguments = (body.task, body.discard_volume)
    return await session.change(dry_runs.job_command, job, commands.replace, *arguments)


@router.post("/jobs/{job}/stop")
async def try_stop(session: SessionDep, job: NamePath) -> DryRun:
    return await session.change(dry_runs.job_command, job, commands.stop)


@router.delete("/jobs/{job}")
async def try_delete(session: SessionDep, job: NamePath, volumes: bool = False) -> DryRun:
    return await session.change(dry_runs.job_command, job, commands.delete, volumes)


@router.post("/hosts/{host}/fence")
async def try_fence(session: SessionDep, host: NamePath) -> DryRun:
    return await session.change(dry_runs.fence, host)


@router.post("/drain")
async def try_drain(session: SessionDep, body: DrainHosts) -> DryRun:
    return await session.change(dry_runs.drain, body, session.services.settings)


@router.post("/failover/release")
async def try_release_brake(session: SessionDep) -> DryRun:
    return await session.change(dry_runs.release_brake)
