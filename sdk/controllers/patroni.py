"""`builtin: patroni`. Reads the cluster, and asks for switchovers, through Patroni's REST API.

Members register with Patroni and leave it by themselves, so there is no member list to change.
"""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import TypeVar
from urllib.parse import urlsplit

from pydantic import Field, ValidationError

from ...schemas.base import Message
from ...schemas.taskcontrol import Request, Response, Task
from ..controller import Controller, approve, hold
from .patroni_order import Cluster, next_step
from .quorum import LOOK_AGAIN, View
from .wire import NoAnswer, Wire, ask_each, excerpt, unexpected

LOOK_TIMEOUT = 3.0
SWITCHOVER_TIMEOUT = 15.0
DEMOTION_TIMEOUT = 10.0
# Pauses between checks, while replicas replay what the primary had written at the first.
CATCH_UP_PAUSES = (0.05, 0.25, 1.0)

Reply = TypeVar("Reply", bound=Message)


class _Log(Message):
    location: int | None = None
    received_location: int | None = None
    replayed_location: int | None = None
    paused: bool | None = None


class _Stream(Message):
    application_name: str | None = None
    state: str | None = None


class _About(Message):
    scope: str
    # Older releases leave it out.
    name: str | None = None


class _Status(Message):
    patroni: _About
    state: str
    role: str | None = None
    timeline: int | None = None
    xlog: _Log = Field(default_factory=_Log)
    # The replicas that stream from this member.
    replication: list[_Stream] = Field(default_factory=list)
    tags: dict[str, object] = Field(default_factory=dict)
    pause: bool = False

    @property
    def leads(self) -> bool:
        return self.state == "running" and self.role in ("primary", "master", "standby_leader")

    @property
    def may_be_promoted(self) -> bool:
        return not self.tags.get("nofailover") and self.tags.get("failover_priority") != 0

    def has_reached(self, location: int) -> bool:
        if not self.may_be_promoted:
            # Such a replica may delay its replay on purpose.
            return (self.xlog.received_location or 0) >= location
        return not self.xlog.paused and (self.xlog.replayed_location or 0) >= location


class _Member(Message):
    name: str
    role: str = ""
    api_url: str | None = None


class _Members(Message):
    members: list[_Member]


class _Config(Message):
    synchronous_mode: bool | str | None = None
    synchronous_mode_strict: bool | str | None = None


class Patroni(Controller):
    """Replicas first, one at a time and only while none lags. Then the primary is switched over."""

    def __init__(self, port: str | None = None, max_lag: int = 0, wire: Wire | None = None) -> None:
        self.port = port
        self.max_lag = max_lag
        self.wire = wire or Wire()

    async def decide(self, request: Request) -> Response:
        if request.count == 0:
            return approve(request.pending)
        api, last = _Api(self.wire, request, self.port), []
        try:
            cluster = await api.read_state(self.max_lag)
            step, last = next_step(request, cluster), cluster.view.last
            if step.switch_to is not None:
                await api.switch_over(cluster, step.switch_to)
                last = [step.switch_to]
        except NoAnswer as obstacle:
            return hold(str(obstacle), retry_after=LOOK_AGAIN, last=last)
        return approve(step.operations, step.reason, retry_after=LOOK_AGAIN, last=last)


