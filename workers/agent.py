"""`tw agent`, also run as `python -m opentwine.workers.agent` with settings in the environment."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from ..host.errors import describe
from ..host.folder import AgentFolder
from ..host.joining import with_token
from ..host.link import HttpClient, ServerLink
from ..host.machine import Machine
from ..host.service_status import ENROLLED, ServiceStatus
from ..host.settings import AgentSettings
from ..schemas.errors import BadInput, Refusal
from .host_workers import Poller, Workers
from .logs import configure_logs

log = logging.getLogger("opentwine.agent")


async def serve(settings: AgentSettings) -> None:
    """Runs the agent until it is cancelled. Raises `Refusal` if its settings cannot work."""
    status = ServiceStatus()
    settings.require_server()
    folder = AgentFolder(settings.folder)
    folder.open()
    with contextlib.closing(folder):
        folder.protect(settings.disk_key)
        async with contextlib.aclosing(HttpClient(settings.urls, settings.ca_file)) as http:
            settings = await with_token(settings, folder, http)
            link = ServerLink(http, settings.urls, settings.token)
            machine = Machine(settings, folder, link)
            workers = Workers(machine, Poller(settings, machine.session))
            machine.session.listeners.append(workers)
            await machine.resume()
            loops = [asyncio.create_task(machine.run_periodic_checks())]
            try:
                try:
                    await machine.session.enrol()
                except Refusal as error:
                    name = settings.facts.name
                    raise Refusal(f"the server refused to enrol {name}: {error}") from None
                status.show(f"{ENROLLED} as {settings.facts.name}")
                loops.append(asyncio.create_task(machine.talk_to_server()))
                await asyncio.gather(*loops)
            finally:
                for loop in loops:
                    loop.cancel()
                workers.stop()
                await machine.close()


def run_until_signalled(
    work: Coroutine[Any, Any, None],
    new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
) -> None:
    """Runs `work`, then exits the process without waiting for open long polls."""
    configure_logs(os.environ)
    # Each task takes a few descriptors here, and inherits this limit.
    files, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, min(ceiling, 2**16)), ceiling))
    loop = new_loop()
    task = loop.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    code = 0
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        log.info("stopped; tasks keep running")
    except (Refusal, OSError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        code = 2 if isinstance(error, BadInput) else 1
    except Exception:
        log.exception("the agent failed; tasks keep running")
        code = 1
    sys.stderr.flush()
    os._exit(code)


async def _serve_from_environment() -> None:
    await serve(AgentSettings.read(os.environ))


if __name__ == "__main__":
    run_until_signalled(_serve_from_environment())
