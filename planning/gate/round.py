"""One round of the gate: settle, propose, prepare, commit, offer, carry out."""

from ...schemas.messages.job_control import Offer, RoundInput, RoundResult
from ...schemas.names import controller_queue
from . import approval, commands, negotiation, readiness, rollout, room, spares
from .inputs import stamp_inputs, update_places
from .intents import propose
from .lifecycle import tidy_placements, vacate
from .progress import settle
from .slots import resize
from .state import JobState, name_tasks

_SLOWEST_POLL = 60.0


def run_round(state: JobState, given: RoundInput) -> RoundResult:
    """Changes `state` in place. The store commits it before anything in the result is acted on."""
    answer = given.news.answer
    readiness.record_fetches(state, given.news.fetched)
    commands.record_deliveries(state, given)
    settle(state)
    rollout.judge_failure(state)
    if answer:
        negotiation.apply_choices(state, answer)
    prepare(state)

    if answer:
        negotiation.commit_answer(state, answer)
    _commit_the_rest(state)
    if state.approved:
        prepare(state)
        _commit_the_rest(state)
        stamp_inputs(state)
    rollout.judge_success(state)

    wanting = room.wanting_room(state)
    result = RoundResult(allocate=bool(wanting))
    if state.spec.controller:
        # What the allocator is about to make ready belongs in the same offer.
        incomplete = any(not op.no_room and op.gated for op in wanting)
        result.offer = _offer(state, calling=given.calling or incomplete)
    else:
        state.ended, state.job.offer, state.job.controller_fault = [], None, ""
    commands.add_commands(state, given, result)
    _conclude(state)
    result.again = state.again
    return result


def prepare(state: JobState) -> None:
    """Derives the operations, and finds which of them are ready."""
    resize(state)
    stamp_inputs(state)
    propose(state)
    if spares.drop_unwanted(state):
        resize(state)
        propose(state)
    if spares.add_spares(state):
        propose(state)
    room.review_destinations(state)
    readiness.review(state)


def _commit_the_rest(state: JobState) -> None:
    """Everything that does not wait for a controller's answer."""
    approval.enforce_deadlines(state)
    ready = approval.ready(state)
    approval.commit(state, [op for op in ready if not op.gated], by="")
    gated = [op for op in ready if op.gated]
    if state.spec.controller:
        all_went = approval.commit(state, [op for op in gated if op.overridden], "an operator")
    else:
        all_went = approval.commit(state, gated, "the budget")
    if not all_went:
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


def _conclude(state: JobState) -> None:
    _clear_holds(state)
    tidy_placements(state)
    update_places(state)
    job = state.job
    if job.goal == "delete":
        unfinished = any(task.role != "retired" for task in state.tasks.values())
        sweeping = any(not state.hosts[each.host].silent for each in state.leftovers)
        if not job.gone and not unfinished and not sweeping:
            job.gone = True
            state.note("job.deleted", "the job is deleted")
    waiting = _waiting(state)
    if not waiting:
        job.waiting_since = None
    elif state.approved or job.waiting_since is None:
        job.waiting_since = state.now
    job.waiting = waiting
    if state.operations or state.rolling_out:
        # Wake-ups bring nearly all news. This is the net under them, and it slackens with time.
        waited = state.now - (job.waiting_since or state.now)
        state.look_within(min(max(waited / 5, 2), _SLOWEST_POLL))


def _clear_holds(state: JobState) -> None:
    """Tells the holds' owners, through the placements, which slots are out of their way."""
    for task in state.tasks.values():
        host, placement = state.host_of(task), state.placement_of(task)
        if not host or not placement or not (host.holds or placement.cleared_for):
            continue
        op, hold = state.operations.get(task.index), host.drain
        in_the_way = state.drains_of(host) if state.is_live(task) else []
        if op is not None and op.state == "left":
            # Leaving it running was agreed for one hold. Another must wait for its own turn.
            in_the_way = [h for h in in_the_way if h.id != op.hold and h.impact != "network"]
        placement.cleared_for = [h.id for h in host.holds if h.drains and h not in in_the_way]
        # A task that a deadline stopped has no claim on a host that it will not come back to.
        evicted = hold is not None and hold.evicts
        idle = task.role == "regular" and not state.is_live(task) and not task.home
        if evicted and idle and state.may_move(task) and (op is None or op.to_host is None):
            if op:
                state.end(op, "cancelled")
            vacate(state, task, keep_volume=False)
            task.replacement = task.joining = state.spec.type == "service"
            state.look_within(0)


def _waiting(state: JobState) -> str:
    """The job's one sentence on what it waits for: what needs a person comes first."""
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
            alike = sorted(op.index for op in group if op.reason == first.reason)
            return f"{name_tasks(alike, most=3)}: {first.reason}"
    if state.rolling_out:
        return _behind(state)
    return ""


def _behind(state: JobState) -> str:
    behind = [task for task in state.regular() if not state.is_up(task) and not task.outcome]
    if not behind:
        return ""
    held = [
        f": {hold.owner} keeps task {task.index} down on {task.host}"
        for task in behind
        for hold in state.drains_of(state.host_of(task))
    ]
    return f"waits for {name_tasks(task.index for task in behind)} to be up{''.join(held[:1])}"
