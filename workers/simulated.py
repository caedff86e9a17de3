"""Many simulated hosts in one process: `python -m opentwine.workers.simulated FILE`.

FILE is JSON: `[{"facts": {"name": ...}, "token": ...}]`. TW_URL names the server.
"""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self

import uvloop
from pydantic import Field, TypeAdapter, ValidationError
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    PollActivityTaskQueueRequest,
    PollActivityTaskQueueResponse,
    RespondActivityTaskCompletedRequest,
    RespondActivityTaskFailedRequest,
)
from temporalio.service import ConnectConfig, RPCError, ServiceClient, WorkflowService

from ..activities.host import Step
from ..host.errors import SetupError
from ..host.heartbeat import Session
from ..host.link import RETRY_PAUSE, HttpClient, ServerLink
from ..host.relay import Emit, Questions
from ..host.settings import AgentSettings
from ..host.simulated import SimulatedHost
from ..schemas.base import Message
from ..schemas.errors import BadInput, Refusal
from ..schemas.inventory import HostFacts
from ..schemas.messages.agent_api import Usage
from ..schemas.messages.relay import Ask
from ..schemas.names import host_queue
from .agent import run_until_signalled
from .host_workers import Workers, gateway_addresses, gateway_tls

log = logging.getLogger("opentwine.simulated")

# A proxy may allow only 100 open calls on one HTTP/2 connection.
_HOSTS_PER_CONNECTION = 64
_MAX_HTTP_CALLS = 16
_POLL_TIMEOUT = timedelta(seconds=70)
# The hosts' heartbeats are spread over the interval, in steps of this many seconds.
_BEAT_STEP = 0.01
# Figures of the usual length, so that a heartbeat is as large as that of an idle real host.
_USAGE = Usage(cpu_milli=20, memory=2**30, network_bytes_per_second=1000)


class FleetEntry(Message):
    facts: HostFacts
    token: str = Field(repr=False)


async def _no_answer(ask: Ask, emit: Emit) -> None:
    raise SetupError("the host is simulated, so its tasks have no process")


