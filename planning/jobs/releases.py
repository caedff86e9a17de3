"""The commands that make a new revision: apply, revert and a change of secrets."""

from collections.abc import Collection

from ...schemas.errors import Conflict, Forbidden, NotFound, Refusal
from ...schemas.job import JobSpec
from ...schemas.job_warnings import job_warnings
from ...schemas.messages.rollout import Submission
from ...schemas.names import rollout_prefix
from ...schemas.plan import DocumentWarning
from ..gate.state import JobState
from ..records import Revision
from . import privacy
from .admission import admit
from .hooks import note_on_scripts
from .model import Context, Past, announce, command
from .order import begin_or_queue, check_order, queued_submission, withdraw_queued
from .rollouts import add_revision, begin, count_after_apply, supersede


def check_spec(
    state: JobState, context: Context, spec: JobSpec
) -> tuple[dict[str, int], list[DocumentWarning]]:
    """Raises if the spec may not be applied. Returns its secrets' versions, and its warnings."""
    secrets = admit(state, context, spec)
    _require_prefix(context, spec.entitlement)
    check_order(context, spec)
    warnings = job_warnings(spec) + privacy.warnings(state, context, spec)
    for position, name in enumerate(spec.after):
        if name not in context.prerequisites:
            message = f"there is no job {name}, so this one waits until that is applied"
            warnings.append(DocumentWarning.about(spec, ("after", position), message))
    return secrets, warnings


@command
def apply(
    state: JobState, context: Context, spec: JobSpec, if_revision: int | None = None
) -> Submission:
    job, (secrets, warnings) = state.job, check_spec(state, context, spec)
    if state.is_forgotten:
        _forget(state)
    if if_revision not in (None, present := state.applied_revision):
        raise Conflict(f"job {job.name} is at revision {present}, not {if_revision}: plan again")
    submission = _apply(state, context, spec, secrets)
    submission.warnings = warnings
    if submission.changed:
        running = sorted({task.revision for task in state.tasks.values() if task.serving})
        notes = [note_on_scripts(spec, state.revisions[number].spec) for number in running]
        submission.note = "; ".join(filter(None, dict.fromkeys([submission.note, *notes])))
    return submission


def _apply(state: JobState, context: Context, spec: JobSpec, secrets: dict[str, int]) -> Submission:
    job, rollout, waiting = state.job, state.rollout, state.waiting_rollout
    if waiting and state.revisions[waiting.revision].spec == spec:
        return queued_submission(state, changed=False)
    withdraw_queued(state, "another spec was applied")
    if not state.applied_revision or state.target.secret_versions != secrets or state.spec != spec:
        return begin_or_queue(state, context, add_revision(state, context, spec, secrets))
    unfinished = rollout is not None and rollout.state in ("failed", "superseded")
    resized = job.count != count_after_apply(state, spec)
    if state.never_began or (job.goal == "run" and (resized or unfinished)):
        return begin_or_queue(state, context, state.target)
    note = f"it is stopped; `tw job start {job.name}` starts it" if job.goal == "stop" else ""
    if waiting:
        note = f"revision {waiting.revision}, which was waiting, is withdrawn"
        announce(state, context, "rollout.withdrawn", note)
    return Submission(
        job=job.name,
        revision=job.revision,
        rollout=rollout.id if rollout and rollout.is_open else None,
        changed=False,
        has_canary=rollout is not None and not rollout.promoted,
        note=note,
    )


def _require_prefix(context: Context, entitlement: str) -> None:
    prefix = rollout_prefix(entitlement)
    if context.workflow_id and not context.workflow_id.startswith(prefix):
        raise Forbidden(f"a rollout in entitlement {entitlement} needs an id that begins {prefix}")


def _forget(state: JobState) -> None:
    """Clears the history of a deleted job whose name is being used again."""
    job = state.job
    state.revisions, state.rollout, state.tasks, state.ended = {}, None, {}, []
    job.revision, job.stable_revision, job.rollout_id, job.refers_to = 0, None, None, []
    job.paused, job.offer, job.restart_before = False, None, 0
    job.gate_reason = job.controller_fault = ""
    job.created_at = state.now