class _Api:
    def __init__(self, wire: Wire, request: Request, port: str | None) -> None:
        self._wire, self._request, self._port = wire, request, port
        self._tasks = {task.index: task for task in request.tasks}
        self._ports: dict[int, str] = {}

    async def read_state(self, max_lag: int) -> Cluster:
        statuses, faults = await self._statuses(self._tasks)
        everyone, answering, nobody = frozenset(self._tasks), frozenset(statuses), frozenset[int]()
        # A former primary may still claim the role, so take the claim with the latest timeline.
        claims = [(status.timeline or 0, i) for i, status in statuses.items() if status.leads]
        if not claims:
            return Cluster(View(None, answering, nobody, nobody, everyone, faults))
        primary = max(claims)[1]
        members = (await self._ask(primary, "/cluster", _Members)).members
        config = await self._ask(primary, "/config", _Config)

        names = {i: self._name(i, status, members) for i, status in statuses.items()}
        streams = [stream for status in statuses.values() for stream in status.replication]
        streaming = {stream.application_name for stream in streams if stream.state == "streaming"}
        replicas = {
            i for i, s in statuses.items() if s.state == "running" and names[i] in streaming
        }
        serving = frozenset({primary, *replicas})
        for index in answering - serving:
            faults[index] = _why_not_serving(statuses[index], names[index])
        standbys = {m.name for m in members if m.role in ("sync_standby", "quorum_standby")}
        late = frozenset(index for index in replicas if names[index] in standbys)
        behind = await self._behind(statuses, primary, replicas - {primary}, max_lag)
        synchronous = _is_on(config.synchronous_mode)
        return Cluster(
            View(primary, answering, serving, serving - behind, everyone, faults, late),
            names,
            nofailover=frozenset(i for i, s in statuses.items() if not s.may_be_promoted),
            nosync=frozenset(i for i, s in statuses.items() if s.tags.get("nosync")),
            synchronous=synchronous,
            strict=synchronous and _is_on(config.synchronous_mode_strict),
            paused=statuses[primary].pause,
        )

    async def switch_over(self, cluster: Cluster, candidate: int) -> None:
        primary = cluster.view.leader
        assert primary is not None
        task, port = self._tasks[primary], self._ports[primary]
        body = {"leader": cluster.names[primary], "candidate": cluster.names[candidate]}
        try:
            status, reply = await self._wire.http(
                task, port, "POST", "/switchover", body, SWITCHOVER_TIMEOUT
            )
            if status != 200:
                raise NoAnswer(f"status {status}, {excerpt(reply.decode(errors='replace'))}")
        except NoAnswer as error:
            asked = f"asked task {primary} to switch over to task {candidate}"
            raise NoAnswer(f"{asked}: {error}") from error
        # Patroni now restarts the former primary as a replica. If it is told to stop meanwhile, it
        # may exit and leave that server running.
        with contextlib.suppress(TimeoutError, NoAnswer):
            async with asyncio.timeout(DEMOTION_TIMEOUT):
                while (await self._ask(primary, "/patroni", _Status)).state != "running":
                    await asyncio.sleep(0.25)

    async def _behind(
        self, statuses: dict[int, _Status], primary: int, replicas: set[int], max_lag: int
    ) -> set[int]:
        log = statuses[primary].xlog
        target = (log.location or log.replayed_location or 0) - max_lag
        behind = {index for index in replicas if not statuses[index].has_reached(target)}
        for pause in CATCH_UP_PAUSES:
            if behind and self._request.pending:
                await asyncio.sleep(pause)
                again, _ = await self._statuses(behind)
                behind -= {index for index, status in again.items() if status.has_reached(target)}
        return behind

    def _name(self, index: int, status: _Status, members: list[_Member]) -> str:
        """The task's name in Patroni. Empty if it is not a member."""
        task = self._tasks[index]
        port, own_name = task.ports[self._ports[index]], f"{self._request.job}-{index}"
        hosts = (task.address, f"[{task.address}]", task.host)
        for member in members:
            try:
                place = urlsplit(member.api_url or "").netloc
            except ValueError:
                continue
            if place in (f"{host}:{port}" for host in hosts) or place.startswith(f"{own_name}:"):
                return status.patroni.name or member.name
        return status.patroni.name or next((m.name for m in members if m.name == own_name), "")

    async def _statuses(self, indexes: Iterable[int]) -> tuple[dict[int, _Status], dict[int, str]]:
        return await ask_each(
            [self._tasks[index] for index in indexes],
            self._ports,
            self._port,
            "api",
            lambda task, port: self._get(task, port, "/patroni", _Status),
        )

    async def _ask(self, index: int, path: str, shape: type[Reply]) -> Reply:
        try:
            return await self._get(self._tasks[index], self._ports[index], path, shape)
        except NoAnswer as error:
            raise NoAnswer(f"{path} failed on task {index}: {error}") from error

    async def _get(self, task: Task, port: str, path: str, shape: type[Reply]) -> Reply:
        status, reply = await self._wire.http(task, port, "GET", path, None, LOOK_TIMEOUT)
        try:
            return shape.model_validate_json(reply)
        except ValidationError:
            raise NoAnswer(unexpected("Patroni", status, reply)) from None


def _is_on(setting: bool | str | None) -> bool:
    return str(setting).lower() in ("true", "on", "yes", "1", "quorum")


def _why_not_serving(status: _Status, name: str) -> str:
    if status.state != "running":
        return f"its PostgreSQL is {status.state[:40]}"
    if not name:
        return "no member has its address as restapi.connect_address, or the name JOB-INDEX"
    return "it does not stream from the primary"
