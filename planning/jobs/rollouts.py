"""Adding revisions, and beginning and ending rollouts. The commands share these steps."""

from ...schemas.job import JobSpec
from ...schemas.messages.rollout import Submission
from ...schemas.names import rollout_prefix
from ...schemas.units import share_of
from ..gate.state import JobState
from ..records import Revision, Rollout
from .model import Context, announce


def count_after_apply(state: JobState, spec: JobSpec) -> int:
    if spec.type == "system":
        return state.job.count if state.job.exists else 0
    if spec.autoscale is None:
        return spec.count
    count = state.job.count if state.job.exists else spec.count
    return min(max(count, spec.autoscale.min), spec.autoscale.max)


def add_revision(
    state: JobState,
    context: Context,
    spec: JobSpec,
    secrets: dict[str, int],
    *,
    like: Revision | None = None,
    note: str = "",
) -> Revision:
    """`like` is the revision that it is copied from, whose image it keeps."""
    in_use = {state.job.revision, *(task.revision for task in state.tasks.values())} - {0}
    candidates = [like] if like else []
    candidates += [state.revisions[number] for number in sorted(in_use, reverse=True)]
    task_part = spec.task_part()
    same = (
        r for r in candidates if (r.spec.task_part(), r.secret_versions) == (task_part, secrets)
    )
    twin = next(same, None)
    number = max(*state.revisions, context.last_revision) + 1 if state.revisions else 1
    # A reload keeps the image that is running, even if its tag has moved.
    reloaded = (r for r in candidates if r.differs_only_in_reloads(spec, secrets))
    source = twin or like or next(reloaded, None)
    state.revisions[number] = Revision(
        number,
        spec,
        task_version=twin.task_version if twin else number,
        image_digest=source.image_digest if source else None,
        other_digests=source.other_digests if source else {},
        secret_versions=secrets,
        author=context.caller.name,
        note=note,
    )
    return state.revisions[number]


def begin(
    state: JobState, context: Context, revision: Revision, *, is_revert: bool = False
) -> Submission:
    job, spec = state.job, revision.spec
    is_first = not job.exists or state.never_began
    changed = is_first or state.target.task_version != revision.task_version
    if spec.type == "batch" and changed and not spec.schedule:
        job.restart_before = state.next_generation()
    fallback = None if is_first else _fallback(state, revision)
    was_promoted = not changed and state.rollout is not None and state.rollout.promoted
    has_canary = fallback and share_of(spec.update.canary, 1) and spec.type != "batch"
    promoted = not has_canary or is_revert or (was_promoted and not state.rollout_failed)
    supersede(state, f"revision {revision.number} was applied")
    state.replaced_rollouts += filter(None, [state.rollout])
    state.rollout = rollout = new_rollout(state, context, revision)
    rollout.promoted, rollout.is_revert, rollout.fallback_revision = promoted, is_revert, fallback
    make_current(state, revision)
    job.rollout_id = context.rollout_id
    announce(state, context, "rollout.started", revision.note or f"applied revision {job.revision}")
    return Submission(
        job=job.name,
        revision=job.revision,
        rollout=job.rollout_id,
        changed=True,
        has_canary=not promoted,
        note=f"it is paused; `tw job resume {job.name}` lets it roll" if job.paused else "",
    )


def new_rollout(state: JobState, context: Context, revision: Revision) -> Rollout:
    own_id = f"{rollout_prefix(revision.spec.entitlement)}{state.job.name}/{context.request_id}"
    workflow_id, author = context.workflow_id or own_id, context.caller.name
    return Rollout(context.rollout_id, "running", state.now, revision.number, workflow_id, author)


def make_current(state: JobState, revision: Revision) -> None:
    job = state.job
    job.revision, job.entitlement = revision.number, revision.spec.entitlement
    job.type, job.goal, job.gone, job.delete_volumes = revision.spec.type, "run", False, False
    job.refers_to = sorted(revision.references.jobs | set(job.refers_to))
    job.watches = sorted(revision.references.watched_jobs | set(job.watches))


def _fallback(state: JobState, revision: Revision) -> int | None:
    """The last good revision. If no rollout has succeeded yet, the one that tasks started with."""
    job, earlier = state.job, state.rollout
    started = any(task.has_run for task in state.tasks.values())
    number = job.stable_revision or (earlier and earlier.fallback_revision)
    number = number or (job.revision if started and not state.rollout_failed else None)
    if not number or state.revisions[state.renewed(number)].task_version == revision.task_version:
        return None
    return number


def supersede(state: JobState, reason: str) -> None:
    rollout = state.rollout
    if rollout and rollout.is_open:
        if rollout.state == "reverting":
            rollout.state = "failed"
        else:
            rollout.state, rollout.reason = "superseded", reason
        rollout.ended_at = state.now
