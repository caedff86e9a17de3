"""A host's Temporal workers. Each starts on a wake-up, and stops once it has been idle."""

import asyncio
import contextvars
import gc
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.service import RPCError, TLSConfig
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from ..activities.host import Host, Step, host_activities, host_steps
from ..host.errors import describe
from ..host.heartbeat import Session
from ..host.link import RETRY_PAUSE
from ..host.settings import AgentSettings
from ..schemas.addresses import authority
from ..schemas.messages.agent_socket import FromBroker, WakeUp
from ..schemas.names import host_queue

log = logging.getLogger("opentwine.agent")
# The SDK would log two lines each time that a worker goes to sleep.
logging.getLogger("temporalio.worker").setLevel(logging.WARNING)

_GATEWAY_TIMEOUT = timedelta(seconds=10)

# Polls the host's queue on a route and runs these steps, until it is cancelled.
Poll = Callable[[str, dict[str, Step]], Awaitable[None]]


class _Route:
    def __init__(self, wake_up: WakeUp) -> None:
        self._running = 0
        self.extend(wake_up)

    def extend(self, wake_up: WakeUp) -> None:
        self._idle_timeout, self._used_at = wake_up.idle_timeout, time.monotonic()

    @property
    def time_left(self) -> float:
        return self._idle_timeout - (0 if self._running else time.monotonic() - self._used_at)

    async def run_step(self, step: Step, request: Any) -> BaseModel:
        async def run() -> BaseModel:
            return await step.run(request)

        self._running += 1
        try:
            # A step starts tasks that outlive it. With the activity's context, they would keep the
            # worker's connection open.
            return await asyncio.create_task(run(), context=contextvars.Context())
        finally:
            self._running, self._used_at = self._running - 1, time.monotonic()


class Workers:
    """A listener of a `Session`. It keeps one worker for each route that was woken lately."""

    def __init__(self, host: Host, poll: Poll) -> None:
        self._host, self._poll = host, poll
        self._routes: dict[str, _Route] = {}
        self._tasks: set[asyncio.Future[None]] = set()

    def __call__(self, message: FromBroker) -> None:
        if not (wake_up := message.wake_up):
            return
        if route := self._routes.get(wake_up.route):
            route.extend(wake_up)
        else:
            self._routes[wake_up.route] = _Route(wake_up)
            self._keep(self._serve(wake_up.route))

    def _keep(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve(self, name: str) -> None:
        route = self._routes[name]
        steps = {
            activity: step._replace(run=partial(route.run_step, step))
            for activity, step in host_steps(self._host).items()
        }
        polling = self._keep(self._poll(name, steps))
        try:
            while route.time_left > 0:
                if (await asyncio.wait([polling], timeout=route.time_left))[0]:
                    log.error("the worker for %s failed", name, exc_info=polling.exception())
                    return
        finally:
            del self._routes[name]
            polling.cancel()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()


def gateway_addresses(configured: Sequence[str], session: Session) -> list[str]:
    port = session.enrolled.gateway_port
    hosts = (urlsplit(url).hostname or "" for url in session.link.urls)
    return list(configured) or [authority(host, port) for host in hosts]


def gateway_tls(urls: Sequence[str], ca_file: Path | None) -> TLSConfig | bool:
    """The gateway uses TLS if the API does."""
    if not urls[0].startswith("https:"):
        return False
    return TLSConfig(server_root_ca_cert=ca_file.read_bytes()) if ca_file else True


class Poller:
    """Keeps a Temporal worker polling the host's queue through any gateway that answers.

    A worker that has lost its gateway retries only that one, up to 10 s apart. So this class
    replaces the worker as soon as any gateway answers.
    """

    def __init__(self, settings: AgentSettings, session: Session) -> None:
        self._settings, self._session = settings, session
        self._stopping: set[asyncio.Task[Any]] = set()
        # It is tried first, so that a dead gateway does not delay every wake-up.
        self._last_used = ""

    async def __call__(self, route: str, steps: dict[str, Step]) -> None:
        last_error = ""
        while True:
            addresses = gateway_addresses(self._settings.gateways, self._session)
            for address in sorted(addresses, key=lambda each: each != self._last_used):
                try:
                    client = await self._connect(address, route)
                    log.debug("%s: polling %s through %s", self._session.host, route, address)
                    self._last_used, last_error = address, ""
                    await self._poll(client, steps)
                except (RPCError, RuntimeError, TimeoutError) as error:
                    if not last_error:
                        last_error = describe(error)
                        log.warning("the gateway %s does not answer: %s", address, last_error)
            await asyncio.sleep(RETRY_PAUSE)

    async def _connect(self, address: str, route: str) -> Client:
        async with asyncio.timeout(_GATEWAY_TIMEOUT.total_seconds()):
            return await Client.connect(
                address,
                namespace=route,
                api_key=self._settings.token,
                tls=gateway_tls(self._settings.urls, self._settings.ca_file),
                data_converter=pydantic_data_converter,
                identity=self._session.host,
            )

    async def _poll(self, client: Client, steps: dict[str, Step]) -> None:
        worker = Worker(
            client,
            task_queue=host_queue(self._session.host),
            activities=host_activities(steps),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            graceful_shutdown_timeout=timedelta(seconds=30),
        )
        polling = asyncio.create_task(worker.run())
        try:
            while not (await asyncio.wait([polling], timeout=self._session.interval))[0]:
                service = client.workflow_service
                await service.get_system_info(GetSystemInfoRequest(), timeout=_GATEWAY_TIMEOUT)
            polling.result()
        finally:
            polling.cancel()  # It finishes shutting down in the background.
            self._stopping.add(polling)
            polling.add_done_callback(self._forget)

    def _forget(self, polling: asyncio.Task[Any]) -> None:
        self._stopping.discard(polling)
        # Temporal's client cannot be closed. Its connection ends when it is collected, and an idle
        # agent makes too little garbage for that to happen soon.
        asyncio.get_running_loop().call_later(1, gc.collect)
