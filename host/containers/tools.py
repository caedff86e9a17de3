"""Runs the programs that containers need, such as runc, skopeo and nft."""

import asyncio
import contextlib
import os
import shutil
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from pathlib import Path

from ..commands import running
from ..driver import ExecCommand
from ..errors import SetupError


class ToolError(SetupError):
    """A tool failed. The text is the end of what it printed."""

    def __init__(self, text: str, output: bytes = b"", errors: bytes = b"") -> None:
        super().__init__(text)
        self.output, self.errors = output, errors


def tool_environment() -> dict[str, str]:
    """Passes on the agent's proxy and other variables, but not its token or systemd's sockets."""
    private = ("TW_", "NOTIFY_SOCKET", "LISTEN_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    return kept | {"LC_ALL": "C"}


@contextlib.asynccontextmanager
async def _running_directly(command: ExecCommand, stdin: int) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(
        *command.argv,
        cwd=command.cwd,
        umask=command.umask,
        env=command.env,
        stdin=stdin,
        stdout=PIPE,
        stderr=PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def run_tool(
    *argv: str | Path,
    cwd: Path = Path(),
    timeout: float = 120,
    monitored: bool = False,
    input: str | None = None,
) -> bytes:
    """Returns the standard output. Kills the tool on a timeout or a cancellation.

    Set `monitored` for a tool that can run for long. It then ends with the agent, and so do any
    processes that it started. That adds some milliseconds to its start.
    """
    if not shutil.which(argv[0]):
        raise ToolError(f"{argv[0]} is not installed on this host")
    # The umask applies to parent folders that an image's layers do not list.
    command = ExecCommand([*map(str, argv)], tool_environment(), cwd, umask=0o022)
    stdin = DEVNULL if input is None else PIPE
    started = running(command, stdin) if monitored else _running_directly(command, stdin)
    try:
        async with asyncio.timeout(timeout), started as process:
            output, errors = await process.communicate(None if input is None else input.encode())
    except TimeoutError:
        raise ToolError(f"{argv[0]} did not finish in {timeout:.0f} s") from None
    if process.returncode:
        cause = last_error_line(errors) or f"{argv[0]} exited with {process.returncode}"
        raise ToolError(cause, output, errors)
    return output


def last_error_line(errors: bytes) -> str:
    """Returns the last line of a tool's errors, without the fields that its logger adds."""
    lines = errors.decode(errors="replace").strip().splitlines()
    last = lines[-1].strip(" ⨯") if lines else ""  # noqa: RUF001
    if ' msg="' in last:
        last = last.partition(' msg="')[2].removesuffix('"').replace("\\n", " ").replace("\\", "")
    return last[-1000:]
