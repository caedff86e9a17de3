"""Runs an attempt's init steps in order, and keeps its sidecars running until it has ended."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..schemas.parts import PartStatus
from .driver import Handle
from .errors import SetupError, describe
from .plans import make_folders
from .records import RunRecord
from .task_process import COULD_NOT_START, TaskProcess

if TYPE_CHECKING:
    from .attempt import Attempt

log = logging.getLogger(__name__)


class PartFailed(SetupError):
    """The main process cannot start, because of an init step or a sidecar."""

    def __init__(self, text: str, exit_code: int | None) -> None:
        super().__init__(text)
        self.exit_code = exit_code


class Parts:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._processes: dict[str, TaskProcess] = {}
        # A task for each sidecar that has started. It ends when the sidecar has stopped for good.
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._to_stop: set[str] = set()

    @property
    def processes(self) -> Mapping[str, TaskProcess]:
        """In the order of their starts."""
        attempt, launch = self._attempt, self._attempt.record.launch
        if launch and not self._processes:
            for name in launch.spec.parts:
                record = attempt.record.parts.setdefault(name, RunRecord())
                self._processes[name] = TaskProcess(attempt, record, name)
        return self._processes

    def any_running(self) -> bool:
        return bool(self._keepers) or any(part.record.handle for part in self.processes.values())

    def _statuses(self) -> dict[str, PartStatus]:
        spec = self._attempt.launch.spec
        first = [PartStatus(name=step.name, kind="init") for step in spec.init]
        first += [PartStatus(name=sidecar.name, kind="sidecar") for sidecar in spec.sidecars]
        return {status.name: status for status in (*first, *self._attempt.record.report.parts)}

    def _report(self, name: str, **changes: Any) -> None:
        statuses = self._statuses()
        statuses[name] = statuses[name].model_copy(update=changes)
        self._attempt.report(parts=list(statuses.values()))

    async def adopt(self, rebooted: bool) -> None:
        """Continues where an earlier agent process stopped. After a reboot, all runs again."""
        for name, part in self.processes.items():
            if rebooted and part.record.has_run:
                part.mark_end_of_run("Its host restarted.")
                self._report(name, state="waiting", pid=None, reason="Its host restarted.")
            if found := await part.recover(rebooted):
                self._record_start(name, found)
        for sidecar in self._attempt.launch.spec.sidecars:
            if self._attempt.record.handle or self.processes[sidecar.name].record.handle:
                self._keep(sidecar.name)

    async def start(self) -> None:
        """Does what must precede the main process, and is not done yet. Raises `PartFailed`."""
        attempt, spec = self._attempt, self._attempt.launch.spec
        for step in spec.init:
            if self._statuses()[step.name].state != "succeeded" and not attempt.may_not_start():
                await self._run_step(step.name)
        for sidecar in spec.sidecars:
            if sidecar.name not in self._keepers and not attempt.may_not_start():
                await self._start(sidecar.name)
                self._keep(sidecar.name)

    async def _run_step(self, name: str) -> None:
        attempt, step = self._attempt, self.processes[name]
        if attempt.record.report.state == "preparing":
            attempt.report(reason=f"Running the init step {name}.")
        if not step.record.handle:
            await self._start(name)
        run = await step.finish(attempt.is_stopping)
        ended = {"pid": None, "exit_code": run.exit.code, "reason": run.reason}
        if run.was_stopped:
            self._report(name, state="stopped", **ended)
            return
        if run.exit.code == 0:
            self._report(name, state="succeeded", pid=None, exit_code=0, reason="")
            return
        self._report(name, state=self._state_after_failure(), **ended)
        if attempt.launch.spec.type != "batch":
            step.mark_end_of_run(run.reason)
        cause = f"its init step {name} {run.reason.removeprefix('It ')}"
        raise PartFailed(cause, run.exit.code)

    def _state_after_failure(self) -> str:
        """A batch task that cannot start is retried by its job, as a new attempt."""
        record = self._attempt.record
        is_final = self._attempt.launch.spec.type == "batch" and not record.has_run
        return "failed" if is_final else "backoff"

    async def _start(self, name: str) -> None:
        part = self.processes[name]
        try:
            plan = part.plan
            if plan.spec.image:  # A plain process shares the main process's folder and files.
                plan = dataclasses.replace(plan, files=await self._attempt.render_files())
            make_folders(plan)
            await part.driver.prepare(plan)
            self._record_start(name, await part.driver.start(plan))
        except (SetupError, OSError) as error:
            cause = describe(error).replace("\0", "").rstrip(".")
            state = self._state_after_failure()
            self._report(name, state=state, reason=f"It cannot start: {cause}.")
            kind = "init step" if self._statuses()[name].kind == "init" else "sidecar"
            raise PartFailed(f"its {kind} {name} failed: {cause}", COULD_NOT_START) from None

    def _record_start(self, name: str, handle: Handle) -> None:
        part = self.processes[name]
        restarts = self._statuses()[name].restarts + part.record.has_run
        part.note_start(handle)
        self._report(name, state="running", pid=handle["pid"], restarts=restarts)

    def _keep(self, name: str) -> None:
        self._keepers[name] = asyncio.create_task(self._keep_running(name))

    async def _keep_running(self, name: str) -> None:
        sidecar = self.processes[name]

        def may_not_start() -> bool:
            return name in self._to_stop or self._attempt.may_not_start()

        while sidecar.record.handle or not may_not_start():
            try:
                if not sidecar.record.handle:
                    await self._start(name)
                run = await sidecar.finish(lambda: name in self._to_stop)
                self._report(name, pid=None, exit_code=run.exit.code, reason=run.reason)
                if not may_not_start():
                    self._report(name, state="backoff")
                    sidecar.mark_end_of_run(run.reason)
            except PartFailed:
                pass  # Its status says why.
            except Exception as error:
                expected = isinstance(error, SetupError | OSError)
                log.error("%s: %s", sidecar.folders.id, describe(error), exc_info=not expected)
                await asyncio.sleep(2)
            await sidecar.back_off(may_not_start)
        self._report(name, state="stopped")

    async def stop(self) -> None:
        """Stops them one at a time, the last first. Call it when the main process has ended."""
        for name, part in reversed(list(self.processes.items())):
            self._to_stop.add(name)
            self._attempt.notify()
            if part.record.handle and name not in self._keepers:  # An adopted init step.
                self._keep(name)
            if name in self._keepers:
                await self._keepers[name]
            elif self._statuses()[name].state == "backoff":
                self._report(name, state="stopped")

    def let_go(self) -> None:
        """Stops supervising the sidecars, and leaves them running."""
        for keeper in self._keepers.values():
            keeper.cancel()
        self._keepers.clear()
