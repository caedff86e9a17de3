"""What would become of a job's tasks, found by running the gate ahead on a copy of the job.

The copy has ideal surroundings: a host that answers does at once what it is told, a new task turns
healthy, and the controller approves everything.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from ..schemas.messages.agent_api import SPEC_KEY
from ..schemas.plan import TaskFate
from . import drains
from .gate import approval, readiness, room
from .gate import round as gate
from .gate.changes import JobChanges
from .gate.progress import settle
from .gate.state import ROLLING, JobState
from .placement import Placer, reserve_room
from .records import DrainRequest, Event, Host, Operation

# A refusal can lead to a second choice, which is then tried too.
_ALLOCATIONS = 3
# A round takes longer the more tasks a job has, so a large job gets fewer. Operations that have
# not had their turn by then are reported as they stand.
_TASK_ROUNDS, _FEWEST_ROUNDS = 20_000, 3


@dataclass(frozen=True)
class Surroundings:
    # By the job's name. What it has booked counts for the next one.
    placer: Callable[[str], AbstractContextManager[Placer]]
    load_hosts: Callable[[Collection[str]], Mapping[str, Host]]


class Preview:
    """Only the operations that `concerns` picks are carried out and reported."""

    def __init__(
        self, state: JobState, around: Surroundings, concerns: Callable[[Operation], bool]
    ) -> None:
        self.before, self.state = state, state.draft()
        self.state.clients = {}  # They reload at once.
        self.events: list[Event] = []
        self._around, self._concerns = around, concerns
        self._done: dict[int, list[Operation]] = defaultdict(list)
        # The indexes on both sides of a surge. Later surge tasks use them again.
        self._replaced: set[int] = set()

    def run(self) -> None:
        for op in self.state.pending():
            op.retry_at = 0
        for task in self.state.tasks.values():
            task.not_before = 0
        with self._around.placer(self.state.job.name) as placer:
            placer.lock_entitlements(self.state.pools)
            for _ in range(max(_FEWEST_ROUNDS, _TASK_ROUNDS // (len(self.state.tasks) + 100))):
                self._change(placer, _prepare)
                self._find_room(placer)
                self._change(placer, self._approve)
                if not self.state.approved:
                    return
            self._change(placer, _prepare)

    def _change(self, placer: Placer, step: Callable[[JobState], None]) -> None:
        before, self.state = self.state, self.state.draft()
        step(self.state)
        self.events += self.state.events
        placer.give_back(JobChanges(before, self.state).placements)

    def _find_room(self, placer: Placer) -> None:
        for _ in range(_ALLOCATIONS):
            if not room.wanting_room(self.state):
                return
            changes = reserve_room(self.state, placer)
            state = self.state = changes.after
            chosen = {new.host for old, new in changes.placements if new and not old}
            known = state.hosts | {**self._around.load_hosts(chosen - state.hosts.keys())}
            # A host may have been claimed just now. It counts as set up at once.
            state.hosts = known | {
                name: replace(known[name], ready=True, pool=placer.hosts[name].ownership.pool)
                for name in chosen
            }
            self._change(placer, _prepare)

    def _approve(self, state: JobState) -> None:
        partners = {op.surge_index: op for op in state.pending() if op.surge_index is not None}

        def is_played(op: Operation) -> bool:
            # A rolling surge needs the same room over and over, so its first task stands for all.
            partner = partners.get(op.index)
            return self._concerns(partner or op) and not (partner and partner.cause in ROLLING)

        ready = [op for op in approval.ready(state) if is_played(op)]
        # Tasks that come back take turns, so one free place in the budget is enough for them all.
        if len(state.down()) < state.max_unavailable:
            approval.let_through(state, [op for op in ready if op.kind in ("restart", "move")])
        if len(state.down()) < max(state.max_unavailable, 1):
            approval.let_through(state, [op for op in ready if op.kind == "reload"])
        approval.commit(state, [op for op in ready if op.state == "pending" and not op.outcome], "")
        if not state.approved:
            approval.enforce_deadlines(state)
        for op in state.approved:
            if op.index not in self._replaced and op.index not in partners:
                self._done[op.index].append(_as_reported(state, op))
            if op.surge_index is not None:
                self._replaced |= {op.index, op.surge_index}

    def waiting(self) -> list[Operation]:
        """The operations that are left when nothing more can happen."""
        state = self.state
        return [
            op
            for index, op in sorted(state.operations.items())
            if op.state != "left" and index not in self._replaced and self._concerns(op)
            if state.tasks[index].role not in ("spare", "dropped")
            and (op.state == "pending" or index in self._done)
        ]

    def why_no_room(self, op: Operation) -> str:
        """Why the operation, or the surge task that it waits for, cannot be placed."""
        if op.surge_index is None or not (own := self.state.operations.get(op.surge_index)):
            return "" if op.to_host else op.no_room
        if own.no_room and not own.to_host and not self.state.max_unavailable:
            return f"max_unavailable is 0, and no replacement can start first: {own.no_room}"
        return ""

    def fates(self, also: Collection[int] = ()) -> list[TaskFate]:
        """Of every task to which anything happens, and of those in `also`."""
        kept = {each.volume_id for each in self.state.placements.values()}
        had = filter(None, map(self.before.placement_of, self.before.tasks.values()))
        kept |= {work.volume_id for work in self.state.volume_work if work.kind == "move"}
        wiped = {each.index for each in had if each.volume_id and each.volume_id not in kept}
        waiting = {op.index: op for op in self.waiting()}
        no_surge = next(filter(None, (self.why_no_room(op) for op in _surging(waiting))), "")
        is_spent = len(self.state.down()) >= self.state.max_unavailable
        return [
            self._fate(index, waiting.get(index), index in wiped, no_surge, is_spent)
            for index in sorted({*self._done, *waiting, *wiped, *also})
        ]

    def _fate(
        self, index: int, left: Operation | None, wiped: bool, no_surge: str, is_spent: bool
    ) -> TaskFate:
        state, done, earlier = self.state, self._done.get(index, []), self.before.tasks.get(index)
        fate = TaskFate(job=state.job.name, index=index, host=earlier and earlier.host)
        fate.deletes_data = wiped
        steps = done or ([_as_reported(state, left)] if left else [])
        if steps:
            first, last = steps[0], steps[-1]
            is_rerun = first.kind == "stop" and last.kind == "start"
            stays = is_rerun or (
                last.kind == "move" and fate.host == (last.to_host or last.only_host)
            )
            fate.action = "leave" if last.leave else "restart" if stays else last.kind
            fate.to = last.to_host if last.kind != "stop" else None
            fate.reason = "forced by the deadline" if first.forced else first.why
            fate.starts_first = last.surge_index is not None or (not done and last.start_first)
        if left:
            obstacle = no_surge if left.start_first else self._obstacle(left, is_spent)
            obstacle = left.blocked or obstacle
            fate.blocked, fate.reason = bool(obstacle) and not done, obstacle or fate.reason
            task = state.tasks[index]
            fate.deletes_data |= (
                left.kind == "move"
                and not (left.blocked or left.keeps_data)
                and state.holds_volume(task)
            )
        task_now = None if index in self._replaced else state.tasks.get(index)
        if task_now and task_now.role == "regular" and not task_now.outcome:
            is_to_come = left is not None and not fate.blocked and not done
            fate.stays_down = not state.is_healthy(task_now) and not is_to_come
        return fate

    def _obstacle(self, op: Operation, is_spent: bool) -> str:
        if op.ready_since is None:
            # Without an answer from the allocator, it has merely not had its turn.
            return "" if op.reason == readiness.NO_HOST_YET else op.reason
        is_held = is_spent and approval.costs_budget(self.state, op)
        return approval.budget_reason(self.state) if is_held else ""


def _surging(waiting: Mapping[int, Operation]) -> list[Operation]:
    return [op for op in waiting.values() if op.surge_index is not None]


def _as_reported(state: JobState, op: Operation) -> Operation:
    """For the gate, a task that has a surge task only stops. For its owner, it is replaced."""
    if op.surge_index is None:
        return replace(op)
    own = state.operations.get(op.surge_index)
    to = state.tasks[op.surge_index].host or (own and own.to_host)
    return replace(op, kind="restart" if op.cause in ROLLING else "move", to_host=to or None)


def _prepare(state: JobState) -> None:
    """The hosts do what they were told, and the gate derives what is needed next."""
    # A move takes two steps: its task exits, and then the new one turns healthy.
    for _ in range(2):
        for index, attempt in state.attempts.items():
            if state.hosts[attempt.host].silent:
                continue
            if not state.tasks[index].serving:
                state.attempts[index] = replace(attempt, state="exited", healthy=False)
            elif not attempt.serial:
                state.attempts[index] = replace(
                    attempt, state="running", serial=1, healthy=True, started_at=state.now
                )
            if state.tasks[index].reloaded:
                version = {SPEC_KEY: str(state.revisions[state.tasks[index].revision].task_version)}
                loaded = replace(state.attempts[index], received=version, loaded=version)
                state.attempts[index] = replace(loaded, reload_error="")
        settle(state)
        if _finish_copies(state):
            settle(state)
    state.cleanups = [each for each in state.cleanups if state.hosts[each.host].silent]
    for op in state.pending():
        op.fetched = True
    gate.prepare(state)
    if _finish_copies(state):
        gate.prepare(state)
    gate.release_places(state)


def _finish_copies(state: JobState) -> bool:
    """Volumes are copied at once, and old copies are not kept. Returns whether any work went on."""
    going = [
        work for work in state.open_work() if work.phase in ("copying", "finishing", "keeping")
    ]
    for work in going:
        work.ready = True
        if work.phase == "finishing":
            work.enter("verified", state.now)
        elif work.phase == "keeping":
            work.end("done", state.now)
    return bool(going)


def drain(previews: Sequence[Preview], hosts: Sequence[Host], owner: str, now: float) -> list[str]:
    """Takes the hosts through the rule for drains, as their owner would. Says what holds them up.

    The jobs' states must have these very hosts, whose requests are changed here.
    """

    def jobs_on(host: Host) -> list[JobState]:
        return drains.by_host([each.state for each in previews]).get(host.name, [])

    def begin(host: Host, request: DrainRequest) -> DrainRequest:
        if request.is_active:
            return request
        refusal = drains.why_not_begin(host.name, request, jobs_on(host), now)
        return replace(request, note=refusal) if refusal else drains.begin(request, now)

    def review(host: Host, request: DrainRequest) -> DrainRequest:
        jobs = jobs_on(host)
        is_stuck = request.is_active and drains.obstacles(host, request, jobs)
        return drains.check(host.name, request, jobs, now) if is_stuck else request

    def pass_deadline(host: Host, request: DrainRequest) -> DrainRequest:
        return begin(host, replace(request, deadline=now)) if request.deadline else request

    for stage in (begin, review, pass_deadline):
        for host in hosts:
            host.drains = [stage(host, d) if d.owner == owner else d for d in host.drains]
        for each in previews:
            each.run()
    notes = []
    for host in hosts:
        request = host.drain_of(owner)
        if request and (left := drains.obstacles(host, request, jobs_on(host))):
            notes.append(f"{host.name} would not become empty: {request.note or left[0].reason}")
    return notes
