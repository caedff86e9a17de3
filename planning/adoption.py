"""Fits attempts that were found running into a job's slots, so that nothing has to restart."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..schemas.errors import Conflict
from ..schemas.job import JobSpec
from ..schemas.messages.agent_api import Description
from .accounts import DoesNotFit
from .booking import Reservations
from .gate.changes import JobChanges
from .gate.inputs import UNSTAMPED, update_places
from .gate.state import JobState
from .jobs.admission import admit
from .jobs.model import Context, announce, command
from .jobs.rollouts import add_revision, make_current, supersede
from .records import Attempt, Job, PendingCleanup, Placement, Revision, Task

_NOTE = "adopted from running tasks"


@dataclass(frozen=True)
class Found:
    """A stray, with what its agent was told to run."""

    attempt: Attempt
    told: Description
    spec: JobSpec


@command
def record_revisions(
    state: JobState, context: Context, found: Sequence[Found], restored_at: float
) -> list[int]:
    """Returns the revision of each stray. They come oldest first. The job takes the last."""
    job, rollout = state.job, state.rollout
    applied = (
        state.target if rollout and rollout.is_open and rollout.started_at >= restored_at else None
    )
    if applied is None:
        supersede(state, "newer tasks were found running, and adopted")
    revisions = [_revision_of(state, context, each) for each in found]
    newest = max(state.tasks.values(), key=lambda task: task.generation, default=None)
    wanted = revisions[-1]
    if newest and newest.generation > found[-1].attempt.generation:
        wanted = state.revisions[newest.revision]
    wanted, present = applied or wanted, state.revisions[max(state.revisions)]
    if present.task_version != wanted.task_version:
        present = add_revision(
            state, context, wanted.spec, wanted.secret_versions, like=wanted, note=_NOTE
        )
    make_current(state, present)
    if applied is None:
        job.stable_revision = job.revision
        if rollout:
            # What runs now is the job's good revision, whatever became of that rollout.
            rollout.fallback_revision, rollout.promoted = None, True
    what = "a stray task" if len(found) == 1 else f"{len(found)} stray tasks"
    announce(state, context, "stray.adopted", f"adopted {what}")
    return [revision.number for revision in revisions]


def _revision_of(state: JobState, context: Context, found: Found) -> Revision:
    digest, task_part = found.told.image_digest, found.told.spec.task_part()
    for _, known in sorted(state.revisions.items(), reverse=True):
        if known.image_digest in (None, digest) and known.spec.task_part() == task_part:
            known.image_digest, known.other_digests = digest, found.told.other_digests
            return known
    # The task runs already, so the rules on changing a job do not apply to it.
    secrets = admit(JobState(state.now, Job(state.job.name), {}), context, found.spec)
    revision = add_revision(state, context, found.spec, secrets, note=_NOTE)
    revision.task_version, revision.image_digest = revision.number, digest
    revision.other_digests = found.told.other_digests
    return revision


def take_places(
    jobs: Sequence[JobState],
    found: Mapping[str, Sequence[Found]],
    undecided: Mapping[str, Collection[int]],
    reservations: Reservations,
) -> list[JobChanges]:
    """All the old placements are given up first, since strays may have taken each other's."""
    drafts = [state.draft() for state in jobs]
    for state in drafts:
        attempts = state.begun = [each.attempt for each in found[state.job.name]]
        for placement in _take_in(state, attempts, undecided[state.job.name]):
            reservations.book(placement, None)
    emptied = {host for state in jobs for (_, host), p in state.placements.items() if p.tenant}
    for state in drafts:
        for each in found[state.job.name]:
            _take_place(state, each, reservations)
        _conclude(state)
    for host in (reservations.hosts[name] for name in sorted(emptied)):
        if not host.account.tenants:
            reservations.owners.release(host.ownership)
    return [JobChanges(before, after) for before, after in zip(jobs, drafts, strict=True)]


