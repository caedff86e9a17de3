"""Runs a command in a copy of a task, for `tw debug`.

The copy has the task's image, environment, files, volumes, network and limits. The task is not
restarted while the copy exists, so that the two never compete for its data or its ports.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable

from .attempt import Attempt
from .driver import ExecCommand
from .errors import SetupError
from .files import remove_tree
from .plans import make_folders

# The copy is kept like a sidecar, so whatever removes an attempt removes it too, even after a crash
# of the agent. No real sidecar can have this name.
_PART = "_debug"
# How long to wait for the current run of a crashing task to end.
_RUN_END_SECONDS = 10.0
_NOTE = " It is not restarted while `tw debug` is open."

Runner = Callable[[ExecCommand], Awaitable[int]]


async def run_in_copy(attempt: Attempt, command: list[str], run: Runner) -> int:
    """`run` runs the command and returns its exit code."""
    if attempt.record.launch is None:
        raise SetupError(f"its host has no spec to copy. {attempt.record.report.reason}".strip())
    if attempt.may_not_start():
        raise SetupError("it has been stopped")
    if attempt.debug_copy:
        raise SetupError("a copy of it is open already")
    copy = attempt.debug_copy = asyncio.create_task(_copy(attempt, command, run))
    try:
        await asyncio.wait([copy])
    finally:
        if not copy.cancelling():
            copy.cancel()
        await asyncio.wait([copy])
        attempt.debug_copy = None
        attempt.report(reason=attempt.record.report.reason.removesuffix(_NOTE))
        attempt.notify()
    if copy.cancelled():
        raise SetupError("it was stopped, and its copy with it")
    return copy.result()


async def _copy(attempt: Attempt, command: list[str], run: Runner) -> int:
    await attempt.prepare_tried.wait()
    if attempt.launch.spec.volumes:
        await attempt.until(lambda: attempt.is_backing_off, _RUN_END_SECONDS)
        if not attempt.is_backing_off:
            raise SetupError("it is running, and a copy would share its volumes: use `tw exec`")
    if attempt.is_backing_off:
        attempt.report(reason=attempt.record.report.reason + _NOTE)
        await attempt.prepare_for_copy()
    plan = dataclasses.replace(
        attempt.plan,
        folders=attempt.folders.of_part(_PART),
        part_of=attempt.folders,
        command=command,
        args=[],
        files=await attempt.render_files(),
    )

    async def remove() -> None:
        await attempt.driver.tear_down(plan.folders)
        for folder in (plan.folders.root, plan.folders.logs):
            await asyncio.to_thread(remove_tree, folder)

    make_folders(plan)
    making = asyncio.create_task(attempt.driver.copy_command(plan))
    try:
        return await run(await asyncio.shield(making))
    finally:
        # A thread that is still making a mount cannot be cancelled.
        await asyncio.gather(making, return_exceptions=True)
        await remove()
