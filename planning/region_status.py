"""What a region answers when a global rollout asks how its revision is doing there."""

from dataclasses import dataclass

from ..schemas.messages.regions import RegionStatus
from ..schemas.views.jobs import JobSummary
from .records import Rollout


@dataclass(frozen=True)
class RegionalJob:
    summary: JobSummary
    is_meant_to_run: bool
    # Its spec is still that of the revision in question.
    has_same_spec: bool
    restarts: int
    unhealthy: int


def judge(
    job: RegionalJob, revision: int, rollout: Rollout | None, revert: Rollout | None
) -> RegionStatus:
    """`rollout` is that of the revision, and `revert` is its automatic revert."""
    summary = job.summary
    up = summary.healthy + summary.task_states.get("placed", 0)
    is_batch = summary.type == "batch"
    status = RegionStatus(
        revision=revision,
        state="rolled_out",
        count=summary.count,
        healthy=up,
        missing=0 if is_batch else max(0, summary.count - up),
        unwell=summary.task_states.get("failed", 0) if is_batch else job.unhealthy,
        restarts=job.restarts,
    )
    if rollout and rollout.state != "succeeded":
        _describe_rollout(status, rollout, revert, summary)
    elif not job.is_meant_to_run:
        status.state, status.reason = "displaced", f"the job is {summary.state} there"
    elif not job.has_same_spec:
        status.state, status.reason = "displaced", f"revision {summary.revision} was applied there"
    return status


def _describe_rollout(
    status: RegionStatus, rollout: Rollout, revert: Rollout | None, job: JobSummary
) -> None:
    status.state, status.reason = "rolling", rollout.reason
    if rollout.state == "superseded":
        status.state = "displaced"
    elif revert and revert.ended_at:
        status.state = "reverted"
        status.reason += (
            "; it was reverted" if revert.state == "succeeded" else "; its revert failed"
        )
    elif revert or rollout.state == "reverting":
        status.reason += "; reverting"
    elif rollout.state == "failed":
        status.state = "failed"
    elif job.state == "canary":
        status.reason = f"the canary is healthy; run `tw job promote {job.name}` in that region"
    elif job.paused:
        status.reason = f"paused; run `tw job resume {job.name}` in that region"
    else:
        status.reason = job.waiting
