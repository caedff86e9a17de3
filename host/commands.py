"""Runs a short command, such as a health check or `tw exec`, and leaves no process of it behind."""

import asyncio
import contextlib
import marshal
import socket
from collections.abc import AsyncIterator, Coroutine
from subprocess import PIPE
from typing import Any

from .command_monitor import GRACE_SECONDS
from .driver import ExecCommand
from .errors import SetupError
from .monitored import encode_command, monitor_argv, monitor_environment


@contextlib.asynccontextmanager
async def running(
    command: ExecCommand,
    stdin: int = PIPE,
    stdout: int = PIPE,
    stderr: int = PIPE,
    *,
    children_first: bool = False,
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Starts the command under a `command_monitor`. Raises `SetupError` if it cannot start.

    A command that is still running when the block ends gets SIGTERM, and SIGKILL a moment later.
    With `children_first`, each process is killed only after it has had time to reap its children.
    That leaves no zombies, but a script may run its next line before its turn comes.
    """
    paths = [str(path) if path else None for path in (command.cgroup, command.pid_file)]
    argv, env = encode_command(command.argv, command.env)
    request = (argv, env, str(command.cwd), command.user, *paths, children_first)
    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *monitor_argv("command_monitor", str(theirs.fileno())),
                env=monitor_environment(),
                umask=command.umask,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.setblocking(False)
            await loop.sock_sendall(ours, marshal.dumps(request))
            reply = (await loop.sock_recv(ours, 8192)).decode(errors="replace")
            if reply != "running":
                raise SetupError(reply or "its monitor ended before it could start the command")
            yield process
        finally:
            ours.shutdown(socket.SHUT_WR)
            # Reading the rest of the output lets asyncio close the pipes.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), 2 * GRACE_SECONDS)


async def exit_code(process: asyncio.subprocess.Process) -> int:
    code = await process.wait()
    return code if code >= 0 else 128 - code


async def while_running(run_ended: asyncio.Event, command: Coroutine[Any, Any, int]) -> int:
    """Runs a command in a task, and cancels it if the task's run ends first."""
    work, task_ended = asyncio.create_task(command), asyncio.create_task(run_ended.wait())
    try:
        await asyncio.wait([work, task_ended], return_when=asyncio.FIRST_COMPLETED)
        # Wait a little longer, because a command that stops the task may still print output.
        if not (await asyncio.wait([work], timeout=1))[0]:
            raise SetupError("the task ended before the command did")
        return work.result()
    finally:
        work.cancel()
        task_ended.cancel()
