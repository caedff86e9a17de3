"""TaskControl: when to call a job's controller, what to ask, and how to apply its answer."""

import re
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from ...schemas import taskcontrol as tc
from ...schemas.messages.job_control import Answer
from ..records import DrainRequest, Operation
from . import approval
from .inputs import place_of
from .readiness import needs_fetch
from .state import JobState
from .volume_work import travels_with_data

# An answer that comes this long after the call's own timeout is out of date, and is ignored.
_ANSWER_GRACE = 15.0
_AFTER_FAULT = 2.0
# How long to keep calling a failing controller only to report completed operations.
_RESULTS_TIMEOUT = 60.0
# How long an offer waits for slower hosts' images, so that the controller chooses among all.
_FETCH_TIMEOUT = 60.0
_MAX_REASON = 500


def controller_name(state: JobState) -> str:
    controller = state.spec.controller
    return f"controller {controller.name or controller.builtin}" if controller else "the budget"


def _current(state: JobState, answer: Answer) -> dict[str, Any] | None:
    """The offer that this answers, if it is still the open one."""
    offer, controller = state.job.offer, state.spec.controller
    if not offer or not controller or not offer["open"] or answer.sequence != state.job.sequence:
        return None
    return offer if state.now - offer["at"] <= controller.timeout + _ANSWER_GRACE else None


def apply_choices(state: JobState, answer: Answer) -> None:
    """Records the controller's choices for drains. Call it before operations are derived."""
    if not _current(state, answer) or not answer.response or not answer.response.actions:
        return
    actions = answer.response.actions
    for task in state.regular():
        host, op = state.host_of(task), state.operations.get(task.index)
        choices = {}
        for drain in host.drains if host else ():
            for_task = actions.get(state.operation_id(op)) if op and op.drain == drain.id else None
            choice = for_task or actions.get(drain.owner) or task.choices.get(str(drain.id))
            if choice:
                choices[str(drain.id)] = choice
        task.choices = choices


def commit_answer(state: JobState, answer: Answer) -> None:
    offer, job, who = _current(state, answer), state.job, controller_name(state)
    if offer is None:
        return
    response = answer.response
    if response is None:
        fault = f"{who} {answer.fault}"
        if not job.controller_fault:
            state.note("controller.failed", fault)
        job.controller_fault = job.gate_reason = fault
        job.offer = offer | {"open": False, "next_at": state.now + _AFTER_FAULT}
        return
    state.ended = [op for op in state.ended if (op.ended_at or 0) > offer["at"]]
    reason = " ".join("".join(filter(_is_text, response.reason or "")).split())[:_MAX_REASON]
    acknowledged, unknown = _acknowledged(state, response)
    job.controller_fault, earlier = "", job.gate_reason
    job.gate_reason = f"held by {who}" + (f": {reason}" if reason else "")
    if unknown:
        job.gate_reason += f" (it acknowledged {unknown} id(s) that were not offered)"
    pause = _pause(state) if response.retry_after is None else min(response.retry_after, 300)
    job.offer = offer | {
        "open": False,
        "next_at": state.now + max(pause, 0.1),
        # Maintenances read these two to order their hosts.
        "last": sorted(state.tasks.keys() & (response.last or ())),
        "answered_drain": offer.get("newest_drain", 0),
    }
    if not offer["pending"]:
        # Nothing was offered, so the controller has not refused anything.
        job.gate_reason = ""
    elif not set(state.unhealthy()) <= set(offer["down"]):
        job.gate_reason = f"a task went down while {who} was deciding; asking again"
    elif not approval.commit(state, acknowledged, who, reason):
        job.gate_reason = approval.budget_reason(state)
    elif not acknowledged and _without_numbers(earlier) != _without_numbers(job.gate_reason):
        state.note("controller.held", job.gate_reason, reason=reason)


def _is_text(character: str) -> bool:
    return character.isprintable() or character.isspace()


def _without_numbers(sentence: str) -> str:
    return re.sub("[0-9]+", "", sentence)


def _acknowledged(state: JobState, response: tc.Response) -> tuple[list[Operation], int]:
    """Returns the acknowledged operations that are still ready, and the number of unknown ids."""
    actions = response.actions or {}
    by_id = {state.operation_id(op): op for op in state.operations.values()}
    # Choosing to leave a task running is consent to the maintenance.
    consent = [id_ for id_, op in by_id.items() if op.leave and actions.get(id_) == "leave"]
    found = []
    for id_ in dict.fromkeys([*response.ack, *consent]):
        op = by_id.get(id_)
        if op is None or op.state != "pending" or op.ready_since is None:
            continue
        chosen = op.kind == "stop" and (actions.get(id_) or _notice_choice(state, op, actions))
        if op.ready_since < state.job.sequence or chosen in ("stop_in_place", "leave"):
            found.append(op)
    ours = re.compile(re.escape(state.job.name) + r"\.[0-9]+")
    return found, sum(not ours.fullmatch(id_) for id_ in response.ack)


