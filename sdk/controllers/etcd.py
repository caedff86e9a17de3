"""`builtin: etcd`. Reads and changes the cluster through etcd's JSON gateway."""

import asyncio
from dataclasses import replace
from typing import TypeVar

import httpx
from pydantic import Field, ValidationError

from ...schemas.base import Message
from ...schemas.taskcontrol import Request, Response, Task
from ..controller import Controller, approve, hold
from . import wire
from .etcd_members import Change, Member, Roster, changes_for, overdue_changes
from .quorum import LOOK_AGAIN, Unsafe, View, changes_membership, next_turn, successor

LOOK_TIMEOUT = 2.0
CHANGE_TIMEOUT = 7.0
# Pauses between checks, while followers catch up and while an election runs.
CATCH_UP_PAUSES = (0.05, 0.25)
ELECTION_PAUSES = (1.0, 1.5)

Reply = TypeVar("Reply", bound=Message)


class _Header(Message):
    member_id: int


class _Status(Message):
    header: _Header
    leader: int = 0
    term: int = Field(default=0, alias="raftTerm")
    committed: int = Field(default=0, alias="raftIndex")
    applied: int = Field(default=0, alias="raftAppliedIndex")


class _Members(Message):
    members: list[Member] = Field(max_length=256)


class _Failure(Message):
    message: str


class Etcd(Controller):
    """Approves one member at a time, only while the others are caught up, and the leader last."""

    def __init__(self, port: str | None = None) -> None:
        self.port = port

    async def decide(self, request: Request) -> Response:
        if request.count == 0:
            return approve(request.pending)
        async with wire.http_client() as client:
            try:
                return await _decide(request, _Cluster(client, request, self.port))
            except (Unsafe, wire.NoAnswer) as obstacle:
                return hold(str(obstacle), retry_after=LOOK_AGAIN)


async def _decide(request: Request, cluster: "_Cluster") -> Response:
    view, roster = await cluster.read_state()
    warning = ""
    if overdue := overdue_changes(request, view, roster):
        try:
            await cluster.change(view, overdue)
        except wire.NoAnswer as error:
            warning = f"; {error}"
        view, roster = await cluster.read_state()
    if not request.pending:
        return approve([])

    turn = next_turn(request, view)
    reason = turn.reason + warning
    for operation in turn.operations:
        next_leader = successor(request, view) if operation.task == view.leader else None
        if next_leader is not None:
            await cluster.hand_over(view, roster.ids[next_leader])
            view = replace(view, leader=next_leader)
            reason += f", having handed over to task {next_leader}"
        if changes_membership(operation):
            await cluster.change(view, changes_for(request, view, roster, operation))
    return approve(turn.operations, reason, retry_after=LOOK_AGAIN)


class _Cluster:
    def __init__(self, client: httpx.AsyncClient, request: Request, port: str | None) -> None:
        self._client = client
        self._request = request
        self._port = port
        self._tasks = {task.index: task for task in request.tasks}
        self._client_ports: dict[int, str] = {}

    async def read_state(self) -> tuple[View, Roster]:
        statuses = await self._statuses(set(self._tasks))
        for pause in ELECTION_PAUSES:
            if statuses and self._request.pending and _leader(statuses) is None:
                await asyncio.sleep(pause)
                statuses = await self._statuses(set(statuses))
        answering, leader = frozenset(statuses), _leader(statuses)
        if leader is None:
            return View(None, answering, frozenset(), frozenset(), frozenset(self._tasks)), Roster()

        lead = statuses[leader]
        serving = frozenset(i for i, status in statuses.items() if status.leader == lead.leader)
        behind = {index for index in serving if statuses[index].applied < lead.committed}
        for pause in CATCH_UP_PAUSES:
            if behind:
                await asyncio.sleep(pause)
                again = await self._statuses(behind)
                behind -= {i for i, status in again.items() if status.applied >= lead.committed}

        listed = await self._read(
            leader, self._client_ports[leader], "cluster/member/list", _Members
        )
        roster = Roster(listed.members, {i: s.header.member_id for i, s in statuses.items()})
        slots = roster.slots(self._request, leader)
        members = frozenset(slots.values())
        if any(member.name and member.id not in slots for member in roster.members):
            # This unidentified member could be any task that did not answer, so count them all.
            members |= frozenset(self._tasks)
        return View(leader, answering, serving, serving - behind, members), roster

    async def change(self, view: View, changes: list[Change]) -> None:
        for change in changes:
            await self._command(view.leader, f"cluster/member/{change.verb}", change.body)

    async def hand_over(self, view: View, member_id: int) -> None:
        body: dict[str, object] = {"targetID": str(member_id)}
        await self._command(view.leader, "maintenance/transfer-leadership", body)

    async def _command(self, leader: int | None, path: str, body: dict[str, object]) -> None:
        assert leader is not None
        task, port = self._tasks[leader], self._client_ports[leader]
        try:
            status, reply = await wire.post(
                self._client, task, port, f"/v3/{path}", body, CHANGE_TIMEOUT
            )
        except wire.NoAnswer as error:
            raise wire.NoAnswer(f"etcd did not answer {path}: {error}") from error
        if status != 200:
            try:
                cause = _Failure.model_validate_json(reply).message[:200]
            except ValidationError:
                cause = f"status {status}"
            raise wire.NoAnswer(f"etcd refused {path}: {cause}")

    async def _statuses(self, indexes: set[int]) -> dict[int, _Status]:
        statuses = {}

        async def ask(task: Task) -> None:
            found = await wire.ask_client_port(
                task,
                self._client_ports.get(task.index, self._port),
                lambda port: self._read(task.index, port, "maintenance/status", _Status),
            )
            if found:
                self._client_ports[task.index], statuses[task.index] = found

        await asyncio.gather(*(ask(self._tasks[index]) for index in indexes))
        return statuses

    async def _read(self, index: int, port: str, path: str, shape: type[Reply]) -> Reply:
        try:
            _, reply = await wire.post(
                self._client, self._tasks[index], port, f"/v3/{path}", {}, LOOK_TIMEOUT
            )
            return shape.model_validate_json(reply)
        except (wire.NoAnswer, ValidationError) as error:
            raise wire.NoAnswer(f"task {index} gave no answer to {path}") from error


def _leader(statuses: dict[int, _Status]) -> int | None:
    """A former leader may still claim to lead, so take the claim with the latest term."""
    claims = [(s.term, i) for i, s in statuses.items() if s.leader == s.header.member_id]
    return max(claims)[1] if claims else None
