"""Shared by the control plane's processes: connecting, and running until told to stop."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, TLSConfig
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import MetricBuffer
from temporalio.service import RPCError, RPCStatusCode

from ..schemas.errors import BadInput, Conflict, Refusal, Unavailable
from ..schemas.settings import Settings
from ..store.db import Database, migrate
from .logs import configure_logs, temporal_runtime
from .settings import read_settings

log = logging.getLogger(__name__)


async def open_database(settings: Settings) -> Database:
    """Waits for PostgreSQL, so that processes can be started in any order."""
    database = Database(
        settings.database_url, settings.database_connections, settings.shard_databases
    )
    await until_it_works(lambda: asyncio.to_thread(migrate.require_current, database))
    return database


async def until_it_works(step: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await step()
        except Unavailable as error:
            log.warning("waiting: %s", error)
            await asyncio.sleep(1)
        else:
            return


async def connect_temporal(
    settings: Settings, *, lazy: bool = False, measurements: MetricBuffer | None = None
) -> Client:
    api_key = settings.temporal_api_key
    runtime = temporal_runtime(measurements) if measurements else None
    while True:
        try:
            return await Client.connect(
                settings.temporal_server,
                namespace=settings.temporal_namespace,
                api_key=api_key.get_secret_value() if api_key else None,
                tls=_temporal_tls(settings),
                data_converter=pydantic_data_converter,
                lazy=lazy,
                runtime=runtime,
            )
        except RuntimeError as error:
            log.warning("waiting for Temporal at %s: %s", settings.temporal_server, error)
            await asyncio.sleep(0.5)


async def require_namespace(temporal: Client, settings: Settings) -> None:
    """Waits for Temporal to answer."""
    name, address = settings.temporal_namespace, settings.temporal_server
    while True:
        try:
            await temporal.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=name), timeout=timedelta(seconds=5)
            )
        except (RPCError, RuntimeError) as error:
            status = getattr(error, "status", None)
            if status == RPCStatusCode.NOT_FOUND:
                raise Conflict(
                    f"Temporal at {address} has no namespace {name}: set TW_TEMPORAL_NAMESPACE, "
                    f"or run `temporal operator namespace create --namespace {name}`"
                ) from None
            if status in (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED):
                raise Conflict(
                    f"Temporal at {address} refuses access to the namespace {name} ({error}): "
                    "check TW_TEMPORAL_API_KEY and TW_TEMPORAL_TLS_CERT"
                ) from None
            log.warning("waiting for Temporal at %s: %s", address, error)
            await asyncio.sleep(1)
        else:
            return


def _temporal_tls(settings: Settings) -> TLSConfig | bool:
    files = (settings.temporal_tls_ca, settings.temporal_tls_cert, settings.temporal_tls_key)
    if not (settings.temporal_tls or settings.temporal_tls_server_name or any(files)):
        return False
    if bool(settings.temporal_tls_cert) != bool(settings.temporal_tls_key):
        raise BadInput("set both TW_TEMPORAL_TLS_CERT and TW_TEMPORAL_TLS_KEY, or neither")
    authority, certificate, key = map(_read, files)
    return TLSConfig(
        server_root_ca_cert=authority,
        client_cert=certificate,
        client_private_key=key,
        domain=settings.temporal_tls_server_name,
    )


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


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
