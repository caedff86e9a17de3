"""`builtin: etcd`. Reads and changes the cluster through etcd's JSON gateway."""

import asyncio
import re
from dataclasses import replace
from typing import TypeVar

from pydantic import Field, ValidationError

from ...schemas.base import Message
from ...schemas.taskcontrol import Request, Response, Task
from ..controller import Controller, approve, hold
from .credentials import Credentials
from .etcd_members import Change, Member, Roster, changes_for, overdue_changes
from .quorum import LOOK_AGAIN, Unsafe, View, changes_membership, next_turn, successor
from .wire import NoAnswer, Wire, ask_each, send, unexpected

LOOK_TIMEOUT = 2.0
CHANGE_TIMEOUT = 7.0
# Pauses between checks, while followers catch up and while an election runs.
CATCH_UP_PAUSES = (0.05, 0.25)
ELECTION_PAUSES = (1.0, 1.5)

_WANTS_LOGIN = re.compile(rb"user name is empty|permission denied|invalid auth token")
_NO_GATEWAY = (
    "etcd serves no JSON gateway there. With --config-file, etcd 3.4 needs "
    "`enable-grpc-gateway: true`; let that restart through with `tw job approve`"
)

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


class _Session(Message):
    token: str = Field(pattern="^[!-~]+$")


class Etcd(Controller):
    """Approves one member at a time, only while the others are caught up, and the leader last."""

    def __init__(self, port: str | None = None, wire: Wire | None = None) -> None:
        self.port = port
        self.wire = wire or Wire()

    async def decide(self, request: Request) -> Response:
        if request.count == 0:
            return approve(request.pending)
        cluster = _Cluster(self.wire, request, self.port)
        try:
            return await _decide(request, cluster)
        except (Unsafe, NoAnswer) as obstacle:
            return hold(str(obstacle), retry_after=LOOK_AGAIN, last=cluster.last)


async def _decide(request: Request, cluster: "_Cluster") -> Response:
    view, roster = await cluster.read_state()
    warning = ""
    if overdue := overdue_changes(request, view, roster):
        try:
            await cluster.change(view, overdue)
        except NoAnswer as error:
            warning = f"; {error}"
        view, roster = await cluster.read_state()
    if not request.pending:
        return approve([], last=view.last)

    turn = next_turn(request, view)
    reason = turn.reason + warning
    for operation in turn.operations:
        stops_leader = operation.task == view.leader and not operation.reload
        next_leader = successor(request, view) if stops_leader else None
        if next_leader is not None:
            await cluster.hand_over(view, roster.ids[next_leader])
            view = replace(view, leader=next_leader)
            reason += f", having handed over to task {next_leader}"
        if changes_membership(operation):
            await cluster.change(view, changes_for(request, view, roster, operation))
    return approve(turn.operations, reason, retry_after=LOOK_AGAIN, last=view.last)


class _Cluster:
    def __init__(self, wire: Wire, request: Request, port: str | None) -> None:
        self._wire = wire
        self._request = request
        self._port = port
        self._tasks = {task.index: task for task in request.tasks}
        self._client_ports: dict[int, str] = {}
        self._faults: dict[int, str] = {}
        self._tokens: dict[int, str] = {}
        # The leader as of the latest reading.
        self.last: list[int] = []

    async def read_state(self) -> tuple[View, Roster]:
        statuses = await self._statuses(set(self._tasks))
        for pause in ELECTION_PAUSES:
            if statuses and self._request.pending and _leader(statuses) is None:
                await asyncio.sleep(pause)
                statuses = await self._statuses(set(statuses))
        answering, leader = frozenset(statuses), _leader(statuses)
        if leader is None:
            nobody, everyone = frozenset[int](), frozenset(self._tasks)
            return View(None, answering, nobody, nobody, everyone, self._faults), Roster()

        self.last = [leader]
        lead = statuses[leader]
        serving = frozenset(i for i, status in statuses.items() if status.leader == lead.leader)
        behind = {index for index in serving if statuses[index].applied < lead.committed}
        for pause in CATCH_UP_PAUSES:
            if behind:
                await asyncio.sleep(pause)
                again = await self._statuses(behind)
                behind -= {i for i, status in again.items() if status.applied >= lead.committed}

        listed = await self._ask_leader(leader, "cluster/member/list", {}, _Members, LOOK_TIMEOUT)
        roster = Roster(listed.members, {i: s.header.member_id for i, s in statuses.items()})
        slots = roster.slots(self._request, leader)
        members = frozenset(slots.values())
        if any(member.name and member.id not in slots for member in roster.members):
            # This unidentified member could be any task that did not answer, so count them all.
            members |= frozenset(self._tasks)
        return View(leader, answering, serving, serving - behind, members, self._faults), roster

    async def change(self, view: View, changes: list[Change]) -> None:
        for change in changes:
            await self._ask_leader(
                view.leader, f"cluster/member/{change.verb}", change.body, Message
            )

    async def hand_over(self, view: View, member_id: int) -> None:
        body: dict[str, object] = {"targetID": str(member_id)}
        await self._ask_leader(view.leader, "maintenance/transfer-leadership", body, Message)

    async def _ask_leader(
        self,
        leader: int | None,
        path: str,
        body: object,
        shape: type[Reply],
        timeout: float = CHANGE_TIMEOUT,
    ) -> Reply:
        assert leader is not None
        task, port = self._tasks[leader], self._client_ports[leader]
        try:
            return await self._call(task, port, path, body, shape, timeout)
        except NoAnswer as error:
            raise NoAnswer(f"{path} failed on task {leader}: {error}") from error

    async def _statuses(self, indexes: set[int]) -> dict[int, _Status]:
        statuses, faults = await ask_each(
            [self._tasks[index] for index in indexes],
            self._client_ports,
            self._port,
            "client",
            lambda task, port: self._call(
                task, port, "maintenance/status", {}, _Status, LOOK_TIMEOUT
            ),
        )
        self._faults = {i: why for i, why in self._faults.items() if i not in indexes} | faults
        return statuses

    async def _call(
        self, task: Task, port: str, path: str, body: object, shape: type[Reply], timeout: float
    ) -> Reply:
        async def post(using: Credentials, path: str, body: object) -> tuple[int, bytes]:
            token = self._tokens.get(task.index)
            return await send(using, task, port, "POST", f"/v3/{path}", body, timeout, token)

        async def call(using: Credentials) -> Reply:
            status, reply = await post(using, path, body)
            # Logging in needs a quorum and a password hash, so wait until etcd asks for it.
            if status != 200 and _WANTS_LOGIN.search(reply):
                if using.user is None:
                    raise NoAnswer("etcd wants a user and a password: set controller.auth")
                self._tokens.pop(task.index, None)
                login = {"name": using.user, "password": using.password}
                session = _parse(_Session, *await post(using, "auth/authenticate", login))
                self._tokens[task.index] = session.token
                status, reply = await post(using, path, body)
            return _parse(shape, status, reply)

        return await self._wire.with_credentials(task, call)


def _parse(shape: type[Reply], status: int, reply: bytes) -> Reply:
    try:
        if status == 200:
            return shape.model_validate_json(reply)
        cause = f"etcd refused: {_Failure.model_validate_json(reply).message[:200]}"
    except ValidationError:
        cause = _NO_GATEWAY if status == 404 else unexpected("etcd", status, reply)
    raise NoAnswer(cause)


def _leader(statuses: dict[int, _Status]) -> int | None:
    """A former leader may still claim to lead, so take the claim with the latest term."""
    claims = [(s.term, i) for i, s in statuses.items() if s.leader == s.header.member_id]
    return max(claims)[1] if claims else None
