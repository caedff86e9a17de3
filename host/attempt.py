"""The life of one attempt: prepare, start, watch, start again after a crash, stop, remove."""

import asyncio
import dataclasses
import logging
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from ..schemas.messages.agent_api import Launch
from .driver import Driver, ExecCommand, Exit, Handle, SetupError, TaskFolders, TaskPlan
from .endpoints import EndpointFiles
from .folder import AgentFolder, describe, remove_tree
from .health import probe_command, probe_http, probe_tcp, watch_health
from .heartbeat import Session, next_serial, wait_for_event
from .plans import context_of, discovered_jobs, files_of, make_folders, plan_of, substitute
from .ports import ports_in_use
from .records import AttemptRecord
from .templates import Templates

log = logging.getLogger(__name__)

FIRST_BACKOFF, LONGEST_BACKOFF = 0.2, 30.0
# A run this long ends a series of crashes.
STEADY_SECONDS = 30.0
# A task with no health check that has crashed before is healthy only once it has run this long.
PROBATION_SECONDS = 1.0
# As shells report a command that they cannot run.
COULD_NOT_START = 127


@dataclasses.dataclass(frozen=True)
class Surroundings:
    folder: AgentFolder
    session: Session
    drivers: Mapping[str, Driver]
    endpoints: EndpointFiles
    templates: Templates


@runtime_checkable
class Recovering(Protocol):
    async def recover(self, folders: TaskFolders) -> Handle | None:
        """The live run that an agent started but died before it could record, if any."""


class Home(Protocol):
    """What an attempt needs of its slot."""

    def superseded(self, generation: int) -> bool: ...

    def stop_up_to(self, generation: int) -> None: ...

    def remove_up_to(self, generation: int) -> None: ...

    async def older_exited(self, generation: int) -> None: ...

    def save_soon(self) -> None: ...

    async def save(self) -> None: ...


def _account_of(ending: Exit) -> str:
    if ending.out_of_memory:
        return "It ran out of memory and was killed."
    if ending.code is None:
        return "It ended, and its exit code was lost."
    if ending.code - 128 in set(signal.Signals):
        return f"It exited with code {ending.code} ({signal.Signals(ending.code - 128).name})."
    return f"It exited with code {ending.code}."


