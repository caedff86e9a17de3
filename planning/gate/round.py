"""One round of the gate.

It takes in what hosts have reported, derives each task's next operation and approves those that may
run. It returns the commands for hosts, and the next question for the job's controller.
"""

from ...schemas.messages.job_control import Offer, RoundInput, RoundResult
from ...schemas.names import controller_queue
from ..diff import name_some
from . import approval, commands, negotiation, readiness, reloads, rollout, room, surge, volume_work
from .changes import JobChanges
from .inputs import stamp_inputs, update_places
from .intents import propose
from .lifecycle import tidy_placements, vacate
from .progress import settle
from .slots import resize
from .state import JobState, name_tasks

_SLOWEST_POLL = 60.0
_POLL_WHILE_BLOCKED = 300.0


def run_round(before: JobState, given: RoundInput) -> tuple[JobChanges, RoundResult]:
    """The changes must be committed before any command in the result is sent."""
    state = before.draft()
    answer = given.results.answer
    readiness.record_fetches(state, given.results.fetched)
    commands.record_deliveries(state, given)
    settle(state)
    rollout.judge_failure(state)
    if answer:
        negotiation.apply_choices(state, answer)
    prepare(state)

    if answer:
        negotiation.commit_answer(state, answer)
    _approve_without_controller(state)
    if state.approved:
        prepare(state)
        _approve_without_controller(state)
        stamp_inputs(state)
    rollout.judge_success(state)

    wanting = room.wanting_room(state)
    if given.allocated:
        # On a busy scheduler a refusal's pause may be over already, and the job would never rest.
        wanting = [op for op in wanting if not (op.no_room and op.retry_at)]
    result = RoundResult(allocate=bool(wanting))
    if state.spec.controller:
        # Wait for the allocator, so that the operations it makes ready are in the same offer.
        incomplete = any(not op.no_room and op.gated for op in wanting)
        result.offer = _offer(state, calling=given.calling or incomplete)
    else:
        state.ended, state.job.offer, state.job.controller_fault = [], None, ""
    commands.add_commands(state, given, result)
    _conclude(state)
    result.again, result.details = state.again, _details(state)
    return JobChanges(before, state), result


def only_wants_room(changes: JobChanges, result: RoundResult) -> bool:
    """Whether the allocator may go on from this round's state before it has been committed.

    The allocator reads other placements from the database, and nothing may be waiting to be sent.
    """
    has_acted = changes.after.approved or changes.after.begun or result.offer or result.hosts()
    return result.allocate and not (has_acted or changes.placements or changes.cleanups)


def prepare(state: JobState) -> None:
    """Derives the operations, and finds which of them are ready."""
    resize(state)
    stamp_inputs(state)
    propose(state)
    if surge.drop_unwanted(state):
        resize(state)
        propose(state)
    if surge.add_tasks(state):
        propose(state)
    room.check_destinations(state)
    volume_work.follow(state)
    readiness.check(state)


def _approve_without_controller(state: JobState) -> None:
    """Approves the operations that need no answer from a controller."""
    approval.enforce_deadlines(state)
    ready = approval.ready(state)
    approval.commit(state, [op for op in ready if not op.gated], by="")
    gated = [op for op in ready if op.gated]
    if state.spec.controller:
        all_approved = approval.commit(state, [op for op in gated if op.overridden], "an operator")
    else:
        all_approved = approval.commit(state, gated, "the budget")
    if not all_approved:
        state.job.gate_reason = approval.budget_reason(state)
    elif all(op.state != "pending" for op in gated):
        state.job.gate_reason = ""


def _offer(state: JobState, *, calling: bool) -> Offer | None:
    controller = state.spec.controller
    request = negotiation.next_request(state, calling=calling)
    if request is None or controller is None:
        return None
    queue = controller_queue(state.job.entitlement, controller.name) if controller.name else None
    return Offer(request=request, queue=queue, timeout=controller.timeout)


def release_places(state: JobState) -> None:
    """Gives back what the tasks no longer need, and records where each now is."""
    _report_cleared_drains(state)
    tidy_placements(state)
    update_places(state)


def _conclude(state: JobState) -> None:
    release_places(state)
    job = state.job
    if job.goal == "delete":
        unfinished = any(task.role != "retired" for task in state.tasks.values())
        cleaning_up = any(not state.hosts[each.host].silent for each in state.cleanups)
        if not job.gone and not unfinished and not cleaning_up:
            job.gone = True
            state.note("job.deleted", "the job is deleted")
    waiting = _waiting(state)
    if not waiting:
        job.waiting_since = None
    elif state.approved or job.waiting_since is None:
        job.waiting_since = state.now
    job.waiting = waiting
    if _waits_for_a_person(state) or _waits_for_room(state):
        state.check_within(_POLL_WHILE_BLOCKED)
    elif state.operations or state.rolling_out:
        state.check_within(poll_interval(state))


