"""`after`: a revision begins only once the jobs that it names are ready.

Until then its rollout is queued. The gate does not see a queued rollout, so the job goes on exactly
as before, and nothing has to be undone if that rollout never begins.
"""

from dataclasses import replace
from typing import Literal

from ...schemas.errors import BadInput, Refusal
from ...schemas.job import JobSpec
from ...schemas.job_order import find_cycle
from ...schemas.messages.rollout import Submission
from ...schemas.units import share_of
from ..gate.state import JobState
from ..records import Revision
from .admission import admit
from .model import Context, Prerequisite, announce, command
from .rollouts import add_revision, begin, count_after_apply, make_current, new_rollout

Verdict = tuple[Literal["ready", "waiting", "failed"], str]


def check_order(context: Context, spec: JobSpec) -> None:
    for name in spec.after:
        other = context.prerequisites.get(name)
        if other and other.entitlement != spec.entitlement:
            raise BadInput(f"job {spec.name}: after: job {name} belongs to another entitlement")
    after = {name: other.after for name, other in context.prerequisites.items()}
    if cycle := find_cycle(after | {spec.name: spec.after}):
        raise BadInput(f"job {spec.name}: after: is a cycle: {' waits for '.join(cycle)}")


def judge(context: Context, spec: JobSpec, since: float) -> Verdict:
    """Whether a revision that has waited `since` then may begin, and if not, why not."""
    verdicts = []
    for name in spec.after:
        other = context.prerequisites.get(name)
        if other is None or other.entitlement != spec.entitlement:
            verdicts.append(("waiting", f"waits for job {name}, which has not been applied"))
        else:
            verdicts.append(_judge_one(name, other, since))
    if failures := [why for verdict, why in verdicts if verdict == "failed"]:
        return "failed", f"it did not begin, because {failures[0]}"
    waits = [why for verdict, why in verdicts if verdict == "waiting"]
    return ("waiting", "; ".join(waits)) if waits else ("ready", "")


def _judge_one(name: str, other: Prerequisite, since: float) -> Verdict:
    rollout = other.rollout
    goal = "succeed" if other.type == "batch" else "be rolled out"
    waiting: Verdict = ("waiting", f"waits for job {name} to {goal}")
    if rollout and rollout.state in ("failed", "reverting"):
        return "failed", f"revision {rollout.revision} of job {name} failed"
    # A revert that ended earlier has left a job that works. A later one undoes what is waited for.
    if rollout and rollout.is_revert and (rollout.ended_at or since) >= since:
        return "failed", f"job {name} was reverted"
    if rollout and rollout.is_open:
        return waiting
    if other.stopped and not (other.type == "batch" and other.succeeded >= other.count):
        return "waiting", f"waits for job {name}, which is stopped"
    if other.type != "batch":
        return "ready", ""
    if other.failed:
        return "failed", f"job {name} failed; `tw job restart {name}` runs it again"
    return ("ready", "") if other.succeeded >= other.count else waiting


def begin_or_queue(state: JobState, context: Context, revision: Revision) -> Submission:
    """If a job that it follows has failed already, `begin_queued` ends it at its first call."""
    job, spec = state.job, revision.spec
    verdict, reason = judge(context, spec, state.now)
    if verdict == "ready" or context.skips_waiting:
        job.count = count_after_apply(state, spec)
        return begin(state, context, revision)
    if job.gone or not job.revision or state.never_began:
        # A job needs a current revision, so a new one has this revision and is stopped.
        job.count = count_after_apply(state, spec)
        make_current(state, revision)
        job.goal, job.rollout_id, state.rollout = "stop", None, None
    state.queued = new_rollout(state, context, revision)
    state.queued.state, state.queued.reason = "waiting", reason
    state.queued.promoted = not share_of(spec.update.canary, 1)
    job.queued_id = state.queued.id
    announce(state, context, "rollout.queued", f"applied revision {revision.number}: {reason}")
    return queued_submission(state, changed=True)


def queued_submission(state: JobState, *, changed: bool) -> Submission:
    queued = state.queued
    assert queued is not None
    return Submission(
        job=state.job.name,
        revision=queued.revision,
        rollout=queued.id,
        changed=changed,
        has_canary=not queued.promoted,
        is_queued=True,
    )


@command
def begin_queued(state: JobState, context: Context, rollout_id: int) -> None:
    """Begins this rollout, fails it or records what it waits for. Does nothing unless it waits."""
    queued = state.waiting_rollout
    if queued is None or queued.id != rollout_id:
        return
    context = replace(context, caller=replace(context.caller, name=queued.author))
    revision = state.revisions[queued.revision]
    verdict, queued.reason = judge(context, revision.spec, queued.started_at)
    if verdict == "failed":
        fail_queued(state, context, queued.reason)
    if verdict != "ready":
        return
    try:
        # Secrets, volumes and other jobs' names may have changed while it waited.
        secrets = admit(state, context, revision.spec)
    except Refusal as refusal:
        fail_queued(state, context, f"it did not begin: {refusal}")
        return
    if secrets != revision.secret_versions or revision.number < state.job.revision:
        note = f"revision {revision.number}, brought up to date when it began"
        revision = add_revision(state, context, revision.spec, secrets, like=revision, note=note)
    state.queued = state.job.queued_id = None
    state.job.count = count_after_apply(state, revision.spec)
    begin(state, replace(context, rollout_id=queued.id, workflow_id=queued.workflow_id), revision)


def fail_queued(state: JobState, context: Context, reason: str) -> None:
    queued = state.queued
    assert queued is not None
    queued.state, queued.reason, queued.ended_at = "failed", reason, state.now
    announce(state, context, "rollout.failed", f"revision {queued.revision} failed: {reason}")


def withdraw_queued(state: JobState, reason: str) -> None:
    """A later command takes the place of a queued rollout, whether that waits or has failed."""
    if queued := state.waiting_rollout:
        queued.state, queued.reason, queued.ended_at = "superseded", reason, state.now
        state.replaced_rollouts.append(queued)
    state.queued = state.job.queued_id = None