@command
def revert(
    state: JobState, context: Context, number: int | None, past: Past | None = None
) -> Submission:
    """`number` is None if no earlier revision was rolled out and the user has named none."""
    job = state.job
    _require_prefix(context, job.entitlement)
    if number is None:
        raise Conflict(
            f"job {job.name} has no earlier revision that was rolled out; name one with --to"
        )
    if number not in state.revisions:
        raise NotFound(f"job {job.name} has no revision {number}")
    # A revert is a remedy, so it does not wait for the jobs in `after`.
    withdraw_queued(state, "the job was reverted")
    crossings = privacy.warnings(state, context, state.revisions[number].spec)
    submission = _revert_to(state, context, state.revisions[number])
    troubles = (past.trouble() if past else "", *(each.message for each in crossings))
    trouble = ", and ".join(filter(None, troubles))
    said = f"it goes back to revision {number}" + (f". Beware: {trouble}" if trouble else "")
    submission.note = "; ".join(filter(None, (said, submission.note)))
    return submission


@command
def revert_automatically(state: JobState, context: Context, rollout_id: int) -> None:
    """Does nothing unless this rollout has failed and still waits for its revert."""
    failed, stable = state.rollout, state.job.stable_revision
    if failed is None or failed.id != rollout_id or failed.state != "reverting" or not stable:
        return
    try:
        failed.reverted_by = _revert_to(state, context, state.revisions[stable]).rollout
    except Refusal as refusal:
        failed.reason += f"; it cannot be reverted: {refusal}"
        supersede(state, "")
        announce(state, context, "rollout.not_reverted", f"cannot revert: {refusal}")


def _revert_to(state: JobState, context: Context, source: Revision) -> Submission:
    spec = source.spec
    secrets = admit(state, context, spec, source.secret_versions)
    # A size that was set by `tw job scale` is not part of the release, so it stays.
    if state.job.count == state.spec.count or spec.autoscale:
        state.job.count = count_after_apply(state, spec)
    note = f"reverted to revision {source.number}"
    revision = add_revision(state, context, spec, secrets, like=source, note=note)
    return begin(state, context, revision, is_revert=True)


@command
def renew_secrets(state: JobState, context: Context, names: Collection[str]) -> Submission | None:
    """Gives the tasks that use these secrets their new values. None if no task uses them."""
    job, rollout = state.job, state.rollout
    note = f"the secret{'s' * (len(names) > 1)} {', '.join(sorted(names))} changed"

    def uses_them(revision: Revision) -> bool:
        is_own = revision.spec.entitlement == job.entitlement
        return is_own and not revision.secret_versions.keys().isdisjoint(names)

    def renew(old: Revision) -> Revision:
        known = context.entitlements[job.entitlement].secrets
        secrets = old.secret_versions | {n: max(known[n]) for n in names if n in old.spec.secrets}
        return add_revision(state, context, old.spec, secrets, like=old, note=note)

    may_spread = rollout is None or (rollout.promoted and not state.rollout_failed)
    if may_spread and job.goal == "run" and job.type != "batch":
        if not uses_them(state.target):
            return None
        admit(state, context, state.spec)
        return begin(state, context, renew(state.target))

    # A rollout would spread the newest revision, or run a batch job again. So each revision in
    # use gets a copy with the new values, and every task stays on the release that it runs.
    in_use = {job.stable_revision, rollout.fallback_revision if rollout else None, job.revision}
    in_use |= {task.revision for task in state.tasks.values()}
    outdated = {state.renewed(number) for number in in_use if number}
    outdated = {number for number in outdated if uses_them(state.revisions[number])}
    if not outdated:
        return None
    admit(state, context, state.spec)
    copies = {n: renew(state.revisions[n]).number for n in sorted(outdated | {job.revision})}
    for revision in state.revisions.values():
        revision.renewed_by = copies.get(state.renewed(revision.number), revision.renewed_by)
    job.revision = copies[job.revision]
    job.stable_revision = job.stable_revision and state.renewed(job.stable_revision)
    if rollout and rollout.is_open:
        rollout.revision = job.revision
    announce(state, context, "job.revised", note)
    return Submission(job=job.name, revision=job.revision, rollout=None, changed=True)
