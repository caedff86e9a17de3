"""Partial rounds, which plan only the slots that may act next and give a whole round's result.

A round leaves a bookmark. It lists the slots that are active, and sorts the rest into groups whose
records are alike, such as "up, and waiting for its restart" and "up and updated". The next round
reads the active slots, those whose hosts have reported something, and the first few of each group.

The last slot read of a group stands in for those that are left out, and the gate counts it that
many times. The gate treats like slots alike, lowest index first. So if it leaves the stand-in as it
is, it would have left the others too. If it changes a stand-in, or changes the job itself, the
partial round is discarded and a whole one runs. None of this depends on the kinds of operations.

The caller must run a whole round if anything but an attempt has changed since the bookmark.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from operator import attrgetter
from typing import Any

from ...schemas.messages.job_control import Results, RoundInput, RoundResult
from ...schemas.units import share_of
from ..records import Attempt, Job, Operation, Placement, Rollout, Task
from . import fit, reloads, spans
from .changes import JobChanges
from .readiness import needs_fetch
from .room import needs_destination
from .round import run_round
from .spans import Spans
from .state import JobState

# A whole round runs at least this often, in case some change has not signalled the job.
_LONGEST_BETWEEN_WHOLE_ROUNDS = 600.0
# A job's status names this many of the tasks that wait.
_NAMED = 3


def _all_fields(record: type, but: str) -> Callable[[Any], object]:
    """Any field that is added to a record is compared too, which errs towards whole rounds."""
    return attrgetter(*(each.name for each in fields(record) if each.name not in but.split()))


_JOB = _all_fields(Job, but="generation operations_made gate_reason waiting waiting_since")
_ROLLOUT = _all_fields(Rollout, but="updated")
_TASK = _all_fields(Task, but="index host generation reloaded sent_at address place")
_ATTEMPT = _all_fields(
    Attempt,
    but="index generation host ports gpus serial pid started_at run_started_at changed_at "
    "last_run_seconds",
)
_PLACEMENT = _all_fields(Placement, but="index host gpus gpu_shares ports taken_ports volume_id")
_OPERATION = _all_fields(Operation, but="number index created_at from_host to_host only_host")


@dataclass(frozen=True)
class Group:
    slots: Spans
    # How many of them a round reads: more than it can act on at once.
    sample: int


@dataclass(frozen=True)
class Bookmark:
    # A digest of all that concerns every slot.
    context: str
    whole_round_at: float
    active: Spans
    # By a digest of what their slots have in common.
    groups: dict[str, Group]


@dataclass(frozen=True)
class Part:
    """The slots to read for a round."""

    bookmark: Bookmark
    slots: list[int]
    # For each stand-in: its group's digest, and the slots that it stands in for.
    left_out: dict[int, tuple[str, Spans]]


def choose_part(
    bookmark: Bookmark, reported: Collection[int], given: RoundInput, now: float
) -> Part | None:
    """None if the round must be whole. `reported` are the slots whose attempts have changed."""
    is_old = not 0 <= now - bookmark.whole_round_at < _LONGEST_BETWEEN_WHOLE_ROUNDS
    # A cleanup concerns only its own slot. Other results are by host, and may concern any slot.
    has_results = given.results != Results(cleaned=given.results.cleaned)
    if is_old or given.resend or has_results:
        return None
    slots, left_out = {*spans.members(bookmark.active), *reported}, {}
    for digest, group in bookmark.groups.items():
        first, rest = spans.split(spans.without(group.slots, reported), group.sample)
        slots.update(first)
        if rest:
            left_out[first[-1]] = (digest, rest)
    return Part(bookmark, sorted(slots), left_out)


def run_partial_round(
    loaded: JobState, given: RoundInput, part: Part
) -> tuple[JobChanges, RoundResult] | None:
    """`loaded` has the part's slots and no others. None if the round must be whole after all."""
    if _context(loaded) != part.bookmark.context:
        return None
    left_out = {index: rest for index, (_, rest) in part.left_out.items()}
    changes, result = run_round(replace(loaded, left_out=left_out), given)
    resting = _resting(changes)
    is_sound = (
        _context(changes.after) == part.bookmark.context
        and all(_digest(resting.get(i)) == digest for i, (digest, _) in part.left_out.items())
        and not (_has_limits(loaded) and changes.alters("host", "role"))
    )
    return (changes, result) if is_sound else None


