"""What each task needs next, whatever the cause."""

from collections import Counter
from dataclasses import dataclass, replace

from ...schemas.features import FEATURES, VOLUME_COPY
from ...schemas.taskcontrol import Action, Cause, Kind
from ...schemas.units import share_of
from ..records import DrainRequest, Host, OperationKind, Task, VolumeWork, most_severe
from . import batch, fit
from .inputs import Inputs
from .progress import fence_reason
from .rollout import canary_allowance, misplaced, suits
from .state import JobState


@dataclass(frozen=True, slots=True)
class Intent:
    kind: OperationKind
    cause: Cause
    revision: int
    # What to do instead if there is no room for that.
    otherwise: Kind | None = None
    gated: bool = True
    drain: int | None = None
    leave: bool = False
    discard: bool = False
    start_first: bool = False
    only_host: str | None = None
    blocked: str = ""
    why: str = ""


def deadline_on(state: JobState, host: Host | None) -> float | None:
    # Nothing can be forced on a lost host: its tasks fail over instead.
    if host is None or host.lost or not host.drains:
        return None
    return min((drain.deadline for drain in state.drains_of(host) if drain.deadline), default=None)


def overfull_hosts(state: JobState) -> set[str | None]:
    """Hosts with a drain request that have more of the job's tasks than its budget."""
    asked = (task for task in state.regular() if task.host and state.hosts[task.host].drains)
    tasks = Counter(task.host for task in asked if state.is_member(task))
    return {host for host, count in tasks.items() if count > max(state.max_unavailable, 1)}


def action_for(state: JobState, task: Task, drain: DrainRequest, *, overfull: bool) -> Action:
    """What a service's task does about a drain: its controller's choice, or else the default."""
    if drain.evicts:
        return "move"
    chosen = task.choices.get(str(drain.id)) or drain.action
    if chosen and (chosen != "move" or state.may_move(task)):
        return chosen
    if not state.holds_volume(task) or (overfull and state.may_move(task)):
        return "move"
    return "leave" if drain.impact == "network" else "stop_in_place"


def stuck_volume(state: JobState, task: Task) -> str:
    command = f"tw job replace {state.job.name} --task {task.index} --discard-volume"
    slot, host, keep = f"{state.job.name} --task {task.index}", state.host_of(task), ""
    if host and state.wants_copy(task):
        keep = f". To take it along, {host.name} needs {FEATURES[VOLUME_COPY].needs}"
    elif host and host.lost and state.spec.backups:
        keep = f". To go on from a backup, run `tw volume restore {slot}`"
    elif host and not host.lost and (state.spec.type, task.role) == ("service", "regular"):
        keep = f". To take it along, run `tw volume move {slot} --to HOST`"
    return f"its volume is not movable{keep}. To give up its data, run `{command}`"


