"""What it means for a rollout, or for a command on a job, to be under way, done or failed."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..schemas.errors import NotFound
from .common import client
from .output import plural
from .progress import Step, Watched

if TYPE_CHECKING:
    from ..schemas.messages.rollout import Submission
    from ..schemas.views.jobs import JobSummary, RolloutView


def tally(job: "JobSummary") -> str:
    if job.type == "batch" or "placed" in job.task_states:
        counts = ", ".join(f"{count:,} {state}" for state, count in job.task_states.items())
        return counts or "no tasks"
    return f"{job.healthy:,}/{job.count:,} healthy"


def waits_for(job: "JobSummary") -> str:
    """The job's own sentence, or what a person must do."""
    if job.state == "canary":
        return f"the canary is healthy; `tw job promote {job.name}` rolls out the rest"
    if job.state == "paused" and not job.settled:
        return f"paused; `tw job resume {job.name}` lets it go on"
    return job.waiting


def up(job: "JobSummary") -> int:
    if job.type == "batch":
        return job.task_states.get("succeeded", 0)
    return job.healthy + job.task_states.get("placed", 0)


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def describe_submission(submission: "Submission") -> str:
    what = "submitted" if submission.changed else "is unchanged"
    return _joined(f"revision {submission.revision} {what}", submission.note)


def watch_rollout(submission: "Submission") -> Watched | None:
    """Follows it, and after a failure its automatic revert."""
    rollout_id = submission.rollout
    if rollout_id is None:
        return None

    def look() -> Step:
        try:
            job = client().jobs.summary(submission.job)
            rollout = _rollout(job, rollout_id)
            repair = _rollout(job, rollout.reverted_by) if rollout.reverted_by else None
        except NotFound:
            return Step("the job was deleted", succeeded=False)
        return _rollout_step(job, rollout, repair)

    return Watched(f"job {submission.job}", look)


def _rollout(job: "JobSummary", rollout_id: int) -> "RolloutView":
    is_latest = job.rollout is not None and job.rollout.id == rollout_id
    return job.rollout if job.rollout and is_latest else client().rollouts.get(rollout_id)


def _rollout_step(job: "JobSummary", rollout: "RolloutView", repair: "RolloutView | None") -> Step:
    revision = f"revision {rollout.revision}"
    failure = f"{revision} failed: {rollout.reason}"
    if rollout.state == "succeeded":
        return Step(f"{revision} is rolled out ({tally(job)})", True, result=rollout)
    if rollout.state == "superseded":
        return Step(f"{revision} was superseded: {rollout.reason}", False, result=rollout)
    if repair and repair.ended_at:
        ending = f"its revert {repair.state}: {repair.reason}"
        if repair.state == "succeeded":
            ending = f"it was reverted, as revision {repair.revision}"
        return Step(_joined(failure, ending), False, result=rollout)
    if rollout.state == "failed" and not repair:
        return Step(failure, False, result=rollout)
    moving = repair or rollout
    doing = f"{failure}; reverting" if repair or rollout.state == "reverting" else revision
    text = _joined(f"{doing}: {moving.updated:,}/{job.count:,} updated", waits_for(job))
    return Step(text, None, moving.updated, job.count, rollout)


Verdict = Callable[["JobSummary"], Step | None]


def watch_job(name: str, verdict: Verdict, *, deleting: bool = False) -> Watched:
    """`verdict` gives None while there is more to wait for."""

    def look() -> Step:
        try:
            job = client().jobs.summary(name)
        except NotFound:
            if deleting:
                return Step("deleted", True, result={"name": name, "state": "deleted"})
            raise
        text = _joined(f"{job.state}: {tally(job)}", waits_for(job))
        return verdict(job) or Step(text, None, up(job), job.count, job)

    return Watched(f"job {name}", look)


def _over(job: "JobSummary", failure: str = "") -> Step:
    text = _joined(f"{job.state}: {tally(job)}", failure)
    return Step(text, not failure, result=job)


def when_settled(job: "JobSummary") -> Step | None:
    return _over(job) if job.settled else None


def when_up(job: "JobSummary") -> Step | None:
    """Settled, which is a failure if tasks that should run do not."""
    if not job.settled:
        return None
    missing = job.count - up(job) if job.type != "batch" and job.state != "stopped" else 0
    hint = f"`tw job status {job.name}` says why"
    return _over(job, f"{plural(missing, 'task')} did not come up; {hint}" if missing > 0 else "")


def when_scaled(grows: bool) -> Verdict:
    def verdict(job: "JobSummary") -> Step | None:
        # A rollout that a person holds back is no reason to wait.
        held = job.state in ("canary", "paused") and sum(job.task_states.values()) == job.count
        if held and up(job) == job.count and "scale" not in job.operation_causes:
            return _over(job)
        return when_up(job) if grows else when_settled(job)

    return verdict


def when_done(job: "JobSummary") -> Step | None:
    """Done, which is a failure if a batch task or the last rollout that was asked for failed."""
    from ..sdk.client.jobs import is_done

    if not is_done(job):
        return None
    rollout = job.rollout if job.state != "stopped" else None
    if rollout and rollout.reverts:
        failed = client().rollouts.get(rollout.reverts)
        return _over(job, _rollout_step(job, failed, rollout).text)
    if rollout and rollout.state == "failed":
        return _over(job, _rollout_step(job, rollout, None).text)
    failures = job.task_states.get("failed", 0)
    return _over(job, f"`tw logs {job.name}` has their output" if failures else "")


def when_revived(job: "JobSummary") -> Step | None:
    """A deletion that is over shows as a missing job, unless the name is in use again."""
    if job.state == "deleting":
        return None
    return Step("deleted, and applied again since", True, result=job)