class SimulatedFleet:
    """`async with SimulatedFleet(...)` enrols every host, and runs them until the block ends.

    Each host has its own connection to a broker. When woken, hosts poll with plain gRPC calls on
    shared connections, since a Temporal worker for each would cost too much memory.
    """

    def __init__(
        self,
        entries: Sequence[FleetEntry],
        urls: Sequence[str],
        gateways: Sequence[str] = (),
        ca_file: Path | None = None,
    ) -> None:
        self.http = HttpClient(urls, ca_file, _MAX_HTTP_CALLS)
        if self.http.tls:
            # This is OpenSSL's first choice. Some systems are set to one that costs five times as
            # much, which matters when one process makes thousands of connections.
            self.http.tls.set_ecdh_curve("X25519")
        self.hosts = {
            one.facts.name: SimulatedHost(one.facts, ServerLink(self.http, urls, one.token))
            for one in entries
        }
        self._entries = {entry.facts.name: entry for entry in entries}
        self._urls, self._gateways, self._ca_file = urls, gateways, ca_file
        self._groups = {name: n // _HOSTS_PER_CONNECTION for n, name in enumerate(self.hosts)}
        self._services: dict[tuple[int, str], WorkflowService] = {}
        self._connected: dict[str, tuple[asyncio.Task[None], Workers]] = {}
        self._beating: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        joining = [asyncio.create_task(self._join(name)) for name in self.hosts]
        try:
            await asyncio.gather(*joining)
        except BaseException:
            for task in joining:
                task.cancel()
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._beating:
            self._beating.cancel()
        await asyncio.gather(*map(self.silence, list(self._connected)))
        await self.http.aclose()

    async def _join(self, name: str) -> None:
        await self.hosts[name].session.enrol()
        self.revive(name)

    async def silence(self, name: str) -> None:
        """Disconnects the host. Its tasks keep running."""
        if found := self._connected.pop(name, None):
            connection, workers = found
            workers.stop()
            connection.cancel()
            await asyncio.gather(connection, return_exceptions=True)

    def revive(self, name: str) -> None:
        if name in self._connected:
            return
        host = self.hosts[name]
        workers = Workers(host, partial(self._poll, name))
        host.session.listeners = [workers, Questions(host.session, _no_answer)]
        connection = asyncio.create_task(host.session.stay_connected(host.tasks))
        self._connected[name] = connection, workers
        self._beating = self._beating or asyncio.create_task(self._beat(host.session))

    async def _beat(self, first: Session) -> None:
        """One loop for all hosts, which costs far less than a timer for each."""
        sessions = [host.session for host in self.hosts.values()]
        as_json = _USAGE.model_dump_json().encode()
        while True:
            began, interval, sent = time.monotonic(), first.interval, 0
            while sent < len(sessions):
                next_at = began + interval * (sent + 1) / len(sessions)
                await asyncio.sleep(max(_BEAT_STEP, next_at - time.monotonic()))
                due = int(len(sessions) * (time.monotonic() - began) / interval)
                for session in sessions[sent:due]:
                    session.beat(_USAGE, as_json)
                sent = due

    async def _service(self, name: str, address: str) -> WorkflowService:
        key = (self._groups[name], address)
        if key not in self._services:
            # This token is only for connecting. Every later call carries its own host's token.
            tls, token = gateway_tls(self._urls, self._ca_file), self._entries[name].token
            config = ConnectConfig(address, api_key=token, tls=tls, lazy=True)
            self._services[key] = (await ServiceClient.connect(config)).workflow_service
        return self._services[key]

    async def _poll(self, name: str, route: str, steps: dict[str, Step]) -> None:
        request = PollActivityTaskQueueRequest(
            namespace=route,
            task_queue=TaskQueue(name=host_queue(name)),
            identity=name,
        )
        token = {"authorization": f"Bearer {self._entries[name].token}"}
        while True:
            for address in gateway_addresses(self._gateways, self.hosts[name].session):
                try:
                    service = await self._service(name, address)
                    while True:
                        task = await service.poll_activity_task_queue(
                            request, metadata=token, timeout=_POLL_TIMEOUT
                        )
                        if task.task_token:
                            await _run_activity(task, steps, service, request.namespace, token)
                except (RPCError, RuntimeError) as error:
                    log.debug("%s: %s", name, error)
            await asyncio.sleep(2 * RETRY_PAUSE)


async def _run_activity(
    task: PollActivityTaskQueueResponse,
    steps: dict[str, Step],
    service: WorkflowService,
    namespace: str,
    token: dict[str, str],
) -> None:
    try:
        step = steps[task.activity_type.name]
        result = await step.run(step.request.model_validate_json(task.input.payloads[0].data))
    except (Refusal, ValidationError, LookupError) as error:
        kind = ApplicationFailureInfo(type=type(error).__name__)
        failure = Failure(message=str(error), application_failure_info=kind)
        failed = RespondActivityTaskFailedRequest(
            task_token=task.task_token, namespace=namespace, failure=failure
        )
        await service.respond_activity_task_failed(failed, metadata=token, retry=True)
        return
    payload = Payload(metadata={"encoding": b"json/plain"}, data=result.model_dump_json().encode())
    completed = RespondActivityTaskCompletedRequest(
        task_token=task.task_token, namespace=namespace, result=Payloads(payloads=[payload])
    )
    await service.respond_activity_task_completed(completed, metadata=token, retry=True)


async def _serve_file(arguments: list[str]) -> None:
    settings = AgentSettings.read({**os.environ, "TW_AGENT_NAME": "simulated"})
    if len(arguments) != 1 or not settings.urls:
        raise BadInput("usage: TW_URL=... python -m opentwine.workers.simulated FILE")
    try:
        entries = TypeAdapter(list[FleetEntry]).validate_json(Path(arguments[0]).read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise BadInput(f"{arguments[0]}: {place}: {first['msg']}") from None
    async with SimulatedFleet(entries, settings.urls, settings.gateways, settings.ca_file):
        log.info("%d simulated hosts are enrolled", len(entries))
        await asyncio.Event().wait()


if __name__ == "__main__":
    run_until_signalled(_serve_file(sys.argv[1:]), uvloop.new_event_loop)