class Needs:
    def __init__(self, state: JobState) -> None:
        self.state = state
        self.misplaced = misplaced(state)
        self.overfull = overfull_hosts(state)
        self.inputs = Inputs(state)
        self._reloadable: dict[tuple[int, int], bool] = {}
        self.gang_is_broken = batch.gang_is_broken(state)
        spec = state.spec
        self.may_update = state.rolling_out and canary_allowance(state) != 0
        # A host that is moved to another rack can put too many of the tasks there.
        is_settled = state.rollout is not None and state.rollout.state == "succeeded"
        has_limit = spec.type == "service" and spec.placement.max_per_rack and is_settled
        self.crowded = fit.over_the_limits(state, fit.staying_tasks(state)) if has_limit else set()
        self.rolls_freely = (
            state.rolling_out and not state.job.paused and canary_allowance(state) is None
        )
        # A surge task runs beside the task that it replaces, under another index.
        interchangeable = spec.type == "service" and not (
            spec.volumes or spec.waits_for_fence or state.target.references.lists_tasks
        )
        self.surges = interchangeable and share_of(spec.update.max_surge, state.job.count) > 0
        # A controller, or a client of JOB-INDEX, may know tasks by index. Such a job surges only
        # if it sets `max_surge`.
        keeps_indexes = spec.controller is not None or spec.network == "private"
        self.moves_start_first = self.surges or (interchangeable and not keeps_indexes)

    def of(self, task: Task) -> Intent | None:
        """The most pressing need that can be met, or else the most pressing one."""
        state, host = self.state, self.state.host_of(task)
        if task.role == "retired":
            return None
        if task.role in ("leaving", "dropped"):
            gated = task.role == "leaving" and not self._lost_its_host(task, host)
            return Intent("stop", "scale", task.revision, gated=gated)
        if task.outcome:
            stop = Intent("stop", "failure", task.revision, gated=False)
            return stop if state.is_live(task) else None
        if state.spec.type == "batch" and state.rollout_failed and not state.is_live(task):
            blocked = f"its rollout failed; `tw job restart {state.job.name}` runs it anyway"
            return Intent("start", "rollout", task.revision, gated=False, blocked=blocked)
        if host is None:
            return self._first_start(task)
        if (work := state.requested_work(task)) and not task.discards_volume:
            return self._for_volume(task, host, work)
        drain = most_severe(state.drains_of(host)) if host.drains else None
        if host.lost and (host.fenced or not drain or state.is_live(task)):
            return self._after_loss(task, host)
        if drain:
            urgent = self._for_drain(task, host, drain)
            if not (urgent and urgent.blocked and task.serving) or deadline_on(state, host):
                return urgent
            other = self._while_running(task)
            return other if other and not other.blocked else urgent
        if not task.serving:
            return self._start_in_place(task, host)
        return self._while_running(task)

    def _for_volume(self, task: Task, host: Host, work: VolumeWork) -> Intent:
        """`tw volume move` or `tw volume restore`. Either starts the task on a new copy."""
        state = self.state
        may_run = host.lost and state.is_live(task) and not host.fenced
        blocked = fence_reason(host.name) if may_run and state.spec_of(task).waits_for_fence else ""
        # A restore whose host is lost may go anywhere.
        to = None if host.lost else work.to_host
        return Intent("move", "restart", task.revision, only_host=to, blocked=blocked)

    def _lost_its_host(self, task: Task, host: Host | None) -> bool:
        """Whether a system task's host is lost or has left the pool. Its stop needs no approval."""
        if task.home is None or host is None:
            return False
        spec = self.state.spec_of(task)
        in_pool = spec.placement.whole_fleet or host.pool == self.state.pools[spec.entitlement]
        return host.lost or not in_pool

    def _revision_to_restart_with(self, task: Task) -> int:
        """A task that is down keeps its revision, unless that cannot be placed or fetched."""
        state, op = self.state, self.state.operations.get(task.index)
        if not op or not self.rolls_freely or task.role != "regular" or state.spec.type == "batch":
            return task.revision
        stuck = op.state == "pending" and bool(op.no_room or op.fetch_error)
        return state.job.revision if stuck or state.is_current(op.revision) else task.revision

    def _revision_to_replace_with(self, task: Task, cause: Cause) -> int:
        """The task's current revision if that can be placed, and else the new one.

        Otherwise an operation for this cause and the rollout would block each other.
        """
        state, op = self.state, self.state.operations.get(task.index)
        if not op or op.cause != cause or not self.rolls_freely or task.role != "regular":
            return task.revision
        placing = op if op.surge_index is None else state.operations.get(op.surge_index, op)
        updates = placing.no_room or state.is_current(op.revision)
        return state.job.revision if updates else task.revision

    def _start_cause(self, task: Task) -> Cause:
        if task.has_run:
            return "failure"
        if task.role == "spare":
            return (task.request or {}).get("cause", "rollout")  # type: ignore[no-any-return]
        return "rollout" if self.state.rolling_out and not task.joining else "scale"

    def _first_start(self, task: Task) -> Intent:
        only_host = task.home or (task.request or {}).get("to")
        gated = task.joining and task.role == "regular"
        cause = self._start_cause(task)
        return Intent(
            "start", cause, self._revision_to_restart_with(task), gated=gated, only_host=only_host
        )

    def _start_in_place(self, task: Task, host: Host) -> Intent:
        state = self.state
        if task.discards_volume:
            return self._requested(task)
        if state.is_live(task):
            # Its host was lost during its stop and has come back, so it must be stopped first.
            return Intent("stop", "failure", task.revision, gated=False)
        ruled_out = state.spec.type == "service" and not suits(state, host)
        revision = self._revision_to_restart_with(task)
        unfit = self._for_changed_host(task, revision) if fit.why_unfit(state, task) else None
        if unfit and unfit.kind != "restart" and not unfit.blocked:
            return unfit
        if ruled_out and state.is_current(revision) and state.may_move(task):
            return Intent("move", "rollout", revision)
        placement = state.placement_of(task)
        cause = "maintenance" if placement and placement.cleared_for else self._start_cause(task)
        op = state.operations.get(task.index)
        if op and op.kind == "start":
            cause = op.cause
        gated, why = task.joining and not task.has_run, unfit.why if unfit else ""
        return Intent("start", cause, revision, gated=gated, why=why)

    def _after_loss(self, task: Task, host: Host) -> Intent | None:
        state = self.state
        if state.spec.type == "system":
            return None
        discard, blocked = task.discards_volume, ""
        if state.is_live(task) and state.spec_of(task).waits_for_fence and not host.fenced:
            blocked = fence_reason(host.name)
        elif not discard and not state.may_move(task):
            blocked = f"waits for {host.name} to return: {stuck_volume(state, task)}"
        if state.spec.type == "batch":
            return Intent("stop", "failure", task.revision, blocked=blocked)
        return Intent(
            "move",
            "failure",
            self._revision_to_restart_with(task),
            discard=discard,
            blocked=blocked,
        )

    def _for_drain(self, task: Task, host: Host, drain: DrainRequest) -> Intent | None:
        state = self.state
        live, kind = state.is_live(task), state.spec.type
        stop = Intent("stop", drain.cause, task.revision, drain=drain.id)
        discard = task.discards_volume
        stuck = drain.evicts and not discard and not state.may_move(task)
        if kind == "system":
            if drain.impact == "network":
                return replace(stop, leave=True, gated=False) if live else None
            blocked = f"stops last, once {host.name} is empty" if host.others_remain else ""
            return replace(stop, gated=False, blocked=blocked) if live else None
        if stuck:
            blocked = f"{drain.owner} would destroy it, and {stuck_volume(state, task)}"
            return replace(stop, kind="move", blocked=blocked)
        if kind == "batch":
            return stop if live or drain.evicts else None
        action = action_for(state, task, drain, overfull=host.name in self.overfull)
        # The drain's owner decides this for the whole host. See `planning/drains.py`.
        may_stay = any(each.stops_allowed for each in state.drains_of(host))
        if action != "move" and not discard:
            must_wait = task.serving and not may_stay
            blocked = f"waits until all of {host.name} can be emptied" if must_wait else ""
            return replace(stop, leave=action == "leave", blocked=blocked) if live else None
        return replace(
            stop,
            kind="move",
            revision=self._revision_to_replace_with(task, drain.cause)
            if live
            else self._revision_to_restart_with(task),
            otherwise="stop" if live and may_stay and not drain.destroys_state else None,
            discard=discard,
            start_first=self.moves_start_first and live,
        )

    def _while_running(self, task: Task) -> Intent | None:
        """What the owner has asked for goes first if it can, since it may be the cure."""
        if task.role == "spare":
            return None
        asked, repair = self._for_owner(task), self._for_changed_host(task, task.revision)
        if asked is None or repair is None:
            return asked or repair
        op = self.state.operations.get(task.index)
        # The canary may be full because of this task's own surge task.
        may_update = self.may_update or (
            op and op.cause == "rollout" and op.surge_index is not None
        )
        is_held = self.state.job.paused or (asked.cause == "rollout" and not may_update)
        return repair if is_held or asked.blocked else asked

    def _for_changed_host(self, task: Task, revision: int) -> Intent | None:
        state, host = self.state, self.state.host_of(task)
        assert host is not None
        why = fit.why_unfit(state, task)
        if not why and task.index in self.crowded:
            why = f"rack {host.rack} has more of the job's tasks than max_per_rack"
        if not why:
            return self._for_new_address(task, host)
        blocked = "" if state.may_move(task) else stuck_volume(state, task)
        if state.spec.type == "batch":
            return Intent("stop", "failure", revision, blocked=blocked, why=why)
        if task.home:
            blocked = "a system task cannot move; lower its `resources`, or repair the host"
        if blocked and fit.has_lost_a_gpu(state, task):
            # The host may have another GPU free.
            return Intent("restart", "failure", revision, why=why)
        start_first = self.moves_start_first and task.serving
        return Intent(
            "move", "failure", revision, start_first=start_first, blocked=blocked, why=why
        )

    def _for_new_address(self, task: Task, host: Host) -> Intent | None:
        """A task is told its address once, and the checks of its ports go there too."""
        state, revision = self.state, self.state.revisions[task.revision]
        if task.address in ("", host.address) or state.spec.type == "batch":
            return None
        if not (revision.spec.ports or revision.references.own_address):
            return None
        why = f"the address of {host.name} changed from {task.address} to {host.address}"
        start_first = self.surges and not state.max_unavailable
        return Intent("restart", "failure", task.revision, start_first=start_first, why=why)

    def _for_owner(self, task: Task) -> Intent | None:
        state = self.state
        if state.spec.type == "batch":
            return self._for_running_batch(task)
        if task.request and task.request["cause"] == "restart":
            return self._requested(task)
        renewed = state.renewed(task.revision)
        if renewed != task.revision and (state.is_current(renewed) or not self.rolls_freely):
            # A secret has changed, and no rollout is about to bring the task its new value.
            if self._can_reload(task, renewed):
                return Intent("reload", "restart", renewed)
            return Intent("restart", "restart", renewed, start_first=self.surges)
        may_relocate = state.spec.type == "service" and not state.holds_volume(task)
        if task.index in self.misplaced:
            blocked = ""
            if not state.may_move(task):
                blocked = f"the new revision rules {task.host} out, and {stuck_volume(state, task)}"
            start_first = self.moves_start_first
            return Intent(
                "move", "rollout", state.job.revision, start_first=start_first, blocked=blocked
            )
        if state.rolling_out and not state.is_current(task.revision):
            if self._can_reload(task, state.job.revision):
                return Intent("reload", "rollout", state.job.revision)
            otherwise: Kind | None = "move" if may_relocate else None
            return Intent(
                "restart", "rollout", state.job.revision, otherwise, start_first=self.surges
            )
        stale = self.inputs.digest(task.revision) not in (None, task.inputs)
        if stale or task.generation < state.job.restart_before:
            return Intent("restart", "restart", task.revision, start_first=self.surges)
        return self._requested(task) if task.request else None

    def _can_reload(self, task: Task, revision: int) -> bool:
        """A task that is not running loses nothing by a restart."""
        revisions, attempt = self.state.revisions, self.state.attempts.get(task.index)
        pair = (task.revision, revision)
        if pair not in self._reloadable:
            self._reloadable[pair] = revisions[task.revision].can_reload_to(revisions[revision])
        return self._reloadable[pair] and attempt is not None and attempt.state == "running"

    def _for_running_batch(self, task: Task) -> Intent | None:
        if self.gang_is_broken:
            return Intent("stop", "failure", task.revision, gated=False)
        if task.generation < self.state.job.restart_before or task.request:
            cause: Cause = "restart" if self.state.is_current(task.revision) else "rollout"
            return Intent("stop", cause, task.revision)
        return None

    def _requested(self, task: Task) -> Intent:
        """`tw job restart --task`, `tw job replace`, or a move by the rebalancer."""
        state, request = self.state, task.request or {}
        revision = task.revision
        if request["cause"] == "rebalance":
            start_first, to = self.moves_start_first, request["to"]
            return Intent("move", "rebalance", revision, only_host=to, start_first=start_first)
        if state.spec.type == "batch":
            return Intent("stop", "restart", revision)
        no_budget = self.surges and not state.max_unavailable
        if no_budget:
            revision = self._revision_to_replace_with(task, "restart")
        if request.get("kind") == "restart":
            return Intent("restart", "restart", revision, start_first=no_budget)
        if task.index in self.misplaced:
            revision = state.job.revision
        discard = bool(request.get("discard"))
        return Intent(
            "move",
            "restart",
            revision,
            "move",
            discard=discard,
            only_host=task.home,
            start_first=no_budget,
        )
