"""Connects the parts of a real host: drivers, supervisor, images, profiles and actions."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable

from .. import __version__
from ..schemas.messages.agent_api import PROTOCOL, Enrolment
from ..schemas.messages.host_steps import FetchedImage, FetchImage
from .actions import Actions
from .attempt import AgentParts
from .containers.check import missing_for_containers
from .containers.driver import ContainerDriver
from .containers.images import ImageStore
from .driver import Driver
from .endpoints import EndpointFiles
from .environment import STANDARD_PATH
from .errors import describe
from .facts import with_detected
from .features import missing_for_features, usable_features
from .files import remove_tree
from .folder import AgentFolder
from .heartbeat import Session
from .link import ServerLink
from .logs import KEEP_SECONDS, collect_logs
from .monitored import kernel_boot_id
from .network.directory import Directory
from .network.tasks import PrivateNetwork
from .process_driver import DisabledProcessDriver, ProcessDriver
from .profiles.manager import Mode, ProfileManager
from .relay import Questions, TaskAnswers
from .settings import AgentSettings
from .streams import Streams
from .supervisor import Supervisor
from .templates import Templates
from .usage import UsageMeter
from .volumes.source import Source
from .volumes.usage import report_usage

log = logging.getLogger(__name__)

_DRIFT_SECONDS = 3.0
_CLEANUP_SECONDS = 60.0


def _profile_mode(settings: AgentSettings) -> Mode:
    if not settings.dev:
        return "real"
    return "namespace" if settings.own_network else "private"


async def _every(seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await step()
        except Exception as error:  # A failure here must not stop the agent from supervising tasks.
            log.warning("%s: %s", step.__name__.strip("_").replace("_", " "), describe(error))


class Machine:
    def __init__(self, settings: AgentSettings, folder: AgentFolder, link: ServerLink) -> None:
        self._folder = folder
        facts = with_detected(settings.facts, folder.root)
        boot_id = folder.simulated_boot_id if settings.dev else kernel_boot_id()
        self._images = ImageStore(folder.images, settings.containers)
        self._missing = missing_for_containers(folder.root, settings.containers)
        directory = Directory(folder.network / "names")
        self._network = PrivateNetwork(
            folder, settings.network, facts.address or "", directory, self._fetch_names
        )
        # Load both drivers even if they cannot start tasks, because running ones must be watched.
        drivers: dict[str, Driver] = {
            "container": ContainerDriver(self._images, settings.containers, self._network.admit),
            "process": DisabledProcessDriver(),
        }
        usable = {"container": not self._missing, "process": settings.process_driver}
        if settings.dev:
            drivers["process"] = ProcessDriver(path=os.environ.get("PATH", STANDARD_PATH))
        elif settings.process_driver:
            drivers["process"] = ProcessDriver(settings.process_owner())
        if self._missing:
            log.warning("this host cannot run containers: %s", "; ".join(self._missing))
        actions = Actions(settings.actions, folder.actions, boot_id)
        self._profiles = ProfileManager(
            folder.profile,
            mode=_profile_mode(settings),
            volumes=folder.volumes,
            data_device=settings.data_device,
            reboot_command=settings.reboot_command,
            memory=facts.memory,
            clear=self._clear,
        )
        enrolment = Enrolment.model_validate(
            {
                "protocol": PROTOCOL,
                "version": __version__,
                "agent_id": folder.agent_id,
                "facts": facts,
                "drivers": [kind for kind in drivers if usable[kind]],
                "actions": list(actions.available()),
                "features": usable_features(missing_for_features(settings, facts, self._missing)),
            }
        )
        self.session = Session(link, enrolment, boot_id)
        self._endpoints = EndpointFiles(self.session, directory)
        agent = AgentParts(
            folder, self.session, drivers, self._endpoints, self._network, Templates()
        )
        self.tasks = Supervisor(agent, Source(facts.address or "", settings.copy_port))
        self.work_on_volume = self.tasks.volumes.work
        self._streams, self._meter = Streams(link), UsageMeter(self.tasks.attempts)
        self.run_action = actions.run
        self.apply_profile = self._profiles.apply

    async def resume(self) -> None:
        """Resumes tasks without a server. After a reboot, the profile must be applied first."""
        await self._maintain_profile()
        self.tasks.resume()
        records = ((attempt.folders, attempt.record) for attempt in self.tasks.attempts())
        self._network.resume(records)

    async def _fetch_names(self, entitlement: str) -> None:
        await self._endpoints.fetch_names(entitlement)

    async def fetch_image(self, request: FetchImage) -> FetchedImage:
        if self._missing:
            return FetchedImage(
                error=f"this host cannot run containers: {'; '.join(self._missing)}"
            )
        return await self._images.fetch(request)

    async def talk_to_server(self) -> None:
        """Sends heartbeats, tracks endpoints and serves the relay. Call it after enrolment."""
        answers = TaskAnswers(self.tasks, self._folder, self._images, self._streams, self._meter)
        questions = Questions(self.session, answers)
        self.session.listeners.append(questions)
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self.session.stay_connected(self.tasks))
                loops.create_task(self._send_heartbeats())
                loops.create_task(self._endpoints.run())
                loops.create_task(report_usage(self._folder, self.session))
        finally:
            questions.stop()

    async def _send_heartbeats(self) -> None:
        while True:
            began = time.monotonic()
            usage = await self._meter.measure()
            self.session.beat(usage, usage.model_dump_json().encode() if usage else b"")
            await asyncio.sleep(began + self.session.interval - time.monotonic())

    async def run_periodic_checks(self) -> None:
        await asyncio.gather(
            _every(_DRIFT_SECONDS, self._maintain_profile),
            _every(_CLEANUP_SECONDS, self._collect_garbage),
            self._network.run(),
        )

    async def _maintain_profile(self) -> None:
        try:
            self.session.profile_fault = await self._profiles.maintain()
        except OSError as error:
            self.session.profile_fault = describe(error)

    async def _collect_logs(self, seconds: float) -> None:
        live = {attempt.folders.logs.name for attempt in self.tasks.attempts()}
        await asyncio.to_thread(collect_logs, self._folder.logs, live, seconds)

    async def _collect_garbage(self) -> None:
        self.tasks.prune()
        await self._collect_logs(KEEP_SECONDS)
        await self._images.collect_garbage()
        await self.tasks.volumes.delete_old_snapshots()

    async def _clear(self) -> None:
        await self._collect_logs(0)
        await self._images.clear()
        await asyncio.to_thread(remove_tree, self._folder.restic_cache)

    async def close(self) -> None:
        await self._streams.close()
        await self.tasks.close()
        await self._images.close()