def _notice_choice(state: JobState, op: Operation, actions: dict[str, tc.Action]) -> str | None:
    drain = state.hosts[op.from_host].active_drain if op.from_host else None
    return actions.get(drain.owner) if drain and drain.id == op.drain else None


def _pause(state: JobState) -> float:
    """The longer the operations have waited, the less often the controller is asked."""
    newest = max((op.created_at for op in state.operations.values()), default=state.now)
    return min(max((state.now - newest) / 60, 1), 30)


def next_request(state: JobState, *, calling: bool) -> tc.Request | None:
    """The call to make now, if one is due."""
    job, offer = state.job, state.job.offer or {}
    offered = [] if _awaits_images(state) else [op for op in approval.ready(state) if op.gated]
    notices, down = _notices(state), state.unhealthy()
    content = (
        [(op.number, op.ready_since) for op in offered],
        [op.number for op in state.ended],
        [notice.model_dump(mode="json") for notice in notices],
        down,
    )
    digest = sha256(repr(content).encode()).hexdigest()[:16]
    undelivered = bool(job.controller_fault or offer.get("open"))
    fresh_results = any(state.now - (op.ended_at or 0) < _RESULTS_TIMEOUT for op in state.ended)
    must_call = bool(offered) or (undelivered and (fresh_results or bool(notices)))
    changed = digest != offer.get("digest") and (any(content) or bool(offer.get("down")))
    if calling or not (must_call or changed):
        return None
    wait = offer.get("next_at", 0) - state.now
    if wait > 0 and (job.controller_fault or not changed):
        state.check_within(wait)
        return None
    job.sequence += 1
    job.offer = {
        "open": True,
        "at": state.now,
        "next_at": state.now + _AFTER_FAULT,
        "digest": digest,
        "down": down,
        "pending": len(offered),
        "newest_drain": max(
            (d.id for host in state.hosts.values() for d in host.drains), default=0
        ),
        "last": offer.get("last", []),
        "answered_drain": offer.get("answered_drain", 0),
    }
    return tc.Request(
        job=job.name,
        sequence=job.sequence,
        count=job.count if job.goal == "run" else 0,
        budget=approval.budget(state, offered),
        pending=[tc.Operation(**_described(state, op)) for op in offered],
        completed=[
            tc.CompletedOperation(**_described(state, op), outcome=op.outcome or "done")
            for op in state.ended
        ],
        notices=notices,
        unhealthy=down,
        tasks=_members(state),
    )


def _awaits_images(state: JobState) -> bool:
    for op in state.pending():
        if op.gated and not op.fetch_error and needs_fetch(state, op):
            remaining = op.created_at + _FETCH_TIMEOUT - state.now
            if remaining > 0:
                state.check_within(remaining)
                return True
    return False


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _described(state: JobState, op: Operation) -> dict[str, Any]:
    to: dict[str, Any] | None = None
    if op.kind == "move" and op.surge_index in state.tasks:
        to = place_of(state, state.tasks[op.surge_index])
    elif op.kind in ("start", "move") and op.to_host in state.hosts:
        placement = state.placements.get((op.index, op.to_host))
        address, ports = state.hosts[op.to_host].address, placement.ports if placement else {}
        to = {"host": op.to_host, "address": address, "ports": ports}
    return {
        "id": state.operation_id(op),
        "kind": "restart" if op.kind == "reload" else op.kind,
        "reload": op.kind == "reload",
        "cause": op.cause,
        "task": op.index,
        "host": op.from_host,
        "to": to,
        "deadline": _time(op.deadline),
        "keeps_data": op.keeps_data,
    }


def _members(state: JobState) -> list[tc.Task]:
    members = []
    for index, task in sorted(state.tasks.items()):
        place = place_of(state, task)
        if place:
            host = state.hosts[place["host"]]
            members.append(
                tc.Task(
                    index=index,
                    datacenter=host.datacenter,
                    rack=host.rack,
                    revision=task.revision,
                    healthy=state.is_up(task),
                    keeps_data=travels_with_data(state, task),
                    **place,
                )
            )
    return members


def _notices(state: JobState) -> list[tc.Notice]:
    """One notice for each owner of drain requests on the job's hosts. Its id is that owner."""
    affected: dict[str, list[tuple[int, DrainRequest]]] = {}
    for task in state.regular():
        for drain in state.hosts[task.host].drains if task.host else ():
            affected.setdefault(drain.owner, []).append((task.index, drain))
    return [
        tc.Notice(
            id=owner,
            tasks=sorted(index for index, _ in found),
            start=datetime.fromtimestamp(min(drain.starts_at for _, drain in found), UTC),
            end=_time(max((drain.ends_at for _, drain in found if drain.ends_at), default=None)),
            impact=found[0][1].impact,
        )
        for owner, found in sorted(affected.items())
    ]
