"""Runs the container tools: runc, skopeo, umoci and btrfs."""

import asyncio
import contextlib
import os
from pathlib import Path

from ..driver import SetupError


class ToolError(SetupError):
    """A tool failed. The text is the end of what it printed."""


def tool_environment() -> dict[str, str]:
    """Passes on the agent's proxy and other variables, but not its token or systemd's sockets."""
    private = ("TW_", "NOTIFY_SOCKET", "LISTEN_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    return kept | {"LC_ALL": "C"}


async def run_tool(*argv: str | Path, cwd: Path | None = None, timeout: float = 120) -> bytes:
    """Returns the standard output. Kills the tool on a timeout or a cancellation."""
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            cwd=cwd,
            umask=0o022,  # Applies to parent folders that an image's layers do not list.
            env=tool_environment(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
    except FileNotFoundError:
        raise ToolError(f"{argv[0]} is not installed on this host") from None
    try:
        async with asyncio.timeout(timeout):
            output, errors = await process.communicate()
    except TimeoutError:
        raise ToolError(f"{argv[0]} did not finish in {timeout:.0f} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode:
        raise ToolError(last_error_line(errors) or f"{argv[0]} exited with {process.returncode}")
    return output


def last_error_line(errors: bytes) -> str:
    """Returns the last line of a tool's errors, without the fields that its logger adds."""
    lines = errors.decode(errors="replace").strip().splitlines()
    last = lines[-1].strip(" ⨯") if lines else ""  # noqa: RUF001
    if ' msg="' in last:
        last = last.partition(' msg="')[2].removesuffix('"').replace("\\n", " ").replace("\\", "")
    return last[-1000:]
