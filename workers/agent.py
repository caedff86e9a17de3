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


def gateway_addresses(told: Sequence[str], urls: Sequence[str], port: int) -> list[str]:
    return list(told) or [authority(urlsplit(url).hostname or "", port) for url in urls]


def gateway_tls(urls: Sequence[str], ca_file: Path | None) -> TLSConfig | bool:
    """The gateway has TLS where the API has."""
    if not urls[0].startswith("https:"):
        return False
    return TLSConfig(server_root_ca_cert=ca_file.read_bytes()) if ca_file else True


class _Poller:
    """Keeps a worker on the host's queue, through whichever gateway answers.

    A worker that has lost its gateway retries only that one, and up to 10 s apart. So it is
    replaced as soon as any gateway answers again.
    """

    def __init__(self, settings: AgentSettings, machine: Machine, enrolled: Enrolled) -> None:
        self._settings, self._machine, self._enrolled = settings, machine, enrolled
        self._retiring: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        settings, session = self._settings, self._machine.session
        complaint = ""
        while True:
            port = self._enrolled.gateway_port
            for address in gateway_addresses(settings.gateways, session.link.urls, port):
                try:
                    client = await self._connect(address)
                    log.info("%s: polling through %s", session.host, address)
                    complaint = ""
                    await self._poll(client)
                except (RPCError, RuntimeError, TimeoutError) as error:
                    if not complaint:
                        complaint = describe(error)
                        log.warning("the gateway %s does not answer: %s", address, complaint)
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
            polling.cancel()  # It shuts down in its own time, while its successor polls.
            self._retiring.add(polling)
            polling.add_done_callback(self._retiring.discard)


async def serve(settings: AgentSettings) -> None:
    """Runs until it is cancelled. Raises `Refusal` if the agent cannot work as it is set up."""
    settings.require_server()
    folder = AgentFolder(settings.folder)
    folder.open()
    with contextlib.closing(folder):
        async with contextlib.aclosing(HttpClient(settings.urls, settings.ca_file)) as http:
            settings = await with_token(settings, http)
            link = ServerLink(http, settings.urls, settings.token)
            machine = Machine(settings, folder, link)
            await machine.resume()
            duties = [asyncio.create_task(machine.keep_house())]
            try:
                try:
                    enrolled = await machine.session.enrol()
                except Refusal as error:
                    name = settings.facts.name
                    raise Refusal(f"the server refused to enrol {name}: {error}") from None
                duties.append(asyncio.create_task(machine.keep_in_touch()))
                duties.append(asyncio.create_task(_Poller(settings, machine, enrolled).run()))
                await asyncio.gather(*duties)
            finally:
                for duty in duties:
                    duty.cancel()
                await machine.close()


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Ends the process, without waiting for long polls that are still open."""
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