def bookmark_after(changes: JobChanges, part: Part | None = None) -> Bookmark | None:
    """None if the next round must be whole. `part` is what this round read, unless it was whole."""
    state = changes.after
    if _needs_every_slot(state):
        return None
    resting = _resting(changes)
    alike: dict[str, list[int]] = {}
    for index, likeness in resting.items():
        alike.setdefault(likeness, []).append(index)
    at_once = state.max_unavailable + share_of(state.spec.update.max_surge, state.job.count)
    groups = {}
    for likeness, indexes in alike.items():
        left_out = [span for index in indexes for span in state.left_out.get(index, ())]
        sample = at_once + _NAMED if indexes[0] in state.operations else 1
        groups[_digest(likeness)] = Group(spans.of(indexes, left_out), sample)
    known = {*state.tasks, *(each.index for each in state.cleanups)}
    since = part.bookmark.whole_round_at if part else state.now
    bookmark = Bookmark(_context(state), since, spans.of(known - resting.keys()), groups)
    return bookmark if groups else None


def _needs_every_slot(state: JobState) -> bool:
    """Whether a decision about one slot of this job can depend on details of all the others."""
    # A controller is told of every task, and a task may be told where every other task is.
    references = [revision.references for revision in state.revisions.values()]
    if state.spec.controller or any(r.lists_tasks or state.job.name in r.jobs for r in references):
        return True
    if state.spec.type != "service" or any(work.kind != "backup" for work in state.open_work()):
        return True
    placed = [task for task in state.regular() if task.host]
    return _has_limits(state) and bool(fit.over_the_limits(state, placed))


def _has_limits(state: JobState) -> bool:
    """If all tasks are within these limits then so is any part, until one of them moves."""
    return bool(state.spec.placement.max_per_host or state.spec.placement.max_per_rack)


def _resting(changes: JobChanges) -> dict[int, str]:
    """The slots that the round has left alone and that only wait, each with its likeness."""
    state = changes.after
    changed: Iterable[Any] = (changes.tasks, changes.operations, changes.placements)
    active = {record.index for pairs in changed for pair in pairs for record in pair if record}
    active.update(each.index for each in state.cleanups)
    active.update(index for index, host in state.placements if host != state.tasks[index].host)
    active.update(reloads.unfinished(state))
    return {
        task.index: _likeness(state, task)
        for task in state.regular()
        if task.index not in active and _only_waits(state, task)
    }


def _only_waits(state: JobState, task: Task) -> bool:
    """It is up, and neither its host nor the allocator has anything to do for it."""
    host, op = state.host_of(task), state.operations.get(task.index)
    if not host or host.drains or host.over_committed or not host.ready or not state.is_up(task):
        return False
    if op is None:
        return True
    wants_room = op.to_host is None and needs_destination(state, op)
    return not (wants_room or needs_fetch(state, op))


def _likeness(state: JobState, task: Task) -> str:
    job, op, attempt = state.job, state.operations.get(task.index), state.attempts.get(task.index)
    is_new = max(task.generation, task.reloaded) > job.settled_generation
    age = (is_new, task.generation < job.restart_before)
    placement = _PLACEMENT(state.placement_of(task)), state.holds_volume(task)
    return repr((_TASK(task), age, placement, attempt and _ATTEMPT(attempt), op and _OPERATION(op)))


def _context(state: JobState) -> str:
    revisions = [
        (number, each.image_digest, each.renewed_by)
        for number, each in sorted(state.revisions.items())
    ]
    surroundings = [
        sorted(each.items())
        for each in (state.pools, state.required, state.referenced, state.healthy)
    ]
    return _digest(
        (_JOB(state.job), state.rollout and _ROLLOUT(state.rollout), revisions, surroundings)
    )


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
