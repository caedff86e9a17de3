"""`builtin: probe`: asks the tasks themselves whether they may stop, and in what order."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import ValidationError

from ...schemas.base import Message
from ...schemas.controller import Controller as Settings
from ...schemas.controller import Drain
from ...schemas.taskcontrol import Operation, Request, Response
from ..access import Method, TaskAccess
from ..controller import Controller, approve, name_tasks
from .quorum import LOOK_AGAIN, leaves

MAX_CALLS_AT_ONCE = 64
# These mean that the probe itself is broken or missing, not that the task says no.
_BROKEN_STATUSES = (401, 404, 405, 500, 501, 502, 504)
_BROKEN_EXIT_CODES = (126, 127)


class Answer(Message):
    """A task's answer to the probe: its status or exit code, and optionally a JSON object."""

    safe: bool = True
    syncing: bool = False
    primary: bool = False
    order: float | None = None
    reason: str | None = None

    @property
    def rank(self) -> tuple[bool, float]:
        return self.primary, self.order or 0


@dataclass(frozen=True)
class Plan:
    # Starts, and operations on tasks that are down and cannot answer.
    free: list[Operation]
    # The operations that are next in order and fit the budget.
    due: list[Operation]
    reason: str | None = None
    # The tasks that say that they are primary.
    last: tuple[int, ...] = ()


def read_answer(succeeded: bool, output: str) -> Answer:
    lines = output.strip().splitlines() or [""]
    text = output.strip() if lines[0].startswith("{") else lines[-1]
    if not text.startswith("{"):
        return Answer(safe=succeeded, reason=lines[-1] or None)
    try:
        answer = Answer.model_validate_json(text)
    except ValidationError:
        return Answer(safe=False, reason="its answer is not the JSON that a probe should send")
    return answer.model_copy(update={"safe": answer.safe and succeeded})


def plan_stops(
    request: Request,
    answers: Mapping[int, Answer],
    draining: bool = False,
    faults: Mapping[int, str] | None = None,
) -> Plan:
    """A pure function. With `draining`, unsafe tasks are due too: a drain may make them safe.

    `faults` says why tasks have given no answer.
    """
    down = set(request.unhealthy)
    dead = down - answers.keys()
    free = [op for op in request.pending if op.kind == "start" or op.task in dead]
    stops = [op for op in request.pending if op.kind != "start" and op.task not in dead]
    if not stops:
        return Plan(free, [])
    if syncing := [index for index, answer in answers.items() if answer.syncing]:
        return Plan(free, [], f"waiting for {name_tasks(syncing)} to finish syncing")
    if silent := {task.index for task in request.tasks} - answers.keys() - down:
        why = f": {faults[min(silent)]}" if faults and min(silent) in faults else ""
        advice = f"If it cannot answer until it restarts, run `tw job approve {request.job}`"
        return Plan(free, [], f"no answer to the probe from {name_tasks(silent)}{why}. {advice}")

    first = min(answers[op.task].rank for op in stops)
    due, reason = [], None
    room = request.budget or int(not down and any(map(leaves, stops)))
    for operation in sorted(stops, key=lambda op: (op.task not in down, op.task)):
        index, answer = operation.task, answers[operation.task]
        # A task that is down and does not answer may be an earlier one that is still restarting.
        ranked = answer.primary or answer.order is not None
        earlier = dead or {i for i in down if answers[i].rank < answer.rank}
        repair = index in down and not answer.primary
        if answer.rank > first and not repair:
            continue
        if ranked and earlier and not repair:
            reason = reason or f"task {index} waits for {name_tasks(earlier)} to be back"
        elif not answer.safe and not draining:
            why = f": {answer.reason[:200]}" if answer.reason else ""
            reason = reason or f"task {index} is not safe to stop{why}"
        elif index in down or room > 0:
            room -= index not in down
            due.append(operation)
    if reason is None and len(due) < len(stops):
        reason = f"waiting for {name_tasks([op.task for op in due] or down)}, to keep the order"
        reason = reason if due or down else "the job's max_unavailable lets no task go down"
    return Plan(free, due, reason)


