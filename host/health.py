"""HTTP, TCP and command health checks, and the verdicts that follow from them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from subprocess import DEVNULL, STDOUT
from urllib.parse import quote

from ..schemas.task import Health
from ..schemas.units import format_duration
from .commands import exit_code, running
from .driver import ExecCommand, SetupError

# Until the first pass the pause starts this short and grows to the interval, so that a task is
# seen to be ready within a quarter of the time that it took.
_FIRST_PAUSE = 0.02
_GROWTH = 1.25

# Returns what is wrong, or None.
Probe = Callable[[], Awaitable[str | None]]


def authority(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def request_target(path: str) -> str:
    return quote(path if path.startswith("/") else f"/{path}", safe="/?&=%:@!$'()*+,;")


async def probe_tcp(address: str, port: int) -> str | None:
    _, writer = await asyncio.open_connection(address, port)
    writer.close()
    return None


async def probe_http(address: str, port: int, path: str) -> str | None:
    # Only the status matters, and a full HTTP client costs five times the CPU on every probe.
    reader, writer = await asyncio.open_connection(address, port)
    with contextlib.closing(writer):
        target = request_target(path)
        writer.write(
            f"GET {target} HTTP/1.1\r\nHost: {authority(address, port)}\r\n"
            "User-Agent: opentwine-health\r\nAccept: */*\r\nConnection: close\r\n\r\n".encode()
        )
        words = (await reader.readline()).split()
        if len(words) < 2 or not words[0].startswith(b"HTTP/") or not words[1].isdigit():
            return f"GET {target} was not answered in HTTP"
        # Hanging up in mid-answer would fill the task's log with broken pipes.
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            async with asyncio.timeout(0.05):
                await reader.readexactly(64 * 1024)
    status = int(words[1])
    return None if 200 <= status < 400 else f"GET {target} answered {status}"


async def probe_command(command: ExecCommand) -> str | None:
    # Its output is not quoted: it could hold a secret.
    async with running(command, DEVNULL, DEVNULL, STDOUT) as process:
        code = await exit_code(process)
    return f"the command exited with code {code}" if code else None


async def _fault(probe: Probe, timeout: float) -> str | None:
    try:
        async with asyncio.timeout(timeout):
            return await probe()
    except TimeoutError:
        return f"no answer within {format_duration(timeout)}"
    except OSError as error:
        return os.strerror(error.errno).lower() if error.errno and error.errno > 0 else str(error)
    except (SetupError, ValueError) as error:
        return str(error)


async def watch_health(
    health: Health,
    probe: Probe,
    started_at: float,
    healthy: bool,
    tell: Callable[[bool, str], None],
) -> None:
    """Tells each verdict. Returns only when the task has been unhealthy for `restart_after`."""
    pause = health.interval if healthy else _FIRST_PAUSE
    failures = 0
    failing_since = None if healthy else max(time.monotonic(), started_at + health.grace)
    in_grace = not healthy
    while True:
        await asyncio.sleep(max(_FIRST_PAUSE, min(pause, health.interval)))
        fault = await _fault(probe, health.timeout)
        now = time.monotonic()
        if fault is None:
            pause, failures, failing_since, in_grace = health.interval, 0, None, False
            tell(True, "")
            continue
        pause = min(pause * _GROWTH, health.interval)
        failures += 1
        if failing_since is None and failures >= health.failures:
            failing_since = now
        if failing_since is None or (in_grace and now < started_at + health.grace):
            continue
        tell(False, f"Its health check fails: {fault}.")
        if health.restart_after is not None and now - failing_since >= health.restart_after:
            return
