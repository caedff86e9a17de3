"""Runs a command inside a task, for health checks and `tw exec`."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from subprocess import PIPE

from .driver import ExecCommand

_GRACE_SECONDS = 1.0


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


@contextlib.asynccontextmanager
async def running(
    command: ExecCommand, stdin: int = PIPE, stdout: int = PIPE, stderr: int = PIPE
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Starts the command. When the block ends, kills what is left of its process group."""
    process = await asyncio.create_subprocess_exec(
        *command.argv,
        env=command.env,
        cwd=command.cwd,
        user=command.uid,
        group=command.gid,
        extra_groups=None if command.uid is None else [],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        try:
            if process.returncode is None:
                _signal_group(process.pid, signal.SIGTERM)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
        finally:
            _signal_group(process.pid, signal.SIGKILL)


async def exit_code(process: asyncio.subprocess.Process) -> int:
    code = await process.wait()
    return code if code >= 0 else 128 - code