class Probe(Controller):
    def __init__(self, settings: Settings, agents: TaskAccess) -> None:
        self.settings = settings
        self.agents = agents

    async def decide(self, request: Request) -> Response:
        only_starts = all(op.kind == "start" for op in request.pending)
        if request.count == 0 or (only_starts and not request.notices):
            return approve(request.pending)
        drain = self.settings.drain
        plan = await self._plan(request, draining=drain is not None)
        if drain and plan.due:
            plan = await self._drain(request, plan, drain)
        return approve([*plan.free, *plan.due], plan.reason, retry_after=LOOK_AGAIN, last=plan.last)

    async def _drain(self, request: Request, plan: Plan, drain: Drain) -> Plan:
        replies, faults = await self._call_all(
            [op.task for op in plan.due], drain, "POST", share=1 / 2
        )
        done = (200, 204) if drain.http else (0,)
        drained = {index for index, (code, _) in replies.items() if code in done}
        # A broken hook must not block the repair of a task that is already down.
        drained.update(
            op.task for op in plan.due if op.task in request.unhealthy and op.task not in replies
        )
        waiting = [op.task for op in plan.due if op.task not in drained]
        reason = f"waiting for {name_tasks(waiting)} to drain" if waiting else None
        if unheard := [index for index in waiting if index not in replies]:
            reason = f"no answer to the drain hook from {name_tasks(unheard)}: {faults[unheard[0]]}"
        elif waiting:
            reason = f"{reason}: {_describe(drain, *replies[waiting[0]])}"
        if not drained:
            return Plan(plan.free, [], reason, plan.last)
        # Probe again, because a drain may have moved a role or made replicas start syncing.
        only_drained = [op for op in plan.due if op.task in drained]
        after = await self._plan(request.model_copy(update={"pending": only_drained}))
        reason = after.reason or reason or plan.reason
        return Plan(plan.free, after.free + after.due, reason, after.last)

    async def _plan(self, request: Request, *, draining: bool = False) -> Plan:
        indexes = [task.index for task in request.tasks]
        replies, faults = await self._call_all(indexes, self.settings, "GET", share=1 / 6)
        answers = {
            index: read_answer(200 <= code < 300 if self.settings.http else code == 0, output)
            for index, (code, output) in replies.items()
        }
        primaries = tuple(index for index, answer in sorted(answers.items()) if answer.primary)
        return replace(plan_stops(request, answers, draining, faults), last=primaries)

    async def _call_all(
        self, indexes: list[int], hook: Settings | Drain, method: Method, share: float
    ) -> tuple[dict[int, tuple[int, str]], dict[int, str]]:
        """The replies within `share` of the controller's timeout, and why the others gave none."""
        timeout = self.settings.timeout * share
        port = hook.port or self.settings.port or ""
        slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        replies, faults = {}, {}

        async def call(index: int) -> None:
            try:
                async with slots, asyncio.timeout(timeout):
                    if hook.http:
                        reply = await self.agents.http(index, port, hook.http, method, "", timeout)
                    else:
                        reply = await self.agents.run(index, hook.command or [], timeout)
            except Exception as error:
                faults[index] = str(error)[:200] or f"no reply within {timeout:g}s"
                return
            broken = _BROKEN_STATUSES if hook.http else _BROKEN_EXIT_CODES
            if reply[0] in broken:
                faults[index] = _describe(hook, *reply)
            else:
                replies[index] = reply

        await asyncio.gather(*map(call, indexes))
        return replies, faults


def _describe(hook: Settings | Drain, code: int, output: str) -> str:
    last_line = "".join(output.strip().splitlines()[-1:])[:200]
    result = f"it answered with status {code}" if hook.http else f"it exited with code {code}"
    return f"{result} ({last_line})" if last_line else result