def _take_place(state: JobState, found: Found, reservations: Reservations) -> None:
    attempt, told = found.attempt, found.told
    revision, host = state.revisions[attempt.revision], reservations.hosts[attempt.host]
    wanted = Placement(attempt.index, attempt.host, revision.spec.entitlement, revision.shape)
    wanted.ports, wanted.gpus, wanted.volume_id = told.ports, told.gpus, told.volume_id
    wanted.tenant, pool = revision.spec.type != "system", state.pools[wanted.entitlement]
    if wanted.tenant and host.ownership.pool != pool:
        if host.ownership.pool and not host.account.tenants:
            reservations.owners.release(host.ownership)
        # The task would not have been started before its host had the pool's profile.
        target = reservations.profile_of(pool)
        host.ownership.profile, host.ownership.profile_version = target.profile, target.version
        host.ownership.last_user = pool
    try:
        placed = reservations.reserve(revision, wanted, is_new=True, gpus=tuple(told.gpus))
        if (placed.ports, placed.gpus) != (told.ports, told.gpus):
            raise DoesNotFit("the database gives its ports or GPUs to another task")
    except DoesNotFit as refusal:
        raise Conflict(
            f"task {attempt.index} of job {state.job.name} on {attempt.host} cannot be adopted: "
            f"{refusal}. Nothing was changed. "
            "Adopt with --all, raise the quota, or adopt the other jobs one by one"
        ) from None
    state.placements[attempt.index, attempt.host] = placed
    task = state.tasks[attempt.index]
    task.replacement, task.joining = told.replacement, told.joining


def _take_in(
    state: JobState, found: Sequence[Attempt], undecided: Collection[int]
) -> list[Placement]:
    """Returns the placements that are given up. The found attempts' own are yet to be made."""
    job, before = state.job, dict(state.placements)
    # Pending operations were derived from the restored, out-of-date state.
    state.operations = {i: op for i, op in state.operations.items() if op.state != "pending"}
    for attempt in found:
        _empty_slot(state, attempt.index, attempt.generation - 1, attempt.host)
        task = Task(attempt.index, attempt.revision, host=attempt.host, inputs=UNSTAMPED)
        task.generation, task.attached, task.serving = attempt.generation, True, True
        task.has_run, task.home = True, attempt.host if state.spec.type == "system" else None
        state.tasks[task.index], state.attempts[task.index] = task, attempt
        job.generation = max(job.generation, attempt.generation)
    for task in state.tasks.values():
        if task.serving and state.is_live(task):
            task.role, task.request = "regular", None
    # A surge leaves the same number of tasks under other indexes.
    missing = [
        task
        for task in state.regular()
        if not (state.is_live(task) or state.holds_volume(task) or task.outcome)
        and task.index not in undecided
    ]
    for task in missing[: max(0, sum(1 for _ in state.regular()) - job.count)]:
        _empty_slot(state, task.index, task.generation, None)
        del state.tasks[task.index]
    job.count = max(job.count, sum(1 for _ in state.regular()))
    for index, host in list(state.placements):
        op = state.operations.get(index)
        if host not in (state.tasks[index].host, op and op.to_host):
            del state.placements[index, host]
    return [placement for key, placement in before.items() if key not in state.placements]


def _empty_slot(state: JobState, index: int, up_to: int, new_host: str | None) -> None:
    """Deletes no volume, since the only evidence that the slot has moved is an agent's report."""
    state.operations.pop(index, None)
    old = state.attempts.pop(index, None)
    if old and old.host != new_host:
        state.cleanups.append(PendingCleanup(index, up_to, old.host, may_run=old.state != "exited"))
    for key in [key for key in state.placements if key[0] == index]:
        del state.placements[key]


def _conclude(state: JobState) -> None:
    job = state.job
    if not state.rolling_out:
        job.settled_generation = job.generation
        if state.spec.type != "batch":
            job.restart_before = 0
    for task in state.tasks.values():
        if task.serving:
            task.inputs = UNSTAMPED
    update_places(state)
