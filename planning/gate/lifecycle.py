"""The changes that a slot goes through: beginning an attempt, and giving a placement back."""

from ..accounts import exact_placement
from ..records import Attempt, Operation, PendingCleanup, Placement, Task
from .inputs import UNSTAMPED
from .state import JobState


def begin_attempt(state: JobState, task: Task, op: Operation) -> None:
    assert op.to_host is not None
    placement = state.placements[task.index, op.to_host]
    placement.charged = not state.revisions[op.revision].spec.placement.whole_fleet
    task.host = op.to_host
    take_revision(state, task, op.revision)
    task.generation, task.inputs = state.next_generation(), UNSTAMPED
    task.attached, task.serving, task.sent_at = True, True, 0
    task.restarts_told, task.address, op.state = 0, "", "starting"
    task.host_error, task.refused_since = "", None
    state.attempts.pop(task.index, None)
    if not state.hosts[op.to_host].agentless:
        attempt = Attempt(
            task.index, task.generation, task.host, task.revision, placement.ports, placement.gpus
        )
        state.attempts[task.index] = attempt
        state.begun.append(attempt)
    else:
        # No agent will report a start, and the task must still count against the budget.
        task.has_run = True


def take_revision(state: JobState, task: Task, revision: int) -> None:
    if revision != task.revision and state.spec.type != "batch":
        # The old revision's port conflicts must not count against the new one.
        task.failures = 0
    task.revision = revision


def leave_behind(state: JobState, task: Task, *, delete_volume: bool) -> None:
    """Adds a pending cleanup of the task's attempts, which is sent when its host is reachable."""
    placement, host = state.placement_of(task), state.host_of(task)
    if placement and host and not host.agentless:
        volume = placement.volume_id if delete_volume and placement.volume_id else None
        attempt = state.attempts.get(task.index)
        may_run = attempt is not None and attempt.state != "exited"
        state.cleanups.append(
            PendingCleanup(task.index, state.next_generation(), host.name, volume, may_run)
        )
    task.attached = task.serving = False
    state.attempts.pop(task.index, None)


def vacate(state: JobState, task: Task, *, keep_volume: bool) -> None:
    """Frees the task's placement. Call it only when the task has exited or its host is lost."""
    placement = state.placement_of(task)
    leave_behind(state, task, delete_volume=not keep_volume)
    if placement and placement.volume_id and keep_volume:
        _keep_only_volume(state, task, placement)
        return
    if placement:
        del state.placements[task.index, placement.host]
    task.host = None


def _keep_only_volume(state: JobState, task: Task, placement: Placement) -> None:
    placement.shape, placement.cpu, placement.memory = "", 0, 0
    placement.disk -= min(placement.disk, state.spec_of(task).resources.disk)
    # `ports` stays, so that the slot gets the same ones back if they are still free.
    placement.gpus, placement.gpu_shares, placement.taken_ports = [], [], []


def remove_slot(state: JobState, task: Task) -> None:
    vacate(state, task, keep_volume=not state.job.delete_volumes)
    task.role, task.request = "retired", None
    if task.host is None:
        del state.tasks[task.index]


def tidy_placements(state: JobState) -> None:
    """Drops reservations that no operation needs, and shrinks the rest to what runs in them."""
    for (index, host), placement in list(state.placements.items()):
        task, op = state.tasks.get(index), state.operations.get(index)
        reserved = op is not None and op.to_host == host and op.state != "starting"
        if task is None or task.host != host:
            if not reserved and not (task and state.keeps_old_copy(index, host)):
                del state.placements[index, host]
            elif task and not reserved and placement.shape:
                _keep_only_volume(state, task, placement)
            continue
        attempt = state.attempts.get(index)
        # While an attempt is being prepared, its predecessor may still run.
        if attempt and attempt.state in ("running", "backoff") and not reserved:
            revision = state.revisions[task.revision]
            exact_placement(placement, revision, attempt.ports, attempt.gpus)
        elif not attempt and not task.serving and not reserved and placement.shape:
            vacate(state, task, keep_volume=True)
