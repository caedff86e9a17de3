"""Changing jobs. Each call returns once the request is recorded. `JobControl` carries it out."""

from typing import Any

from fastapi import APIRouter

from ...activities import job_commands
from ...planning import jobs as commands
from ...planning.jobs.model import Command
from ...schemas.messages.rollout import Revert, RolloutInput, Submission
from ...schemas.views.jobs import (
    ApplyJob,
    Approve,
    Approved,
    JobSummary,
    Replace,
    Restart,
    RevertTo,
    Scale,
)
from ...store.views import jobs
from ..rollouts import start_rollout
from .common import NamePath, Session, SessionDep

router = APIRouter(prefix="/jobs", tags=["jobs"])


async def _command(
    session: Session, command: Command[..., None], job: str, *arguments: Any
) -> JobSummary:
    await session.change(job_commands.run, job, command, *arguments)
    return await session.read(jobs.job_summary, job, even_if_gone=True)


@router.post("")
async def apply_job(session: SessionDep, body: ApplyJob) -> Submission:
    """Starts `JobRollout`. Follow it at `/rollouts/{rollout}`. The same spec again does nothing."""
    rollout = RolloutInput(spec=body.spec, if_revision=body.if_revision)
    return await start_rollout(session.services, session.caller, rollout)


@router.post("/{job}/revert")
async def revert_job(
    session: SessionDep, job: NamePath, body: RevertTo | None = None
) -> Submission:
    """Rolls an earlier revision out again: by default the last one that succeeded."""
    rollout = RolloutInput(revert=Revert(job=job, to=body.to if body else None))
    return await start_rollout(session.services, session.caller, rollout)


@router.post("/{job}/scale")
async def scale_job(session: SessionDep, job: NamePath, body: Scale) -> JobSummary:
    return await _command(session, commands.scale, job, body.count)


@router.post("/{job}/restart")
async def restart_job(
    session: SessionDep, job: NamePath, body: Restart | None = None
) -> JobSummary:
    return await _command(session, commands.restart, job, body.task if body else None)


@router.post("/{job}/replace")
async def replace_task(session: SessionDep, job: NamePath, body: Replace) -> JobSummary:
    return await _command(session, commands.replace, job, body.task, body.discard_volume)


@router.post("/{job}/stop")
async def stop_job(session: SessionDep, job: NamePath) -> JobSummary:
    return await _command(session, commands.stop, job)


@router.post("/{job}/start")
async def start_job(session: SessionDep, job: NamePath) -> JobSummary:
    return await _command(session, commands.start, job)


@router.delete("/{job}")
async def delete_job(session: SessionDep, job: NamePath, volumes: bool = False) -> JobSummary:
    """Volumes are kept unless `volumes` is set."""
    return await _command(session, commands.delete, job, volumes)


@router.post("/{job}/pause")
async def pause_job(session: SessionDep, job: NamePath) -> JobSummary:
    return await _command(session, commands.pause, job)


@router.post("/{job}/resume")
async def resume_job(session: SessionDep, job: NamePath) -> JobSummary:
    return await _command(session, commands.resume, job)


@router.post("/{job}/promote")
async def promote_rollout(session: SessionDep, job: NamePath) -> JobSummary:
    return await _command(session, commands.promote, job)


@router.post("/{job}/abort")
async def abort_rollout(session: SessionDep, job: NamePath) -> JobSummary:
    return await _command(session, commands.abort, job)


@router.post("/{job}/approve")
async def approve_operations(
    session: SessionDep, job: NamePath, body: Approve | None = None
) -> Approved:
    """Approves operations in place of the job's controller. It is logged. The budget applies."""
    ids = body.operations if body else []
    return Approved(operations=await session.change(job_commands.run, job, commands.approve, ids))