class Attempt:
    def __init__(self, record: AttemptRecord, home: Home, around: Surroundings) -> None:
        self.record = record
        report = record.report
        self.generation = report.generation
        self.folders = around.folder.of_attempt(report.job, report.index, report.generation)
        self.exited = asyncio.Event()
        # Set once preparing has been tried; `fault` then says what went wrong, if anything.
        self.tried = asyncio.Event()
        self.fault: str | None = None
        self._home, self._around = home, around
        self._prepared: tuple[Launch, TaskPlan] | None = None
        self._poked = asyncio.Event()
        self._crashes = 0
        # Set when the present run ends, and then replaced.
        self.run_over = asyncio.Event()

    @property
    def launch(self) -> Launch:
        assert self.record.launch
        return self.record.launch

    @property
    def driver(self) -> Driver:
        kind = "container" if self.launch.spec.image else "process"
        if kind not in self._around.drivers:
            raise SetupError(f"this host's {kind} driver is off: see `tw agent --check`")
        return self._around.drivers[kind]

    @property
    def plan(self) -> TaskPlan:
        return self._prepared[1] if self._prepared else plan_of(self.launch, self._around.folder)

    def poke(self) -> None:
        """The record's intent, or the slot's floor, has changed."""
        self._poked.set()

    async def exec_command(self, command: list[str]) -> ExecCommand:
        if self.record.handle is None:
            raise SetupError("the task is not running")
        return await self.driver.exec_command(self.plan, self.record.handle, command)

    def _tell(self, **changes: Any) -> None:
        report = self.record.report
        if "reason" in changes:
            changes["reason"] = changes["reason"].replace("\0", "")[:2000]
        if any(getattr(report, key) != value for key, value in changes.items()):
            changes["serial"] = next_serial(report.serial)
            self.record.report = report.model_copy(update=changes)
            self._around.session.publish(self.record.report)
            self._home.save_soon()

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while not condition() and (deadline is None or time.monotonic() < deadline):
            self._poked.clear()
            await wait_for_event(self._poked, deadline and deadline - time.monotonic())

    def _stopping(self) -> bool:
        return self.record.intent in ("stop", "remove")

    def _barred(self) -> bool:
        return self._stopping() or self._home.superseded(self.generation)

    async def live(self, inherited: bool) -> None:
        """Returns when the attempt has been removed. A fault of the agent's own does not end it."""
        while True:
            try:
                await self._live(inherited)
                return
            except Exception as error:
                expected = isinstance(error, SetupError | OSError)
                log.error("%s: %s", self.folders.root.name, describe(error), exc_info=not expected)
                self._tell(reason=f"The agent cannot go on with it: {describe(error)}.")
                inherited = True
                await asyncio.sleep(2)

    async def _live(self, inherited: bool) -> None:
        record = self.record
        if record.report.state != "exited":
            if record.launch is None:
                await self._undo_set_up()
            elif not inherited or await self._take_over():
                await self._keep_running()
            if not self._barred():  # It has ended by itself, and "exited" speaks for the slot.
                self._home.stop_up_to(self.generation)
            self.tried.set()
            await self._home.older_exited(self.generation)
            self._tell(state="exited", healthy=False, pid=None)
        self.tried.set()
        self.exited.set()
        endpoints = self._around.folder.endpoints / self.folders.root.name
        self._around.endpoints.forget(endpoints)
        await self._until(lambda: record.intent == "remove")
        await self._undo_set_up()
        for path in (endpoints, self.folders.root):
            await asyncio.to_thread(remove_tree, path)

    async def _undo_set_up(self) -> None:
        if self.folders.root.exists():
            # Where the record was lost, nothing says which driver made the folder.
            for driver in [self.driver] if self.record.launch else self._around.drivers.values():
                await driver.tear_down(self.folders)

    async def _take_over(self) -> bool:
        """Picks up after an earlier agent. Returns whether the attempt can go on."""
        record, session = self.record, self._around.session
        batch = self.launch.spec.type == "batch"
        booted = record.boot_id != session.boot_id
        if booted:
            record.handle = record.stop_began = record.signalled_at = record.kill_by = None
        if self.folders.root.exists():
            if not booted and isinstance(self.driver, Recovering):
                found = await self.driver.recover(self.folders)
                if found and found != record.handle:
                    self._note_start(found)
            if record.handle is None:
                await self.driver.kill(self.folders)
        if record.handle:
            if folder := self.plan.endpoints_folder:
                self._around.endpoints.keep(folder, discovered_jobs(self.launch))
            if not await self.driver.attach(self.plan, record.handle):
                self._tell(healthy=False)
            return True
        if self._barred():
            return False
        if batch and (booted or record.has_run):
            if record.report.exit_code is None:
                self._tell(reason="Its host restarted." if booted else _account_of(Exit(None)))
            return False
        if booted:
            self._tell(state="backoff" if record.has_run else "preparing", healthy=False, pid=None)
            self._tell(reason="Its host restarted.")
            if self.launch.spec.waits_for_fence:
                # The host may have been fenced meanwhile, and the slot given to another.
                self._tell(reason="Its host restarted; it starts once the agent has checked in.")
                check_in = asyncio.create_task(session.checked_in.wait())
                check_in.add_done_callback(lambda _: self.poke())
                await self._until(lambda: check_in.done() or self._barred())
                check_in.cancel()
            record.boot_id = session.boot_id
        return True

    async def _keep_running(self) -> None:
        record = self.record
        while record.handle or not self._barred():
            try:
                if record.handle is None and not await self._start():
                    return
            except (SetupError, OSError) as error:
                self._prepared, self.fault = None, describe(error)
                self.tried.set()
                reason = f"It cannot start: {self.fault.rstrip('.')}."
                if self.launch.spec.type == "batch":
                    await self._until(lambda: record.intent != "prepare" or self._barred())
                    self._tell(reason=reason, exit_code=COULD_NOT_START)
                    return
            else:
                reason = await self._watch()
                if self._barred() or self.launch.spec.type == "batch":
                    return
            self._tell(state="backoff", healthy=False, pid=None, reason=reason)
            pause = min(LONGEST_BACKOFF, FIRST_BACKOFF * 2 ** min(self._crashes, 16))
            self._crashes += 1
            await self._until(self._barred, pause)

    async def _prepare(self) -> None:
        launch, around = self.launch, self._around
        if self._prepared and self._prepared[0] == launch:
            return
        driver = self.driver
        files = await files_of(launch, around.folder, around.templates)
        plan = dataclasses.replace(plan_of(launch, around.folder), files=files)
        make_folders(plan)
        if plan.endpoints_folder:
            await around.endpoints.provide(plan.endpoints_folder, discovered_jobs(launch))
        if launch.spec.image and self.record.report.state == "preparing":
            self._tell(reason="Making its root filesystem.")
        await driver.prepare(plan)
        self._prepared, self.fault = (launch, plan), None
        self.tried.set()

    async def _start(self) -> bool:
        """Returns False if the attempt is not to start after all."""
        record, session = self.record, self._around.session
        await self._prepare()
        if record.intent == "prepare":
            self._tell(state="preparing", reason="Ready to start.")
            await self._until(lambda: record.intent != "prepare" or self._barred())
            if not self._barred():
                await self._prepare()
        if self._barred():
            return False
        self._home.remove_up_to(self.generation - 1)
        await self._home.older_exited(self.generation)
        if busy := ports_in_use(self.launch):
            ports = ", ".join(f"{self.launch.ports[name]} ({name})" for name in busy)
            if record.has_run and not session.in_touch:  # Nobody could give it another port.
                raise SetupError(f"something else on the host uses port {ports}")
            self._tell(ports_in_use=busy, reason=f"Something else on the host uses port {ports}.")
            return False
        if self.launch.spec.type == "batch" and not self._barred():
            record.has_run = True  # On disk first, so that it cannot run twice.
            await self._home.save()
        if self._barred():
            return False
        self._note_start(await self.driver.start(self.plan))
        return True

    def _note_start(self, handle: Handle) -> None:
        record, spec = self.record, self.launch.spec
        again = record.has_run and spec.type != "batch"
        record.handle, record.has_run, record.started_at = handle, True, time.monotonic()
        waiting = "Waiting for its health check to pass." if spec.health else ""
        self._tell(
            state="running",
            pid=handle["pid"],
            restarts=record.report.restarts + again,
            healthy=not spec.health and not again,
            reason=record.report.reason if again else waiting,
        )

    async def _watch(self) -> str:
        """Follows one run to its end, and says how it ended."""
        record = self.record
        assert record.handle
        ended = asyncio.create_task(self.driver.wait(self.plan, record.handle))
        gave_up = asyncio.create_task(self._check_health())
        for task in (ended, gave_up):
            task.add_done_callback(lambda _: self.poke())
        try:
            await self._until(lambda: ended.done() or gave_up.done() or self._stopping())
            unhealthy = gave_up.done()
            if unhealthy:
                gave_up.result()
            gave_up.cancel()
            stopped = not ended.done()
            if stopped:
                await self._stop(record.handle, ended.done)
            ending = await ended
        finally:
            ended.cancel()
            gave_up.cancel()
        self.run_over.set()
        self.run_over = asyncio.Event()
        reason = _account_of(ending)
        if unhealthy:
            reason = f"{record.report.reason} It was restarted for that."
        elif stopped:
            reason = "It was stopped."
        if time.monotonic() - record.started_at > STEADY_SECONDS:
            self._crashes = 0
        record.handle = record.stop_began = record.signalled_at = None
        self._tell(healthy=False, pid=None, exit_code=ending.code, reason=reason)
        return reason

    async def _stop(self, handle: Handle, ended: Callable[[], bool]) -> None:
        """The one way in which a task is stopped: leave discovery, wait, signal, wait, kill."""
        record, stop = self.record, self.launch.spec.stop
        began = record.stop_began = record.stop_began or time.monotonic()

        async def wait_until(moment: Callable[[], float]) -> None:
            while not ended() and (left := moment() - time.monotonic()) > 0:
                if self._stopping():
                    self._tell(state="stopping", healthy=False, reason="It is being stopped.")
                self._poked.clear()
                await wait_for_event(self._poked, left)

        def kill_by() -> float:
            return record.kill_by or float("inf")

        # A deadline leaves at least half of its time for the task to shut down in.
        await wait_until(lambda: min(began + stop.delay, (began + kill_by()) / 2))
        if record.signalled_at is None:
            await self.driver.signal(self.plan, handle, signal.Signals[f"SIG{stop.signal}"])
        signalled = record.signalled_at = record.signalled_at or time.monotonic()
        self._home.save_soon()
        await wait_until(lambda: min(signalled + stop.timeout, kill_by()))
        if not ended():
            await self.driver.kill(self.folders)

    async def _check_health(self) -> None:
        """Returns if the task is to be restarted."""
        launch, record = self.launch, self.record
        health = launch.spec.health
        if health is None:
            await asyncio.sleep(PROBATION_SECONDS)
            self._tell(healthy=True, reason="")
            await asyncio.Event().wait()
            return
        context = context_of(launch, self._around.folder)

        async def probe() -> str | None:
            if health.command:
                words = [substitute(word, context) for word in health.command]
                return await probe_command(await self.exec_command(words))
            port = launch.ports[health.tcp or health.port or ""]
            if health.http is None:
                return await probe_tcp(launch.address, port)
            return await probe_http(launch.address, port, health.http)

        def tell(healthy: bool, reason: str) -> None:
            self._tell(healthy=healthy, reason=reason)

        await watch_health(health, probe, record.started_at, record.report.healthy, tell)
