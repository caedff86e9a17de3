"""`tw server`: the API, the pages, heartbeats and the Temporal gateway."""

import gc
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ..schemas.errors import BadInput, Conflict
from ..schemas.rollout import SUBMITTED_CHANNEL
from ..schemas.settings import Settings
from ..store import relay
from ..store.discovery import ENDPOINTS_CHANNEL
from ..store.job_state import JOB_CHANNEL
from ..store.notifications import Notifications
from ..store.tokens import REVOKED_CHANNEL
from ..web.app import make_app
from ..web.context import Services
from ..web.gateway import start_gateway
from ..web.heartbeats import HeartbeatDesk
from . import process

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


async def serve(settings: Settings) -> None:
    database = await process.open_database(settings)
    notifications = Notifications(database, CHANNELS)
    temporal = await process.connect_temporal(settings, lazy=True)
    services = Services(settings, database, temporal, notifications)
    heartbeats = HeartbeatDesk(services)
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
    gateway = await start_gateway(settings, services.authenticate)
    gc.freeze()
    try:
        await process.run_together(
            _HttpServer(config).serve([_listen(settings.listen)]),
            notifications.run(),
            heartbeats.write_reports(),
            heartbeats.watch_hosts(),
        )
    finally:
        await gateway.stop(0)


def main() -> None:
    process.run_until_stopped(serve)


if __name__ == "__main__":
    process.as_program(main)
