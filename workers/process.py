"""Shared by the control plane's processes: connecting, and running until told to stop."""

import asyncio
import logging
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from temporalio.client import Client
from temporalio.runtime import MetricBuffer

from ..activities import temporals
from ..activities.context import Control
from ..schemas.errors import BadInput, Refusal, Unavailable
from ..schemas.settings import Settings
from ..store.db import Database, migrate
from .logs import configure_logs, temporal_runtime
from .settings import read_settings

log = logging.getLogger(__name__)

Result = TypeVar("Result")


async def open_database(settings: Settings) -> Database:
    """Waits for PostgreSQL, so that processes can be started in any order."""
    database = Database(
        settings.database_url, settings.database_connections, settings.shard_databases
    )
    await until_it_works(lambda: asyncio.to_thread(migrate.require_current, database))
    for shard in settings.shard_databases:
        migrate.check_when_reached(database.of_shard(shard))
    return database


async def until_it_works(step: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        try:
            return await step()
        except Unavailable as error:
            log.warning("waiting: %s", error)
            await asyncio.sleep(0.5)


async def connect_temporal(
    settings: Settings, *, lazy: bool = False, measurements: MetricBuffer | None = None
) -> Client:
    runtime = temporal_runtime(measurements) if measurements else None
    return await until_it_works(partial(temporals.connect, settings, lazy=lazy, runtime=runtime))


async def require_namespace(temporal: Client) -> None:
    """Waits for Temporal to answer."""
    await until_it_works(partial(temporals.check_namespace, temporal))


async def open_shard_stores(control: Control, shard: str) -> Client:
    """Waits for the shard's database and its Temporal, and returns the client of that Temporal."""
    await until_it_works(partial(control.database.of_shard(shard).call, lambda tx: tx.now))
    temporal = await until_it_works(partial(control.temporals.of_shard, shard))
    await require_namespace(temporal)
    return temporal


async def repeat(what: str, period: float, step: Callable[[], Awaitable[object]]) -> None:
    """Runs `step` forever, with `period` seconds between runs. Errors are logged."""
    while True:
        try:
            await step()
        except Unavailable as error:
            log.warning("cannot %s: %s", what, error)
        except Exception:
            log.exception("cannot %s", what)
        await asyncio.sleep(period)


async def run_together(*parts: Coroutine[Any, Any, object]) -> None:
    """Runs the parts concurrently. When one ends, the others are cancelled."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)


def run_until_stopped(
    serve: Callable[[Settings], Coroutine[Any, Any, None]],
    new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
) -> None:
    configure_logs(os.environ)
    # Each connection takes a descriptor, and Docker starts a process with a soft limit of 1,024.
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await run_together(serve(read_settings()), stop.wait())

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


def as_program(main: Callable[[], None]) -> None:
    try:
        main()
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        sys.exit(2 if isinstance(refusal, BadInput) else 1)
