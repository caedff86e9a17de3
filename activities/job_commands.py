"""Runs the commands of `planning/jobs` on stored jobs."""

import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pydantic import SecretStr

from ..formats.documents import parse_job
from ..planning import jobs as commands
from ..planning.gate.state import JobState
from ..planning.jobs import Context, Decision
from ..planning.jobs.model import Arguments, Command, FormerOwner
from ..planning.jobs.releases import check_spec
from ..planning.records import Job
from ..schemas import names
from ..schemas.access import SYSTEM, Caller
from ..schemas.errors import BadInput, NotFound
from ..schemas.job import JobSpec
from ..schemas.messages.rollout import Revert, RolloutInput, Submission
from ..schemas.plan import DocumentWarning
from ..schemas.references import references
from ..schemas.tables import jobs as tables
from ..store.db import Transaction
from ..store.directory import homes
from ..store.directory.entitlements import private_among
from ..store.shard import (
    job_changes,
    job_names,
    job_state,
    jobs,
    owners,
    prerequisites,
    region_copies,
    secrets,
)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Origin:
    """Who asks, and through which workflow."""

    caller: Caller
    workflow_id: str = ""
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)


def context_for(tx: Transaction, origin: Origin, state: JobState, *also: str) -> Context:
    tx = homes.of_job(tx, state.job.name)
    return Context(
        origin.caller,
        jobs.entitlements(tx, {*state.pools, *also}),
        jobs.next_rollout_id(tx),
        origin.workflow_id,
        origin.request_id,
        last_revision=jobs.last_revision(tx, state.job.name),
    )


def _with_other_jobs(
    tx: Transaction,
    context: Context,
    spec: JobSpec,
    together: Mapping[str, JobSpec] | None = None,
    former: FormerOwner | None = None,
) -> Context:
    """Adds what must be known of other jobs to apply this spec. See `prerequisites.load`."""
    followed, taken = prerequisites.load(tx, spec, together or {}), job_names.taken_from(tx, spec)
    context = replace(context, prerequisites=followed, taken_names=taken, former_owner=former)
    return _with_owners(tx, context, spec, together or {})


def _with_owners(
    tx: Transaction, context: Context, spec: JobSpec, together: Mapping[str, JobSpec]
) -> Context:
    """Adds what `planning/jobs/privacy.py` needs. Specs applied `together` count as stored."""
    used = {*references(spec).jobs, *spec.discover} - {spec.name}
    found = owners.of_jobs(tx, used - together.keys())
    found |= {name: together[name].entitlement for name in used & together.keys()}
    former = context.former_owner.entitlement if context.former_owner else None
    others = {*found.values(), *context.entitlements, former} - {spec.entitlement}
    # A shard's copy of an entitlement may be a second old.
    names = list(filter(None, others))
    return replace(context, owners=found, private=private_among(tx.region, names) if names else ())


def lock(tx: Transaction, caller: Caller, name: str, *, even_if_gone: bool = False) -> tables.Job:
    """Takes a command's locks in their order, and checks that the caller may change the job."""
    tx = homes.of_job(tx, name)
    secrets.lock(tx, shared=True)
    return jobs.require_job(tx, caller, name, manage=True, even_if_gone=even_if_gone)


def load(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    even_if_gone: bool = False,
    revisions: Collection[int] = (),
) -> JobState:
    lock(tx, caller, name, even_if_gone=even_if_gone)
    state = job_state.load(homes.of_job(tx, name), name, revisions=revisions)
    assert state is not None
    return state


def commit(tx: Transaction, decision: Decision[Result]) -> Result:
    before, after = decision.changes.before, decision.changes.after
    tx = homes.of_job(tx, after.job.name)
    job_changes.save(tx, decision.changes)
    if after.events:
        tx.signal(names.JOB, after.job.name)
    known = (before.job.rollout_id, before.job.queued_id)
    for rollout in (after.rollout, after.queued):
        if rollout and rollout.id not in known and not decision.followed:
            # No workflow has asked for this rollout, so the outbox starts one.
            tx.signal(names.ROLLOUT, str(rollout.id))
    return decision.result


def run(
    tx: Transaction,
    caller: Caller,
    name: str,
    command: Command[Arguments, Result],
    *arguments: Arguments.args,
    **keywords: Arguments.kwargs,
) -> Result:
    state = load(tx, caller, name, even_if_gone=command in commands.FOR_DELETED_JOBS)
    context = context_for(tx, Origin(caller), state)
    return commit(tx, command(state, context, *arguments, **keywords))


def load_for_apply(
    tx: Transaction, origin: Origin, spec: JobSpec, together: Mapping[str, JobSpec] | None = None
) -> tuple[JobState, Context]:
    origin.caller.require_manager(spec.entitlement)
    tx = region_copies.store_for_changes(tx, spec.entitlement)
    secrets.lock(tx, shared=True)
    prerequisites.lock_order(tx, spec)
    # Reserving the name removes a deleted job from another store.
    former = owners.former(tx, spec)
    owners.reserve_name(tx, spec.name, spec.entitlement)
    state = job_state.load(tx, spec.name)
    assert state is not None
    context = context_for(tx, origin, state, spec.entitlement)
    return state, _with_other_jobs(tx, context, spec, together, former)


