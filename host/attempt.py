"""Runs one attempt: prepare, start, watch, restart after a crash, stop and remove."""

import asyncio
import dataclasses
import itertools
import logging
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ..schemas.checks import Check
from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import AttemptReport, Launch
from ..schemas.messages.host_steps import AttemptId, Attempts
from .driver import Driver, ExecCommand, Exit, Handle, SetupError, TaskPlan
from .endpoints import EndpointFiles
from .folder import AgentFolder, describe, remove_tree
from .health import Probe, probe_of, watch_health, watch_liveness
from .heartbeat import Session, next_serial, wait_for_event
from .logs import mark_end_of_run
from .network.tasks import PrivateNetwork
from .plans import context_of, discovered_jobs, files_of, make_folders, plan_of, substitute
from .ports import ports_in_use
from .records import AttemptRecord, Intent
from .templates import Templates

log = logging.getLogger(__name__)

FIRST_BACKOFF, LONGEST_BACKOFF = 0.2, 30.0
# The restart backoff is reset after a run that lasts this long.
BACKOFF_RESET_SECONDS = 30.0
# After a crash, a task with no health check must run this long to count as healthy.
MIN_UPTIME_SECONDS = 1.0
# The exit code that shells use for a command that they cannot run.
COULD_NOT_START = 127


@dataclasses.dataclass(frozen=True)
class AgentParts:
    folder: AgentFolder
    session: Session
    drivers: Mapping[str, Driver]
    endpoints: EndpointFiles
    network: PrivateNetwork
    templates: Templates


class OwningSlot(Protocol):
    """The methods of `Slot` that an attempt uses."""

    def superseded(self, generation: int) -> bool: ...

    def admit(self, launch: Launch, intent: Intent) -> None: ...

    def stop_up_to(self, generation: int) -> None: ...

    def remove_up_to(self, generation: int) -> None: ...

    async def older_exited(self, generation: int) -> None: ...

    def save_soon(self) -> None: ...

    async def save(self) -> None: ...


def _backoff(failures: int) -> float:
    return min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(failures, 16))


def _describe_exit(result: Exit) -> str:
    if result.out_of_memory:
        return "It ran out of memory and was killed."
    if result.code is None:
        return "It ended, and its exit code was lost."
    if result.code - 128 in set(signal.Signals):
        return f"It exited with code {result.code} ({signal.Signals(result.code - 128).name})."
    return f"It exited with code {result.code}."