def poll_interval(state: JobState) -> float:
    """A job polls in case a signal is lost, backing off to 60 s."""
    waited = state.now - (state.job.waiting_since or state.now)
    # An approved operation waits only for its host's reports, and those signal the job.
    quickest = 2 if state.pending() else 5
    return min(max(waited / 5, quickest), _SLOWEST_POLL)


def _waits_for_room(state: JobState) -> bool:
    """The scheduler keeps trying to place such a job, and signals it when that succeeds."""
    return 0 < len(room.starved(state)) == len(state.operations)


def _details(state: JobState) -> str:
    job, rollout = state.job, state.rollout
    progress = f"{rollout.updated} of {job.count} updated" if rollout and state.rolling_out else ""
    return "; ".join(filter(None, (progress, job.waiting))) or "nothing is pending"


def _waits_for_a_person(state: JobState) -> bool:
    """Only `promote` or `resume` can let anything go on, and both signal the job."""
    at_canary = state.rollout is not None and state.rollout.state == "canary"
    return (
        (at_canary or (state.job.paused and state.rolling_out))
        and all(
            op.state == "pending" and (room.is_paused(state, op) or op.cause == "rollout")
            for op in state.operations.values()
        )
        and not any(op.kind == "start" for op in state.operations.values())
    )


def _report_cleared_drains(state: JobState) -> None:
    """Records in each placement which drain requests its slot no longer blocks."""
    for task in state.tasks.values():
        host, placement = state.host_of(task), state.placement_of(task)
        if not host or not placement or not (host.drains or placement.cleared_for):
            continue
        op, drain = state.operations.get(task.index), host.active_drain
        in_the_way = state.drains_of(host) if state.is_live(task) else []
        if op is not None and op.state == "left":
            # It may keep running for one drain request only. Any other needs its own approval.
            in_the_way = [d for d in in_the_way if d.id != op.drain and d.impact != "network"]
        placement.cleared_for = [d.id for d in host.drains if d.is_active and d not in in_the_way]
        # A task that was stopped by a deadline gives up its place if it cannot return there.
        evicted = drain is not None and drain.evicts
        idle = task.role == "regular" and not state.is_live(task) and not task.home
        gives_up = state.may_start_empty(task) and not state.wants_copy(task)
        if evicted and idle and gives_up and (op is None or op.to_host is None):
            if op:
                state.end(op, "cancelled")
            vacate(state, task, keep_volume=False)
            task.replacement = task.joining = state.spec.type == "service"
            state.check_within(0)


def _waiting(state: JobState) -> str:
    """One sentence on what the job waits for. Anything that needs a person comes first."""
    pending, job = state.pending(), state.job
    is_ready = any(op.ready_since is not None for op in pending)
    if is_ready and not job.gate_reason:
        job.gate_reason = f"waits for {negotiation.controller_name(state)} to answer"
    if is_ready and job.controller_fault:
        return job.controller_fault
    stuck = [op for op in pending if op.reason and (op.blocked or op.no_room or op.fetch_error)]
    under_way = [op for op in state.operations.values() if op.state != "pending"]
    if is_ready and not stuck and not under_way:
        return job.gate_reason
    for group in (stuck, under_way, pending):
        if group:
            first = min(group, key=lambda op: op.index)
            alike = [op for op in group if (op.why, op.reason) == (first.why, first.reason)]
            tasks = name_tasks(sorted(op.index for op in alike), 3, state.number_of(alike))
            return f"{tasks}: {'; '.join(filter(None, (first.why, first.reason)))}"
    if state.rollout and state.rollout.state == "canary":
        return f"waits for the canary to be promoted with `tw job promote {job.name}`"
    return reloads.describe_failures(state) or _why_tasks_are_down(state)


def _why_tasks_are_down(state: JobState) -> str:
    down = [task for task in state.regular() if not state.is_up(task) and not task.outcome]
    drained = [
        f": {drain.owner} keeps task {task.index} down on {task.host}"
        for task in down
        for drain in state.drains_of(state.host_of(task))
    ]
    if down and (drained or state.rolling_out):
        tasks = name_tasks(task.index for task in down)
        return f"waits for {tasks} to be up{''.join(drained[:1])}"
    if silent := [t for t in down if t.host and state.hosts[t.host].state == "suspect"]:
        hosts = name_some({task.host or "" for task in silent}, most=3)
        return (
            f"{name_tasks((task.index for task in silent), most=3)}: no answer from {hosts}. "
            "Failover begins once a host is declared lost; see `tw host failover`"
        )
    if state.job.goal == "delete" and not state.job.gone and state.cleanups:
        return f"waits for {name_some({each.host for each in state.cleanups})} to clean up after it"
    return ""
