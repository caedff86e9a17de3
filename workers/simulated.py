"""Many simulated hosts in one process: `python -m opentwine.workers.simulated FILE`.

FILE is JSON: `[{"facts": {"name": ...}, "token": ...}]`. TW_URL names the server.
"""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Self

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

from ..activities.host import Step, host_steps
from ..host.link import RETRY_PAUSE, HttpClient, ServerLink
from ..host.settings import AgentSettings
from ..host.simulated import SimulatedHost
from ..schemas.base import Message
from ..schemas.errors import BadInput, Refusal
from ..schemas.inventory import HostFacts
from ..schemas.messages.agent_api import Enrolled
from ..schemas.names import host_queue
from .agent import gateway_addresses, gateway_tls, run_until_signalled

log = logging.getLogger("opentwine.simulated")

# A proxy may allow only 100 open calls on one HTTP/2 connection.
_HOSTS_PER_CONNECTION = 64
_MAX_HTTP_CALLS = 16
_POLL_TIMEOUT = timedelta(seconds=70)


class FleetEntry(Message):
    facts: HostFacts
    token: str = Field(repr=False)


async def _no_usage() -> None:
    return None


class SimulatedFleet:
    """`async with SimulatedFleet(...)` enrols every host, and runs them until the block ends.

    Hosts share connections and poll with plain gRPC calls. A Temporal worker for each host would
    need a connection and pollers of its own, which costs too much memory.
    """

    def __init__(
        self,
        entries: Sequence[FleetEntry],
        urls: Sequence[str],
        gateways: Sequence[str] = (),
        ca_file: Path | None = None,
    ) -> None:
        self._http = HttpClient(urls, ca_file, _MAX_HTTP_CALLS)
        self.hosts = {
            one.facts.name: SimulatedHost(one.facts, ServerLink(self._http, urls, one.token))
            for one in entries
        }
        self._entries = {entry.facts.name: entry for entry in entries}
        self._urls, self._gateways, self._ca_file = urls, gateways, ca_file
        self._groups = {name: n // _HOSTS_PER_CONNECTION for n, name in enumerate(self.hosts)}
        self._enrolled: dict[str, Enrolled] = {}
        self._services: dict[tuple[int, str], WorkflowService] = {}
        self._loops: dict[str, list[asyncio.Task[None]]] = {}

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
        await asyncio.gather(*map(self.silence, list(self._loops)))
        await self._http.aclose()

    async def _join(self, name: str) -> None:
        self._enrolled[name] = await self.hosts[name].session.enrol()
        self.revive(name)

    async def silence(self, name: str) -> None:
        """Disconnects the host, as a network partition would. Its tasks keep running."""
        runners = self._loops.pop(name, [])
        for loop in runners:
            loop.cancel()
        await asyncio.gather(*runners, return_exceptions=True)

    def revive(self, name: str) -> None:
        host = self.hosts[name]
        if name not in self._loops:
            loops = (host.session.send_heartbeats(host.tasks, _no_usage), self._poll(name))
            self._loops[name] = [asyncio.create_task(loop) for loop in loops]

    async def _service(self, name: str, address: str) -> WorkflowService:
        key = (self._groups[name], address)
        if key not in self._services:
            # This token is only for connecting. Every later call carries its own host's token.
            tls, token = gateway_tls(self._urls, self._ca_file), self._entries[name].token
            config = ConnectConfig(address, api_key=token, tls=tls, lazy=True)
            self._services[key] = (await ServiceClient.connect(config)).workflow_service
        return self._services[key]

    async def _poll(self, name: str) -> None:
        enrolled, steps = self._enrolled[name], host_steps(self.hosts[name])
        request = PollActivityTaskQueueRequest(
            namespace=enrolled.temporal_namespace,
            task_queue=TaskQueue(name=host_queue(name)),
            identity=name,
        )
        token = {"authorization": f"Bearer {self._entries[name].token}"}
        while True:
            for address in gateway_addresses(self._gateways, self._urls, enrolled.gateway_port):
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
    run_until_signalled(_serve_file(sys.argv[1:]))
