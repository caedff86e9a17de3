"""Fits attempts that were found running into a job's slots, so that nothing has to restart."""

from collections.abc import Collection, Sequence

from .inputs import UNSTAMPED, update_places
from .records import Attempt, Leftover, Placement, Task
from .state import JobState


def take_in(
    state: JobState, found: Sequence[Attempt], undecided: Collection[int]
) -> list[Placement]:
    """Returns the placements that are given up. The found attempts' own are yet to be made."""
    job, before = state.job, dict(state.placements)
    # These were derived from a past that the fleet has left behind.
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
    vanished = [
        task
        for task in state.regular()
        if not (state.is_live(task) or state.holds_volume(task) or task.outcome)
        and task.index not in undecided
    ]
    for task in vanished[: max(0, sum(1 for _ in state.regular()) - job.count)]:
        _empty_slot(state, task.index, task.generation, None)
        del state.tasks[task.index]
    job.count = max(job.count, sum(1 for _ in state.regular()))
    for index, host in list(state.placements):
        op = state.operations.get(index)
        if host not in (state.tasks[index].host, op and op.to_host):
            del state.placements[index, host]
    return [placement for key, placement in before.items() if key not in state.placements]


def _empty_slot(state: JobState, index: int, up_to: int, new_host: str | None) -> None:
    """Deletes no volume: only a host's word says that the slot has left it."""
    state.operations.pop(index, None)
    old = state.attempts.pop(index, None)
    if old and old.host != new_host:
        state.leftovers.append(Leftover(index, up_to, old.host, may_run=old.state != "exited"))
    for key in [key for key in state.placements if key[0] == index]:
        del state.placements[key]


def conclude(state: JobState) -> None:
    job = state.job
    if not state.rolling_out:
        job.settled_generation = job.generation
        if state.spec.type != "batch":
            job.restart_before = 0
    if state.spec.schedule:
        job.restart_before = job.restart_before or 1
    for task in state.tasks.values():
        if task.serving:
            task.inputs = UNSTAMPED
    update_places(state)
