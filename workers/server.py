"""`tw server`: the API, the pages, heartbeats and the Temporal gateway."""

import asyncio
import gc
import socket
import ssl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from pydantic.warnings import UnsupportedFieldAttributeWarning

from ..schemas.addresses import is_loopback
from ..schemas.errors import BadInput, Conflict
from ..schemas.messages.rollout import SUBMITTED_CHANNEL
from ..schemas.names import ENDPOINTS_CHANNEL
from ..schemas.settings import Settings
from ..store.broker import relay
from ..store.db import retention
from ..store.db.notifications import Notifications
from ..store.directory.tokens import REVOKED_CHANNEL
from ..store.shard.job_state import JOB_CHANNEL
from ..store.views.job_owner import owned_since
from ..web.app import make_app
from ..web.context import Services
from ..web.gateway import start_gateway
from ..web.heartbeats import HeartbeatBatcher
from . import process

_PRUNE_PERIOD = 600

CHANNELS = (
    ENDPOINTS_CHANNEL,
    JOB_CHANNEL,
    REVOKED_CHANNEL,
    SUBMITTED_CHANNEL,
    relay.QUESTION_CHANNEL,
    relay.ANSWER_CHANNEL,
)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # The process has its own handlers, and long polls are not worth waiting for.
        yield


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise BadInput(f"TW_LISTEN must look like 127.0.0.1:7700, not {address}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise Conflict(f"cannot listen on {address}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_tls(settings: Settings) -> None:
    certificate, key = settings.tls_cert, settings.tls_key
    if bool(certificate) != bool(key):
        raise BadInput("set both TW_TLS_CERT and TW_TLS_KEY, or neither")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except ssl.SSLError:
            raise BadInput(
                f"{certificate} and {key} are not a PEM certificate and its unencrypted key"
            ) from None
        except OSError as error:
            raise BadInput(f"cannot read {certificate} or {key}: {error.strerror}") from None
        return
    for address in (settings.listen, settings.gateway_listen):
        host, _, port = address.rpartition(":")
        if port.isdecimal() and not (settings.allow_plaintext or is_loopback(host)):
            raise BadInput(
                f"tokens would reach {address} unencrypted: "
                "set TW_TLS_CERT and TW_TLS_KEY, or TW_ALLOW_PLAINTEXT=true"
            )


async def _prune(services: Services) -> None:
    while await services.run(retention.prune, services.settings):
        await asyncio.sleep(0.2)


async def _keep_house(services: Services) -> None:
    # The server runs while it connects, since heartbeats do not need Temporal.
    await process.require_namespace(services.temporal, services.settings)
    await process.repeat("delete old records", _PRUNE_PERIOD, lambda: _prune(services))


async def serve(settings: Settings) -> None:
    check_tls(settings)
    # FastAPI silences this harmless one while it builds a body's model, but ours are built later.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    database = await process.open_database(settings)
    notifications = Notifications(database, CHANNELS)
    temporal = await process.connect_temporal(settings, lazy=True)
    services = Services(settings, database, temporal, notifications)
    heartbeats = HeartbeatBatcher(services)
    config = uvicorn.Config(
        make_app(services, heartbeats),
        log_config=None,
        access_log=False,
        lifespan="off",
        server_header=False,
        timeout_keep_alive=75,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    gateway = await start_gateway(
        settings, services.authenticate, lambda caller, job: services.run(owned_since, caller, job)
    )
    tick = min(settings.suspect_after / 10, 1)
    gc.freeze()
    try:
        await process.run_together(
            _HttpServer(config).serve([_listen(settings.listen)]),
            notifications.run(),
            heartbeats.write_reports(),
            process.repeat("write heartbeats", tick, heartbeats.write_quiet_beats),
            process.repeat("check on hosts", tick, heartbeats.check_on_hosts),
            _keep_house(services),
        )
    finally:
        await gateway.stop(0)


def main() -> None:
    process.run_until_stopped(serve)


if __name__ == "__main__":
    process.as_program(main)
