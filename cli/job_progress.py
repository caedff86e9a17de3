"""Decides whether a rollout, or a command on a job, is still running, done or failed."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..schemas.errors import NotFound, Refusal
from .common import client
from .output import plural
from .progress import Step, Watched

if TYPE_CHECKING:
    from ..schemas.messages.rollout import Submission
    from ..schemas.views.jobs import JobSummary, RolloutView


_LOG_LINES, _LINE_LENGTH = 10, 500


def waits_for(job: "JobSummary") -> str:
    """Says what the job waits for, or what a person must do."""
    if job.state == "canary":
        return f"the canary is healthy; `tw job promote {job.name}` rolls out the rest"
    if job.state == "paused" and not job.settled:
        return f"paused; `tw job resume {job.name}` resumes it"
    return job.waiting


def up(job: "JobSummary") -> int:
    if job.type == "batch":
        return job.task_states.get("succeeded", 0)
    return job.up


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def describe_submission(submission: "Submission") -> str:
    what = "submitted" if submission.changed else "is unchanged"
    return _joined(f"revision {submission.revision} {what}", submission.note)


def watch_rollout(submission: "Submission") -> Watched | None:
    """Follows a rollout and, if it fails, its automatic revert."""
    rollout_id = submission.rollout
    if rollout_id is None:
        return None
    last_lines: list[str] | None = None

    def check() -> Step:
        try:
            job = client().jobs.summary(submission.job)
            rollout = _rollout(job, rollout_id)
            revert = _rollout(job, rollout.reverted_by) if rollout.reverted_by else None
        except NotFound:
            return Step("the job was deleted", succeeded=False)
        nonlocal last_lines
        if last_lines is None and rollout.state in ("reverting", "failed"):
            last_lines = _last_lines(rollout)
        return replace(_rollout_step(job, rollout, revert), details=last_lines or [])

    return Watched(f"job {submission.job}", check)


def _last_lines(rollout: "RolloutView") -> list[str]:
    """The end of the log of the task that failed the rollout, if its host still has that."""
    job, task = rollout.job, rollout.failed_task
    if task is None:
        return []
    try:
        tasks = client().tasks
        own = [a for a in tasks.attempts(job, task, limit=5) if a.revision == rollout.revision]
        pieces = tasks.logs(job, task, attempt=own[0].generation, tail=_LOG_LINES) if own else ()
        text = b"".join(piece.shown for piece in pieces).decode(errors="replace")
    except Refusal:
        return []
    lines = [f"  {line[:_LINE_LENGTH]}" for line in text.splitlines()[-_LOG_LINES:]]
    return [f"The last lines of the log of task {task}:", *lines] if lines else []


def _rollout(job: "JobSummary", rollout_id: int) -> "RolloutView":
    is_latest = job.rollout is not None and job.rollout.id == rollout_id
    return job.rollout if job.rollout and is_latest else client().rollouts.get(rollout_id)


def _rollout_step(job: "JobSummary", rollout: "RolloutView", revert: "RolloutView | None") -> Step:
    revision = f"revision {rollout.revision}"
    failure = f"{revision} failed: {rollout.reason}"
    if rollout.state == "succeeded":
        warning = rollout.warning and f"warning: {rollout.warning}"
        text = _joined(f"{revision} is rolled out ({job.tally})", warning)
        return Step(text, True, result=rollout)
    if rollout.state == "superseded":
        return Step(f"{revision} was superseded: {rollout.reason}", False, result=rollout)
    if revert and revert.ended_at:
        ending = f"its revert {revert.state}: {revert.reason}"
        if revert.state == "succeeded":
            ending = f"it was reverted, as revision {revert.revision}"
        return Step(_joined(failure, ending), False, result=rollout)
    if rollout.state == "failed" and not revert:
        return Step(failure, False, result=rollout)
    if rollout.state == "waiting":
        return Step(f"{revision} {rollout.reason}", None, result=rollout)
    moving = revert or rollout
    doing = f"{failure}; reverting" if revert or rollout.state == "reverting" else revision
    text = _joined(f"{doing}: {moving.updated:,}/{job.count:,} updated", waits_for(job))
    return Step(text, None, moving.updated, job.count, rollout)


Verdict = Callable[["JobSummary"], Step | None]


def watch_job(name: str, verdict: Verdict, *, deleting: bool = False) -> Watched:
    """Follows a job until `verdict` returns something other than None."""

    def check() -> Step:
        try:
            job = client().jobs.summary(name)
        except NotFound:
            if deleting:
                return Step("deleted", True, result={"name": name, "state": "deleted"})
            raise
        text = _joined(f"{job.state}: {job.tally}", waits_for(job))
        return verdict(job) or Step(text, None, up(job), job.count, job)

    return Watched(f"job {name}", check)


def _finished(job: "JobSummary", failure: str = "") -> Step:
    text = _joined(f"{job.state}: {job.tally}", failure)
    return Step(text, not failure, result=job)


def when_settled(job: "JobSummary") -> Step | None:
    return _finished(job) if job.settled else None


def when_up(job: "JobSummary") -> Step | None:
    """Ends once the job has settled. Fails if some tasks that should be running are not."""
    if not job.settled:
        return None
    missing = job.count - up(job) if job.type != "batch" and job.state != "stopped" else 0
    hint = f"`tw job status {job.name}` says why"
    return _finished(
        job, f"{plural(missing, 'task')} did not come up; {hint}" if missing > 0 else ""
    )


def when_scaled(grows: bool) -> Verdict:
    def verdict(job: "JobSummary") -> Step | None:
        # Do not wait for a rollout that is paused or waits to be promoted.
        held = job.state in ("canary", "paused") and sum(job.task_states.values()) == job.count
        if held and up(job) == job.count and "scale" not in job.operation_causes:
            return _finished(job)
        return when_up(job) if grows else when_settled(job)

    return verdict


def when_done(job: "JobSummary") -> Step | None:
    """Ends once the job is done. Fails if a batch task or the last requested rollout failed."""
    from ..sdk.client.jobs import is_done

    if not is_done(job):
        return None
    rollout = job.rollout if job.state != "stopped" else None
    if rollout and rollout.reverts:
        failed = client().rollouts.get(rollout.reverts)
        return _finished(job, _rollout_step(job, failed, rollout).text)
    if rollout and rollout.state == "failed":
        return _finished(job, _rollout_step(job, rollout, None).text)
    failures = job.task_states.get("failed", 0)
    return _finished(job, f"`tw logs {job.name}` has their output" if failures else "")


def when_recreated(job: "JobSummary") -> Step | None:
    """Ends if the job was applied again. Otherwise a deletion ends with the job missing."""
    if job.state == "deleting":
        return None
    return Step("deleted, and applied again since", True, result=job)
