"""`tw agent`, also run as `python -m opentwine.workers.agent` with settings in the environment."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
from collections.abc import Coroutine, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.service import RPCError, TLSConfig
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from ..activities.host import host_activities
from ..host.folder import AgentFolder, describe
from ..host.health import authority
from ..host.joining import with_token
from ..host.link import RETRY_PAUSE, HttpClient, ServerLink
from ..host.machine import Machine
from ..host.settings import AgentSettings
from ..schemas.errors import BadInput, Refusal
from ..schemas.messages.agent_api import Enrolled
from ..schemas.names import host_queue
from .logs import configure_logs

log = logging.getLogger("opentwine.agent")

_GATEWAY_TIMEOUT = timedelta(seconds=10)


def gateway_addresses(configured: Sequence[str], urls: Sequence[str], port: int) -> list[str]:
    return list(configured) or [authority(urlsplit(url).hostname or "", port) for url in urls]


def gateway_tls(urls: Sequence[str], ca_file: Path | None) -> TLSConfig | bool:
    """The gateway uses TLS if the API does."""
    if not urls[0].startswith("https:"):
        return False
    return TLSConfig(server_root_ca_cert=ca_file.read_bytes()) if ca_file else True


class _Poller:
    """Keeps a Temporal worker polling the host's queue through any gateway that answers.

    A worker that has lost its gateway retries only that one, up to 10 s apart. So this class
    replaces the worker as soon as any gateway answers.
    """

    def __init__(self, settings: AgentSettings, machine: Machine, enrolled: Enrolled) -> None:
        self._settings, self._machine, self._enrolled = settings, machine, enrolled
        self._stopping: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        settings, session = self._settings, self._machine.session
        last_error = ""
        while True:
            port = self._enrolled.gateway_port
            for address in gateway_addresses(settings.gateways, session.link.urls, port):
                try:
                    client = await self._connect(address)
                    log.info("%s: polling through %s", session.host, address)
                    last_error = ""
                    await self._poll(client)
                except (RPCError, RuntimeError, TimeoutError) as error:
                    if not last_error:
                        last_error = describe(error)
                        log.warning("the gateway %s does not answer: %s", address, last_error)
            await asyncio.sleep(RETRY_PAUSE)

    async def _connect(self, address: str) -> Client:
        async with asyncio.timeout(_GATEWAY_TIMEOUT.total_seconds()):
            return await Client.connect(
                address,
                namespace=self._enrolled.temporal_namespace,
                api_key=self._settings.token,
                tls=gateway_tls(self._settings.urls, self._settings.ca_file),
                data_converter=pydantic_data_converter,
                identity=self._machine.session.host,
            )

    async def _poll(self, client: Client) -> None:
        session = self._machine.session
        worker = Worker(
            client,
            task_queue=host_queue(session.host),
            activities=host_activities(self._machine),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            graceful_shutdown_timeout=timedelta(seconds=30),
        )
        polling = asyncio.create_task(worker.run())
        try:
            while not (await asyncio.wait([polling], timeout=session.interval))[0]:
                service = client.workflow_service
                await service.get_system_info(GetSystemInfoRequest(), timeout=_GATEWAY_TIMEOUT)
            polling.result()
        finally:
            polling.cancel()  # It finishes shutting down while the next worker polls.
            self._stopping.add(polling)
            polling.add_done_callback(self._stopping.discard)


async def serve(settings: AgentSettings) -> None:
    """Runs the agent until it is cancelled. Raises `Refusal` if its settings cannot work."""
    settings.require_server()
    folder = AgentFolder(settings.folder)
    folder.open()
    with contextlib.closing(folder):
        async with contextlib.aclosing(HttpClient(settings.urls, settings.ca_file)) as http:
            settings = await with_token(settings, http)
            link = ServerLink(http, settings.urls, settings.token)
            machine = Machine(settings, folder, link)
            await machine.resume()
            loops = [asyncio.create_task(machine.run_periodic_checks())]
            try:
                try:
                    enrolled = await machine.session.enrol()
                except Refusal as error:
                    name = settings.facts.name
                    raise Refusal(f"the server refused to enrol {name}: {error}") from None
                loops.append(asyncio.create_task(machine.talk_to_server()))
                loops.append(asyncio.create_task(_Poller(settings, machine, enrolled).run()))
                await asyncio.gather(*loops)
            finally:
                for loop in loops:
                    loop.cancel()
                await machine.close()


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Runs `work`, then exits the process without waiting for open long polls."""
    configure_logs(os.environ)
    # Each task takes a few descriptors here, and inherits this limit.
    files, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(ceiling, 2**16)), ceiling))
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    code = 0
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        log.info("stopped; tasks keep running")
    except (Refusal, OSError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        code = 2 if isinstance(error, BadInput) else 1
    except Exception:
        log.exception("the agent failed; tasks keep running")
        code = 1
    sys.stderr.flush()
    os._exit(code)


async def _serve_from_environment() -> None:
    await serve(AgentSettings.read(os.environ))


if __name__ == "__main__":
    run_until_signalled(_serve_from_environment())