class Attempt:
    def __init__(self, record: AttemptRecord, slot: OwningSlot, agent: AgentParts) -> None:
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
        self._crashes = 0
        # Set when the current run ends. Each run has a new event.
        self.run_ended = asyncio.Event()

    @property
    def launch(self) -> Launch:
        assert self.record.launch
        return self.record.launch

    @property
    def driver(self) -> Driver:
        return self._agent.drivers[self.launch.spec.driver]

    @property
    def plan(self) -> TaskPlan:
        return self._prepared[1] if self._prepared else plan_of(self.launch, self._agent.folder)

    def current_report(self) -> AttemptReport:
        """Gives the uptime and not the start time, so that the host's clock need not be right."""
        record = self.record
        running = record.handle and record.boot_id == self._agent.session.boot_id
        uptime = self._run_seconds() if running else None
        return record.report.model_copy(update={"uptime": uptime})

    def _run_seconds(self) -> float:
        # A dev host keeps its boot id through a real reboot, which resets the clock.
        return max(0, round(time.monotonic() - self.record.started_at, 3))

    def notify(self) -> None:
        """Wakes the attempt after its intent or its slot's floor has changed."""
        self._changed.set()

    async def exec_command(self, command: list[str]) -> ExecCommand:
        if self.record.handle is None:
            raise SetupError("the task is not running")
        return await self.driver.exec_command(self.plan, self.record.handle, command)

    def _report(self, **changes: Any) -> None:
        report = self.record.report
        if "reason" in changes:
            changes["reason"] = changes["reason"].replace("\0", "")[:2000]
        if any(getattr(report, key) != value for key, value in changes.items()):
            changes["serial"] = next_serial(report.serial)
            self.record.report = report.model_copy(update=changes)
            self._agent.session.publish(self.current_report())
            self._slot.save_soon()

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while not condition() and (deadline is None or time.monotonic() < deadline):
            self._changed.clear()
            await wait_for_event(self._changed, deadline and deadline - time.monotonic())

    def _stopping(self) -> bool:
        return self.record.intent in ("stop", "remove")

    def _may_not_start(self) -> bool:
        return self._stopping() or self._slot.superseded(self.generation)

    async def run(self, inherited: bool) -> None:
        """Returns when the attempt has been removed. Retries after an error in the agent."""
        while True:
            try:
                await self._run(inherited)
                return
            except Exception as error:
                expected = isinstance(error, SetupError | OSError)
                log.error("%s: %s", self.folders.root.name, describe(error), exc_info=not expected)
                self._report(reason=f"The agent failed to manage it: {describe(error)}.")
                inherited = True
                await asyncio.sleep(2)

    async def _run(self, inherited: bool) -> None:
        record = self.record
        if record.report.state != "exited":
            if record.launch is None:
                await self._wait_for_start_command()
            if record.launch is None:
                await self._tear_down()
            elif not inherited or await self._adopt():
                await self._keep_running()
            await self._agent.network.release(self.folders)
            # It ended by itself. "exited" promises that older attempts have stopped too.
            if not self._may_not_start():
                self._slot.stop_up_to(self.generation)
            self.prepare_tried.set()
            await self._slot.older_exited(self.generation)
            self._report(state="exited", healthy=False, pid=None)
        self.prepare_tried.set()
        self.exited.set()
        endpoints = self._agent.folder.endpoints / self.folders.root.name
        self._agent.endpoints.forget(endpoints)
        await self._until(lambda: record.intent == "remove")
        await self._tear_down()
        for path in (endpoints, self.folders.root):
            await asyncio.to_thread(remove_tree, path)

    async def _tear_down(self) -> None:
        if self.folders.root.exists():
            # If the record was lost, the driver is unknown, so ask every driver.
            for driver in [self.driver] if self.record.launch else self._agent.drivers.values():
                await driver.tear_down(self.folders)

    async def _adopt(self) -> bool:
        """Continues where an earlier agent process stopped. Returns whether the attempt may run."""
        record, session = self.record, self._agent.session
        batch = self.launch.spec.type == "batch"
        rebooted = record.boot_id != session.boot_id
        if rebooted:
            if record.handle and not batch:
                self._mark_end_of_run("Its host restarted.")
            record.handle = record.stop_began = record.signalled_at = record.kill_by = None
        if self.folders.root.exists():
            if not rebooted:
                found = await self.driver.recover(self.folders)
                if found and found != record.handle:
                    self._record_start(found)
            if record.handle is None:
                await self.driver.kill(self.folders)
        if record.handle:
            if folder := self.plan.endpoints_folder:
                self._agent.endpoints.track(folder, discovered_jobs(self.launch))
            if not await self.driver.attach(self.plan, record.handle):
                self._report(healthy=False)
            return True
        if self._may_not_start():
            return False
        if batch and (rebooted or record.has_run):
            if record.report.exit_code is None:
                self._report(
                    reason="Its host restarted." if rebooted else _describe_exit(Exit(None))
                )
            return False
        if rebooted:
            self._report(
                state="backoff" if record.has_run else "preparing", healthy=False, pid=None
            )
            self._report(reason="Its host restarted.")
            if self.launch.spec.waits_for_fence:
                # While the host was down, it may have been fenced and the task moved elsewhere.
                self._report(reason="Its host restarted; it starts once the agent has checked in.")
                check_in = asyncio.create_task(session.checked_in.wait())
                check_in.add_done_callback(lambda _: self.notify())
                await self._until(lambda: check_in.done() or self._may_not_start())
                check_in.cancel()
            record.boot_id = session.boot_id
        return True

    async def _keep_running(self) -> None:
        record = self.record
        while record.handle or not self._may_not_start():
            try:
                if record.handle is None and not await self._start():
                    return
            except (SetupError, OSError) as error:
                self._prepared, self.prepare_error = None, describe(error)
                self.prepare_tried.set()
                reason = f"It cannot start: {self.prepare_error.rstrip('.')}."
                if self.launch.spec.type == "batch":
                    await self._until(lambda: record.intent != "prepare" or self._may_not_start())
                    self._report(reason=reason, exit_code=COULD_NOT_START, cannot_start=True)
                    return
            else:
                reason = await self._watch()
                if self._may_not_start() or self.launch.spec.type == "batch":
                    return
                self._mark_end_of_run(reason)
            failed = self.prepare_error is not None
            self._report(
                state="backoff", healthy=False, pid=None, reason=reason, cannot_start=failed
            )
            self._crashes += 1
            await self._until(self._may_not_start, _backoff(self._crashes - 1))

    def _mark_end_of_run(self, reason: str) -> None:
        mark_end_of_run(self.folders.log_file, self.launch.spec.logs, reason)

    async def _wait_for_start_command(self) -> None:
        """If the command came but the server refused the launch, reports why and keeps asking.

        The server does not repeat the command for an attempt that the host has reported on.
        """
        record, session = self.record, self._agent.session
        attempt = AttemptId(index=record.report.index, generation=self.generation)

        def over() -> bool:
            return record.intent != "prepare" or self._may_not_start()

        await self._until(lambda: over() or record.start_refused is not None)
        for tries in itertools.count():
            if over():
                return
            self._report(reason=f"It cannot start: {record.start_refused}.", cannot_start=True)
            await self._until(over, _backoff(tries))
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
        files = await files_of(launch, agent.folder, agent.templates)
        plan = dataclasses.replace(plan_of(launch, agent.folder), files=files)
        make_folders(plan)
        if plan.endpoints_folder:
            await agent.endpoints.provide(plan.endpoints_folder, discovered_jobs(launch))
        if plan.network:
            await agent.network.prepare(launch, plan)
        if launch.spec.image and self.record.report.state == "preparing":
            self._report(reason="Making its root filesystem.")
        await driver.prepare(plan)
        self._prepared, self.prepare_error = (launch, plan), None
        self.prepare_tried.set()

    async def _start(self) -> bool:
        """Returns False if the attempt was stopped or superseded, or one of its ports is taken."""
        record, session = self.record, self._agent.session
        await self._prepare()
        if record.intent == "prepare":
            self._report(state="preparing", reason="Ready to start.", cannot_start=False)
            await self._wait_for_start_command()
            if not self._may_not_start():
                await self._prepare()
        if self._may_not_start():
            return False
        self._slot.remove_up_to(self.generation - 1)
        await self._slot.older_exited(self.generation)
        if busy := ports_in_use(self.launch):
            ports = ", ".join(f"{self.launch.ports[name]} ({name})" for name in busy)
            if record.has_run and not session.connected:  # Only a server can pick another port.
                raise SetupError(f"something else on the host uses port {ports}")
            self._report(ports_in_use=busy, reason=f"Something else on the host uses port {ports}.")
            return False
        if self.plan.network:
            await self._agent.network.connect(self.folders)
        if self.launch.spec.type == "batch" and not self._may_not_start():
            record.has_run = True  # Saved before the start, so that it never runs twice.
            await self._slot.save()
        if self._may_not_start():
            return False
        self._record_start(await self.driver.start(self.plan))
        return True

    def _record_start(self, handle: Handle) -> None:
        record, spec = self.record, self.launch.spec
        again = record.has_run and spec.type != "batch"
        record.handle, record.has_run, record.started_at = handle, True, time.monotonic()
        waiting = "Waiting for its health check to pass." if spec.health else ""
        self._report(
            state="running",
            pid=handle["pid"],
            cannot_start=False,
            restarts=record.report.restarts + again,
            healthy=not spec.health and not again,
            reason=record.report.reason if again else waiting,
        )

    async def _watch(self) -> str:
        """Waits for the current run to end, stopping it if necessary. Returns why it ended."""
        record = self.record
        assert record.handle
        ended = asyncio.create_task(self.driver.wait(self.plan, record.handle))
        checks = [asyncio.create_task(self._check_health())]
        if liveness := self.launch.spec.liveness:
            watching = watch_liveness(liveness, self._probe(liveness), record.started_at)
            checks.append(asyncio.create_task(watching))
        tasks: list[asyncio.Task[Any]] = [ended, *checks]
        for task in tasks:
            task.add_done_callback(lambda _: self.notify())
        try:
            await self._until(lambda: any(task.done() for task in tasks) or self._stopping())
            fault = next((check.result() for check in checks if check.done()), None)
            for check in checks:
                check.cancel()
            if fault:
                self._report(healthy=False, reason=fault)
            stopped = not ended.done()
            if stopped:
                await self._stop(record.handle, ended.done)
            result = await ended
        finally:
            for task in tasks:
                task.cancel()
        self.run_ended.set()
        self.run_ended = asyncio.Event()
        reason = _describe_exit(result)
        if fault:
            reason = f"{fault} It was therefore restarted."
        elif stopped:
            reason = "It was stopped."
        lasted = self._run_seconds()
        if lasted > BACKOFF_RESET_SECONDS:
            self._crashes = 0
        record.handle = record.stop_began = record.signalled_at = None
        self._report(
            healthy=False, pid=None, exit_code=result.code, reason=reason, last_run_seconds=lasted
        )
        return reason

    async def _stop(self, handle: Handle, ended: Callable[[], bool]) -> None:
        """Every stop takes these steps: leave discovery, wait, signal, wait, kill."""
        record, stop = self.record, self.launch.spec.stop
        began = record.stop_began = record.stop_began or time.monotonic()

        async def wait_until(moment: Callable[[], float]) -> None:
            while not ended() and (left := moment() - time.monotonic()) > 0:
                if self._stopping():
                    self._report(state="stopping", healthy=False, reason="It is being stopped.")
                self._changed.clear()
                await wait_for_event(self._changed, left)

        def kill_by() -> float:
            return record.kill_by or float("inf")

        # Under a deadline, leave the task at least half of the time to shut down.
        await wait_until(lambda: min(began + stop.delay, (began + kill_by()) / 2))
        if record.signalled_at is None:
            of_image = None if stop.names_signal else handle.get("stop_signal")
            number = int(of_image or signal.Signals[f"SIG{stop.signal}"])
            await self.driver.signal(self.plan, handle, number)
        signalled = record.signalled_at = record.signalled_at or time.monotonic()
        self._slot.save_soon()
        await wait_until(lambda: min(signalled + stop.timeout, kill_by()))
        if not ended():
            await self.driver.kill(self.folders)

    def _probe(self, check: Check) -> Probe:
        context = context_of(self.launch, self._agent.folder)

        async def in_task(command: list[str]) -> ExecCommand:
            return await self.exec_command([substitute(word, context) for word in command])

        return probe_of(check, self.launch, in_task)

    async def _check_health(self) -> str:
        """Reports the task's health. Returns only when the task must be restarted, and says why."""
        record, health = self.record, self.launch.spec.health
        if health is None:
            await asyncio.sleep(MIN_UPTIME_SECONDS)
            self._report(healthy=True, reason="")
            return await asyncio.Future[str]()

        def report(healthy: bool, reason: str) -> None:
            self._report(healthy=healthy, reason=reason)

        probe = self._probe(health)
        await watch_health(health, probe, record.started_at, record.report.healthy, report)
        return record.report.reason
