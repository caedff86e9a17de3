"""Runs one attempt: prepare, start, watch, restart after a crash, stop and remove."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..schemas.checks import Check
from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import AttemptReport, Launch
from ..schemas.messages.host_steps import AttemptId, Attempts
from .driver import Driver, ExecCommand, Exit, Handle, TaskFile, TaskPlan
from .endpoints import EndpointFiles
from .errors import SetupError, describe
from .files import remove_tree
from .folder import AgentFolder
from .health import Probe, probe_of, watch_health, watch_liveness
from .heartbeat import Session, next_serial
from .network.tasks import PrivateNetwork
from .parts import PartFailed, Parts
from .plans import context_of, files_of, make_folders, plan_of, substitute, volumes_of
from .ports import ports_in_use
from .records import AttemptRecord
from .reloads import Reloader, digests_of
from .task_process import COULD_NOT_START, TaskProcess, backoff, describe_exit
from .templates import Templates
from .volumes import storage
from .waiting import wait_for_event

if TYPE_CHECKING:
    from .slot import Slot

log = logging.getLogger(__name__)

# After a crash, a task with no health check must run this long to count as healthy.
MIN_UPTIME_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class AgentParts:
    folder: AgentFolder
    session: Session
    drivers: Mapping[str, Driver]
    endpoints: EndpointFiles
    network: PrivateNetwork
    templates: Templates


class Attempt:
    def __init__(self, record: AttemptRecord, slot: "Slot", agent: AgentParts) -> None:
        self.record = record
        report = record.report
        self.generation = report.generation
        self.folders = agent.folder.of_attempt(report.job, report.index, report.generation)
        self.exited = asyncio.Event()
        # Set after the first try to prepare. If that failed, `prepare_error` says why.
        self.prepare_tried = asyncio.Event()
        self.prepare_error: str | None = None
        self._slot, self._agent = slot, agent
        self._prepared: tuple[Launch, TaskPlan] | None = None
        self._changed = asyncio.Event()
        self.main = TaskProcess(self, record)
        self._parts = Parts(self)
        self._reloader = Reloader(self)
        # Set when the current run ends. Each run has a new event.
        self.run_ended = asyncio.Event()
        # Runs a command of `tw debug`. Until it is done, the backoff does not end.
        self.debug_copy: asyncio.Task[int] | None = None
        self.is_backing_off = False

    @property
    def launch(self) -> Launch:
        assert self.record.launch
        return self.record.launch

    @property
    def driver(self) -> Driver:
        return self.main.driver

    @property
    def drivers(self) -> Mapping[str, Driver]:
        return self._agent.drivers

    @property
    def processes(self) -> list[TaskProcess]:
        return [self.main, *self._parts.processes.values()]

    @property
    def plan(self) -> TaskPlan:
        return self._prepared[1] if self._prepared else plan_of(self.launch, self._agent.folder)

    def plan_of_part(self, name: str) -> TaskPlan:
        return plan_of(self.launch, self._agent.folder, name)

    async def render_files(self) -> list[TaskFile]:
        return await files_of(self.launch, self._agent.folder, self._agent.templates)

    def save_soon(self) -> None:
        self._slot.save_soon()

    def current_report(self) -> AttemptReport:
        """Gives the uptime and not the start time, so that the host's clock need not be right."""
        record = self.record
        running = record.handle and record.boot_id == self._agent.session.boot_id
        uptime = self.main.run_seconds() if running else None
        return record.report.model_copy(update={"uptime": uptime})

    def notify(self) -> None:
        """Wakes the attempt after its intent or its slot's floor has changed."""
        self._changed.set()

    async def exec_command(self, command: list[str]) -> ExecCommand:
        if self.record.handle is None:
            raise SetupError("the task is not running")
        return await self.driver.exec_command(self.plan, self.record.handle, command)

    async def in_task(self, command: list[str]) -> ExecCommand:
        """Like `exec_command`, for a command of the spec, which may have placeholders."""
        context = context_of(self.launch, self._agent.folder)
        return await self.exec_command([substitute(word, context) for word in command])

    def take_launch(self, launch: Launch) -> None:
        """For a reload. A task that is not running gets the new files when it next starts."""
        if self.record.intent == "run" and self.record.launch:
            if launch.files_version != self.launch.files_version:
                self.record.launch = launch
                self._reloader.new_launch.set()
                self.notify()
            # Report even if nothing is new, since the server asks only when it lacks a report.
            self.report(serial=-1)

    async def replace_files(self, files: list[TaskFile]) -> None:
        self._prepared = None
        if folder := self.plan.endpoints_folder:
            make_folders(self.plan)
            self._agent.endpoints.track(folder, self.launch)
        for process in self.processes:
            # A part that is a plain process shares the main process's files.
            if process is self.main or (process.record.handle and process.spec.image):
                await process.driver.replace_files(process.plan, files)

    def report(self, **changes: Any) -> None:
        report, launch = self.record.report, self.record.launch
        changes["received"] = launch.files_version if launch else {}
        if "reason" in changes:
            changes["reason"] = changes["reason"].replace("\0", "")[:2000]
        if any(getattr(report, key) != value for key, value in changes.items()):
            changes["serial"] = next_serial(report.serial)
            self.record.report = report.model_copy(update=changes)
            self._agent.session.publish(self.current_report())
            self._slot.save_soon()

    async def until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while not condition() and (deadline is None or time.monotonic() < deadline):
            self._changed.clear()
            await wait_for_event(self._changed, deadline and deadline - time.monotonic())

    def is_stopping(self) -> bool:
        return self.record.intent in ("stop", "remove")

    def may_not_start(self) -> bool:
        return self.is_stopping() or self._slot.superseded(self.generation)

    async def run(self, inherited: bool) -> None:
        """Returns when the attempt has been removed. Retries after an error in the agent."""
        while True:
            try:
                await self._run(inherited)
                return
            except Exception as error:
                expected = isinstance(error, SetupError | OSError)
                log.error("%s: %s", self.folders.root.name, describe(error), exc_info=not expected)
                self.report(reason=f"The agent failed to manage it: {describe(error)}.")
                inherited = True
                await asyncio.sleep(2)

    async def _run(self, inherited: bool) -> None:
        record = self.record
        if record.report.state != "exited":
            if record.launch is None:
                await self._wait_for_start_command()
            if record.launch is None:
                await self._tear_down()
            else:
                try:
                    if not inherited or await self._adopt():
                        await self._keep_running()
                    await self._end_debug_copy()
                    await self._parts.stop()
                finally:
                    self._parts.let_go()
            for folders in self.folders.with_parts():
                await self._agent.network.release(folders)
            # It ended by itself. "exited" promises that older attempts have stopped too.
            if not self.may_not_start():
                self._slot.stop_up_to(self.generation)
            self.prepare_tried.set()
            await self._slot.older_exited(self.generation)
            await self._end_debug_copy()
            self.report(state="exited", healthy=False, pid=None)
        self.prepare_tried.set()
        self.exited.set()
        endpoints = self._agent.folder.endpoints / self.folders.root.name
        self._agent.endpoints.forget(endpoints)
        await self.until(lambda: record.intent == "remove")
        await self._tear_down()
        for path in (endpoints, self.folders.root):
            await asyncio.to_thread(remove_tree, path)

    async def _tear_down(self) -> None:
        if self.folders.root.exists():
            known = {each.folders: each for each in self.processes} if self.record.launch else {}
            for folders in self.folders.with_parts():
                # If the record was lost, the driver is unknown, so ask every driver.
                drivers = [known[folders].driver] if folders in known else self.drivers.values()
                for driver in drivers:
                    await driver.tear_down(folders)

    async def _adopt(self) -> bool:
        """Continues where an earlier agent process stopped. Returns whether the attempt may run."""
        record, session = self.record, self._agent.session
        batch = self.launch.spec.type == "batch"
        rebooted = record.boot_id != session.boot_id
        if rebooted:
            if record.handle and not batch:
                self.main.mark_end_of_run("Its host restarted.")
            record.kill_by = None
        if found := await self.main.recover(rebooted):
            self._record_start(found)
        await self._parts.adopt(rebooted)
        if record.handle:
            if folder := self.plan.endpoints_folder:
                self._agent.endpoints.track(folder, self.launch)
            if not await self.driver.attach(self.plan, record.handle):
                self.report(healthy=False)
            return True
        if self.may_not_start():
            return False
        if batch and (rebooted or record.has_run):
            if record.report.exit_code is None:
                self.report(reason="Its host restarted." if rebooted else describe_exit(Exit(None)))
            return False
        if rebooted:
            self.report(state="backoff" if record.has_run else "preparing", healthy=False, pid=None)
            self.report(reason="Its host restarted.")
            if self.launch.spec.waits_for_fence:
                # While the host was down, it may have been fenced and the task moved elsewhere.
                self.report(reason="Its host restarted; it starts once the agent has checked in.")
                check_in = asyncio.create_task(session.until_confirmed(self.launch.job))
                check_in.add_done_callback(lambda _: self.notify())
                await self.until(lambda: check_in.done() or self.may_not_start())
                check_in.cancel()
            record.boot_id = session.boot_id
        return True

    async def _keep_running(self) -> None:
        record = self.record
        while record.handle or not self.may_not_start():
            try:
                if record.handle is None and not await self._start():
                    return
            except (SetupError, OSError) as error:
                self._prepared, self.prepare_error = None, describe(error)
                self.prepare_tried.set()
                reason = f"It cannot start: {self.prepare_error.rstrip('.')}."
                if self.launch.spec.type == "batch":
                    await self.until(lambda: record.intent != "prepare" or self.may_not_start())
                    code = error.exit_code if isinstance(error, PartFailed) else COULD_NOT_START
                    self.report(reason=reason, exit_code=code, cannot_start=True)
                    return
            else:
                reason = await self._watch()
                if self.may_not_start() or self.launch.spec.type == "batch":
                    return
                self.main.mark_end_of_run(reason)
            failed = self.prepare_error is not None
            self.report(
                state="backoff", healthy=False, pid=None, reason=reason, cannot_start=failed
            )
            await self._back_off()

    async def _back_off(self) -> None:
        """New files end the pause after a crash, since they may be the cure."""
        launch = self.launch
        self.is_backing_off = True
        self.notify()
        await self.main.back_off(lambda: self.may_not_start() or self.launch is not launch)
        await self.until(lambda: not self.debug_copy or self.may_not_start())
        self.is_backing_off = False

    async def prepare_for_copy(self) -> None:
        """Does the part of a start that a copy shares, since the last start may have failed."""
        await self._prepare()
        if self.launch.spec.volumes:
            await self._slot.older_exited(self.generation)
        if self.plan.network:
            await self._agent.network.connect(self.folders)

    async def _end_debug_copy(self) -> None:
        if copy := self.debug_copy:
            if not copy.cancelling():
                copy.cancel()
            await asyncio.wait([copy])

    async def _wait_for_start_command(self) -> None:
        """If the command came but the server refused the launch, reports why and keeps asking.

        The server does not repeat the command for an attempt that the host has reported on.
        """
        record, session = self.record, self._agent.session
        attempt = AttemptId(index=record.report.index, generation=self.generation)

        def over() -> bool:
            return record.intent != "prepare" or self.may_not_start()

        await self.until(lambda: over() or record.start_refused is not None)
        for tries in itertools.count():
            if over():
                return
            self.report(reason=f"It cannot start: {record.start_refused}.", cannot_start=True)
            await self.until(over, backoff(tries))
            try:
                launches = await session.launches(
                    Attempts(job=record.report.job, attempts=[attempt])
                )
            except Unavailable:
                continue
            except Refusal as error:
                record.start_refused = describe(error).rstrip(".")
                continue
            for launch in launches:
                self._slot.admit(launch, "run")
            if not launches:  # The server no longer wants this attempt here.
                self._slot.stop_up_to(self.generation)

    async def _prepare(self) -> None:
        launch, agent = self.launch, self._agent
        if self._prepared and self._prepared[0] == launch:
            return
        driver = self.driver
        files = await self.render_files()
        plan = dataclasses.replace(plan_of(launch, agent.folder), files=files)
        await storage.provide(volumes_of(launch, agent.folder))
        make_folders(plan)
        if plan.endpoints_folder:
            await agent.endpoints.provide(plan.endpoints_folder, launch)
        if plan.network:
            await agent.network.prepare(launch, plan)
        if launch.spec.image and self.record.report.state == "preparing":
            self.report(reason="Making its root filesystem.")
        await driver.prepare(plan)
        self._prepared, self.prepare_error = (launch, plan), None
        self.prepare_tried.set()

    async def _start(self) -> bool:
        """Returns False if the attempt was stopped or superseded, or one of its ports is taken."""
        record, session = self.record, self._agent.session
        await self._prepare()
        if record.intent == "prepare":
            self.report(state="preparing", reason="Ready to start.", cannot_start=False)
            await self._wait_for_start_command()
            if not self.may_not_start():
                await self._prepare()
        if self.may_not_start():
            return False
        self._slot.remove_up_to(self.generation - 1)
        await self._slot.older_exited(self.generation)
        # A sidecar that runs already may be listening on one of them.
        if busy := [] if self._parts.any_running() else ports_in_use(self.launch):
            ports = ", ".join(f"{self.launch.ports[name]} ({name})" for name in busy)
            if record.has_run and not session.connected:  # Only a server can pick another port.
                raise SetupError(f"something else on the host uses port {ports}")
            self.report(ports_in_use=busy, reason=f"Something else on the host uses port {ports}.")
            return False
        if self.plan.network:
            await self._agent.network.connect(self.folders)
        await self._parts.start()
        if self.launch.spec.type == "batch" and not self.may_not_start():
            record.has_run = True  # Saved before the start, so that it never runs twice.
            await self._slot.save()
        if self.may_not_start():
            return False
        self._record_start(await self.driver.start(self.plan))
        return True

    def _record_start(self, handle: Handle) -> None:
        record, spec = self.record, self.launch.spec
        again = record.has_run and spec.type != "batch"
        self.main.note_start(handle)
        # A run that an earlier agent process started may have had any files.
        launch, plan = self._prepared or (None, self.plan)
        record.file_digests = digests_of(plan.files)
        waiting = "Waiting for its health check to pass." if spec.health else ""
        self.report(
            state="running",
            pid=handle["pid"],
            loaded=launch.files_version if launch else {},
            reload_error="",
            cannot_start=False,
            restarts=record.report.restarts + again,
            healthy=not spec.health and not again,
            reason=record.report.reason if again else waiting,
        )

    async def _watch(self) -> str:
        """Waits for the current run to end, stopping it if necessary. Returns why it ended."""
        record = self.record
        checks = [asyncio.create_task(self._check_health())]
        if liveness := self.launch.spec.liveness:
            watching = watch_liveness(liveness, self._probe(liveness), record.started_at)
            checks.append(asyncio.create_task(watching))
        if self.launch.files_version:
            checks.append(asyncio.create_task(self._reloader.run()))
        for check in checks:
            check.add_done_callback(lambda _: self.notify())

        def fault() -> str | None:
            return next((c.result() for c in checks if c.done() and not c.cancelled()), None)

        def leave_discovery() -> None:
            for check in checks:
                check.cancel()
            if self.is_stopping():
                self.report(state="stopping", healthy=False, reason="It is being stopped.")
            else:
                self.report(healthy=False, reason=fault())

        try:
            run = await self.main.finish(
                lambda: fault() is not None or self.is_stopping(), leave_discovery
            )
        finally:
            for check in checks:
                check.cancel()
        self.run_ended.set()
        self.run_ended = asyncio.Event()
        reason = f"{fault()} It was therefore restarted." if fault() else run.reason
        self.report(
            healthy=False,
            pid=None,
            exit_code=run.exit.code,
            reason=reason,
            last_run_seconds=run.seconds,
        )
        return reason

    def _probe(self, check: Check) -> Probe:
        return probe_of(check, self.launch, self.in_task)

    async def _check_health(self) -> str:
        """Reports the task's health. Returns only when the task must be restarted, and says why."""
        record, health = self.record, self.launch.spec.health
        if health is None:
            await asyncio.sleep(MIN_UPTIME_SECONDS)
            self.report(healthy=True, reason="")
            return await asyncio.Future[str]()

        def report(healthy: bool, reason: str) -> None:
            self.report(healthy=healthy, reason=reason)

        probe = self._probe(health)
        await watch_health(health, probe, record.started_at, record.report.healthy, report)
        return record.report.reason
