"""Runs HTTP, TCP and command checks, and decides whether a task is healthy or must restart."""

import asyncio
import contextlib
import os
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from subprocess import DEVNULL, STDOUT
from urllib.parse import quote

import aiohttp
from yarl import URL

from ..schemas.addresses import authority
from ..schemas.checks import Check, Health
from ..schemas.messages.agent_api import Launch
from ..schemas.units import format_duration
from .commands import exit_code, running
from .driver import ExecCommand
from .errors import SetupError

# Until a check first passes, the pause between checks grows from this value to `interval`. A task
# that is ready after T seconds is therefore noticed within another T/4.
_FIRST_PAUSE = 0.02
_GROWTH = 1.25
_MAX_READ_BYTES = 64 * 1024

# A probe returns why the check failed, or None if it passed.
Probe = Callable[[], Awaitable[str | None]]


def request_target(path: str) -> str:
    return quote(path if path.startswith("/") else f"/{path}", safe="/?&=%:@!$'()*+,;")


@contextlib.asynccontextmanager
async def request_to_task(
    method: str,
    address: str,
    port: int,
    path: str,
    body: str = "",
    scheme: str = "http",
    own_headers: Mapping[str, str] | None = None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Sends one request on a new connection. Follows no redirect, and has no timeout.

    It verifies no certificate: the task is on this host, and its certificate names its service.
    """
    url = URL(f"{scheme}://{authority(address, port)}{request_target(path)}", encoded=True)
    headers = {"User-Agent": "opentwine-health", "Accept-Encoding": "identity"}
    if body.lstrip().startswith(("{", "[")):
        headers["Content-Type"] = "application/json"
    headers |= {name.title(): value for name, value in (own_headers or {}).items()}
    names_server = scheme == "https" and "Host" in headers
    server_name = URL(f"//{headers['Host']}").raw_host if names_server else None
    http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True, ssl=False),
        timeout=aiohttp.ClientTimeout(),
        skip_auto_headers=["Content-Type"],
        auto_decompress=False,
        max_field_size=_MAX_READ_BYTES,
    )
    # aiohttp has no public option for this. A silent second try would hide a failed check.
    http._retry_connection = False
    async with (
        http,
        http.request(
            method,
            url,
            data=body.encode() or None,
            headers=headers,
            allow_redirects=False,
            server_hostname=server_name,
        ) as response,
    ):
        yield response


async def probe_tcp(address: str, port: int) -> str | None:
    _, writer = await asyncio.open_connection(address, port)
    writer.close()
    return None


async def probe_http(
    address: str,
    port: int,
    path: str,
    scheme: str = "http",
    headers: Mapping[str, str] | None = None,
) -> str | None:
    try:
        async with request_to_task("GET", address, port, path, "", scheme, headers) as response:
            status = response.status
            # Only the status counts, but closing mid-reply would make the task log broken pipes.
            with contextlib.suppress(OSError, EOFError, aiohttp.ClientError):
                async with asyncio.timeout(0.05):
                    await response.content.readexactly(_MAX_READ_BYTES)
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientResponseError) as error:
        # A minimal server, such as `echo HTTP/1.1 200 OK | nc -l`, closes after the status line.
        status = getattr(error.message, "code", 0)
    if not status:
        return f"GET {request_target(path)} got no valid HTTP response"
    return None if 200 <= status < 400 else f"GET {request_target(path)} answered {status}"


async def probe_command(command: ExecCommand) -> str | None:
    # Discard the output, because it could contain a secret.
    # Few containers have a process 1 that reaps orphans. There, each check that timed out would
    # leave a zombie, until the task reached its limit of processes.
    in_container = command.cgroup is not None
    async with running(command, DEVNULL, DEVNULL, STDOUT, children_first=in_container) as process:
        code = await exit_code(process)
    return f"the command exited with code {code}" if code else None


def probe_of(
    check: Check, launch: Launch, in_task: Callable[[list[str]], Awaitable[ExecCommand]]
) -> Probe:
    """A private task is checked at its host's port too, which is the way that its clients take."""

    async def probe() -> str | None:
        if check.command:
            return await probe_command(await in_task(check.command))
        port = launch.ports[check.tcp or check.port or ""]
        if check.path is None:
            return await probe_tcp(launch.address, port)
        scheme = "https" if check.https else "http"
        return await probe_http(launch.address, port, check.path, scheme, check.headers)

    return probe


async def run_probe(probe: Probe, timeout: float) -> str | None:
    try:
        async with asyncio.timeout(timeout):
            return await probe()
    except TimeoutError:
        return f"no answer within {format_duration(timeout)}"
    except ssl.SSLError as error:
        cause = getattr(error, "os_error", error)
        return f"TLS failed ({str(cause.reason).lower().replace('_', ' ')})"
    except OSError as error:
        return os.strerror(error.errno).lower() if error.errno and error.errno > 0 else str(error)
    except (SetupError, ValueError, aiohttp.ClientError) as error:
        return str(error)


async def watch_health(
    health: Health,
    probe: Probe,
    started_at: float,
    healthy: bool,
    report: Callable[[bool, str], None],
) -> None:
    """Calls `report(healthy, reason)`. Returns once the task was unhealthy for `restart_after`."""
    pause = health.interval if healthy else _FIRST_PAUSE
    failures = 0
    failing_since = None if healthy else max(time.monotonic(), started_at + health.grace)
    in_grace = not healthy
    while True:
        await asyncio.sleep(max(_FIRST_PAUSE, min(pause, health.interval)))
        fault = await run_probe(probe, health.timeout)
        now = time.monotonic()
        if fault is None:
            pause, failures, failing_since, in_grace = health.interval, 0, None, False
            report(True, "")
            continue
        pause = min(pause * _GROWTH, health.interval)
        failures += 1
        if failing_since is None and failures >= health.failures:
            failing_since = now
        if failing_since is None or (in_grace and now < started_at + health.grace):
            continue
        report(False, f"Its health check fails: {fault}.")
        if health.restart_after is not None and now - failing_since >= health.restart_after:
            return


async def watch_liveness(check: Check, probe: Probe, started_at: float) -> str:
    """Returns why the check fails, once it has failed `failures` times in a row."""
    failures, has_passed = 0, False
    while True:
        await asyncio.sleep(check.interval)
        fault = await run_probe(probe, check.timeout)
        if fault is None:
            failures, has_passed = 0, True
        elif has_passed or time.monotonic() >= started_at + check.grace:
            failures += 1
            if failures >= check.failures:
                return f"Its liveness check fails: {fault}."
