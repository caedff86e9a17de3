"""`builtin: zookeeper`. Reads the members' state with the commands `srvr` and `conf`."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...schemas.taskcontrol import Request, Response, Task
from ..access import TaskAccess
from ..controller import Controller, approve
from .credentials import Credentials
from .quorum import LOOK_AGAIN, Turn, Unsafe, View, changes_membership, next_turn
from .wire import NoAnswer, Wire, ask_each, excerpt, exchange
from .zookeeper_members import Change, Ensemble

LOOK_TIMEOUT = 2.0
RECONFIG_TIMEOUT = 20.0
CATCH_UP_PAUSE = 0.25
ELECTION_PAUSE = 2.0
# The low half of a zxid counts the transactions of its epoch.
_COUNTER = 2**32 - 1


@dataclass(frozen=True)
class _Status:
    port: str
    # None while the member looks for a leader or syncs from it.
    mode: str | None
    zxid: int


class ZooKeeper(Controller):
    """Followers first, one at a time, and the leader last.

    With `reconfig`, a command that `agents` runs inside a member, it also changes the membership.
    """

    def __init__(
        self,
        port: str | None = None,
        reconfig: list[str] | None = None,
        agents: TaskAccess | None = None,
        wire: Wire | None = None,
    ) -> None:
        if reconfig and agents is None:
            raise ValueError("reconfig needs agents to run it")
        self.port = port
        self.reconfig = reconfig
        self.agents = agents
        self.wire = wire or Wire()

    async def decide(self, request: Request) -> Response:
        if request.count == 0:
            return approve(request.pending)
        view, statuses = await self._read_state(request)
        turn = next_turn(request, view)
        if self.reconfig and view.leader is not None:
            try:
                turn = await self._update_membership(request, view, statuses)
            except (Unsafe, NoAnswer) as obstacle:
                # Still allow repairs and rollouts: one of them may be what makes reconfig work
                # again.
                repairs = tuple(
                    op
                    for op in turn.operations
                    if op.kind == "restart"
                    and (op.cause == "rollout" or op.task not in view.serving)
                )
                turn = Turn(repairs, str(obstacle))
        return approve(turn.operations, turn.reason, retry_after=LOOK_AGAIN, last=view.last)

    async def _update_membership(
        self, request: Request, view: View, statuses: dict[int, _Status]
    ) -> Turn:
        """Chooses the next operations, and makes the membership change that they need."""
        assert view.leader is not None
        tasks = {task.index: task for task in request.tasks}
        ensemble = await self._ensemble(tasks[view.leader], statuses)
        observing = {index for index, status in statuses.items() if status.mode == "observer"}
        if overdue := ensemble.overdue_change(request, view, observing):
            await self._change(tasks, view, statuses, overdue)
            return Turn((), f"the ensemble has just taken in task {overdue.index}")
        if len(request.tasks) > request.count:
            view = replace(view, members=view.members.intersection(ensemble.servers))
        turn = next_turn(request, view)
        for operation in filter(changes_membership, turn.operations):
            if change := ensemble.change_for(view, operation):
                await self._change(tasks, view, statuses, change)
        return turn

    async def _read_state(self, request: Request) -> tuple[View, dict[int, _Status]]:
        statuses, faults = await self._statuses(request.tasks)
        if statuses and request.pending and _leader(statuses) is None:
            await asyncio.sleep(ELECTION_PAUSE)
            statuses, faults = await self._statuses(request.tasks)
        leader = _leader(statuses)
        serving = frozenset(i for i, s in statuses.items() if s.mode and leader is not None)
        # A new leader's zxid runs ahead of its followers' until the first write.
        target = 0 if leader is None else statuses[leader].zxid
        behind = {i for i in serving if statuses[i].zxid < target and target & _COUNTER}
        if behind:
            await asyncio.sleep(CATCH_UP_PAUSE)
            again, _ = await self._statuses(task for task in request.tasks if task.index in behind)
            behind -= {index for index, status in again.items() if status.zxid >= target}
        members = frozenset(task.index for task in request.tasks)
        view = View(leader, frozenset(statuses), serving, serving - behind, members, faults)
        return view, statuses

    async def _statuses(self, tasks: Iterable[Task]) -> tuple[dict[int, _Status], dict[int, str]]:
        return await ask_each(tasks, {}, self.port, "client", self._srvr)

    async def _change(
        self, tasks: dict[int, Task], view: View, statuses: dict[int, _Status], change: Change
    ) -> None:
        assert self.agents and self.reconfig
        helpers = (view.caught_up & view.members) - {change.index}
        if not helpers:
            raise Unsafe(f"no other member is there to reconfigure task {change.index}")
        helper = view.leader if view.leader in helpers else min(helpers)
        assert helper is not None
        try:
            command = [*self.reconfig, *change.arguments]
            _, output = await self.agents.run(helper, command, RECONFIG_TIMEOUT)
        except Exception as error:
            output = str(error) or "no answer in time"
        # ZooKeeper's shell exits with 0 after most failures, so check the resulting member list.
        ensemble = await self._ensemble(tasks[helper], statuses)
        if ensemble.servers.get(change.index) != change.server:
            said = output.strip()[-200:]
            raise Unsafe(f"reconfig {' '.join(change.arguments)} has not taken effect: {said}")

    async def _srvr(self, task: Task, port: str) -> _Status:
        async def ask(using: Credentials) -> _Status:
            reply = await exchange(task, port, b"srvr", LOOK_TIMEOUT, using)
            mode = re.search(r"^Mode: (leader|follower|observer|standalone)$", reply, re.M)
            zxid = re.search(r"^Zxid: 0x([0-9a-f]{1,16})$", reply, re.M)
            if mode and zxid:
                return _Status(port, mode[1], int(zxid[1], 16))
            if "not currently serving" in reply or "Mode: read-only" in reply:
                return _Status(port, None, 0)
            raise NoAnswer(f"not ZooKeeper's answer to srvr: {excerpt(reply)}")

        return await self.wire.with_credentials(task, ask)

    async def _ensemble(self, member: Task, statuses: dict[int, _Status]) -> Ensemble:
        port = statuses[member.index].port
        try:
            conf = await self.wire.with_credentials(
                member, lambda using: exchange(member, port, b"conf", LOOK_TIMEOUT, using)
            )
        except NoAnswer as error:
            raise NoAnswer(f"task {member.index} did not answer conf: {error}") from error
        return Ensemble.parse(conf, member, port)


def _leader(statuses: dict[int, _Status]) -> int | None:
    claims = [(s.zxid, i) for i, s in statuses.items() if s.mode in ("leader", "standalone")]
    return max(claims)[1] if claims else None