def apply(
    tx: Transaction, origin: Origin, spec: JobSpec, if_revision: int | None = None
) -> Submission:
    return commit(tx, commands.apply(*load_for_apply(tx, origin, spec), spec, if_revision))


def begin_queued(tx: Transaction, job: str, rollout_id: int) -> None:
    state = load(tx, SYSTEM, job)
    if waiting := state.waiting_rollout:
        spec = state.revisions[waiting.revision].spec
        prerequisites.await_changes(tx, spec.after)
        context = _with_other_jobs(tx, context_for(tx, Origin(SYSTEM), state), spec)
        commit(tx, commands.begin_queued(state, context, rollout_id))


def decide_revert(tx: Transaction, origin: Origin, request: Revert) -> Decision[Submission]:
    job = lock(tx, origin.caller, request.job)
    number = request.to or jobs.last_rolled_out(tx, job.name, job.revision)
    state = load(tx, origin.caller, job.name, revisions=[number] if number else [])
    past = jobs.past_of(tx, job.name, number) if number else None
    context = context_for(tx, origin, state)
    if number and number in state.revisions:
        context = _with_owners(tx, context, state.revisions[number].spec, {})
    return commands.revert(state, context, number, past)


def check_apply(
    tx: Transaction, caller: Caller, spec: JobSpec, together: Mapping[str, JobSpec] | None = None
) -> list[DocumentWarning]:
    """Raises whatever applying the spec would raise, but changes nothing."""
    state = next(iter(job_state.read_volumes(tx, spec.name)), JobState(tx.now, Job(spec.name), {}))
    tx = region_copies.store_for_changes(tx, spec.entitlement)
    context = Context(caller, jobs.entitlements(tx, {*state.pools, spec.entitlement}), rollout_id=0)
    context = _with_other_jobs(tx, context, spec, together, owners.former(tx, spec))
    return check_spec(state, context, spec)[1]


def submit(tx: Transaction, origin: Origin, request: RolloutInput) -> Submission:
    """Carries out the input of `JobRollout`. A repeated request gets the first result."""
    spec = None if request.spec is None else parse_job(request.spec)
    # The receipt must commit together with the change, so it is kept in the job's store.
    if spec:
        tx = homes.of_entitlement(tx, spec.entitlement)
    elif request.revert:
        tx = homes.of_job(tx, request.revert.job)
    elif request.resume:
        tx = homes.of_rollout(tx, request.resume)
    if earlier := jobs.earlier_submission(tx, origin.request_id, origin.workflow_id):
        return earlier
    if spec:
        submission = apply(tx, origin, spec, request.if_revision)
    elif request.revert:
        submission = commit(tx, decide_revert(tx, origin, request.revert))
    elif request.resume:
        submission = _resume(tx, origin, request.resume)
    else:
        raise BadInput('JobRollout takes one argument: {"spec": <the job as JSON>}')
    submission.workflow_id = origin.workflow_id
    if submission.rollout and not submission.changed:
        rollout = tx.get(tables.Rollout, submission.rollout)
        submission.watches = rollout is None or rollout.workflow_id != origin.workflow_id
    jobs.keep_submission(tx, origin.request_id, submission)
    return submission


def _resume(tx: Transaction, origin: Origin, rollout_id: int) -> Submission:
    rollout = tx.get(tables.Rollout, rollout_id)
    if rollout is None:
        raise NotFound(f"there is no rollout {rollout_id}")
    jobs.require_job(tx, origin.caller, rollout.job, manage=True, even_if_gone=True)
    # An automatic revert belongs to the workflow of the rollout that failed.
    failed = jobs.reverted_rollout(tx, rollout.job, rollout.id)
    rollout = tx.get(tables.Rollout, failed or rollout.id) or rollout
    return Submission(
        job=rollout.job,
        revision=rollout.revision,
        rollout=rollout.id,
        changed=False,
        has_canary=not rollout.promoted,
        is_queued=rollout.state == "waiting",
    )


def set_secrets(
    tx: Transaction,
    caller: Caller,
    key: SecretStr | None,
    entitlement: str,
    values: Mapping[str, str],
) -> list[Submission]:
    """Returns a submission for each job that uses them. Unchanged values have no effect."""
    caller.require_manager(entitlement)
    tx = secrets.lock_for_change(tx, entitlement)
    changed = [n for n in values if secrets.add_version(tx, caller, key, entitlement, n, values[n])]
    renewed: list[Any] = [
        run(tx, caller, job, commands.renew_secrets, changed)
        for job in secrets.users(tx, entitlement, changed)
    ]
    return list(filter(None, renewed))
