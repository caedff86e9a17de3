"""`tw broker`: holds agents' connections. `tw server` runs one too."""

import asyncio
import gc
import socket
import time
from collections.abc import Coroutine, Sized
from functools import partial
from typing import Any

import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from .. import __version__
from ..host.settings import server_urls
from ..schemas.errors import BadInput, Unavailable
from ..schemas.settings import Settings
from ..store.db.notifications import Notifications
from ..web.broker.agents import CHANNELS, Agents
from ..web.broker.broker import Broker
from . import process
from .http import check_tls, listen, serve_http

_ANY_ADDRESS = ("", "0.0.0.0", "[::]")
# A job's endpoints are read and sent at most this often.
_ENDPOINTS_PAUSE = 0.05
_MANY_CONNECTIONS = 2000
_GATHER_SECONDS, _SERVE_SECONDS, _STEADY_SECONDS = 0.02, 0.002, 0.5


def tick(settings: Settings) -> float:
    return min(settings.suspect_after / 10, 1)


async def start(broker: Broker) -> Agents:
    await process.until_it_works(broker.renew)
    return Agents(broker)


def loops(agents: Agents) -> list[Coroutine[Any, Any, None]]:
    broker, period = agents.broker, tick(agents.broker.settings)
    return [
        broker.notifications.run(),
        broker.token_checks.run(),
        broker.check_ins.run(),
        broker.reports.run(),
        process.repeat("renew the broker's lease", period, broker.renew),
        process.repeat("send agents elsewhere", period, agents.leave_if_cut_off),
        process.repeat("send endpoints", _ENDPOINTS_PAUSE, agents.endpoints.send_changes),
        process.repeat("pass questions on", 0, agents.pass_questions_on),
        process.repeat("answer queries", 0, agents.answer_queries),
    ]


async def serve_in_batches(connections: Sized) -> None:
    """With many connections, stops the whole event loop for moments, so that messages gather.

    Waking the process for one heartbeat costs more than serving it. The loop accepts only one
    connection in each turn, so it is not stopped while agents come and go.
    """
    while True:
        before = len(connections)
        await asyncio.sleep(_STEADY_SECONDS)
        while len(connections) == before >= _MANY_CONNECTIONS:
            time.sleep(_GATHER_SECONDS)
            await asyncio.sleep(_SERVE_SECONDS)


def own_url(settings: Settings) -> str:
    if settings.broker_url:
        urls = server_urls(settings.broker_url, "TW_BROKER_URL")
        if len(urls) != 1:
            raise BadInput("TW_BROKER_URL takes one address: the one that leads to this broker")
        return urls[0]
    host, _, port = settings.broker_listen.rpartition(":")
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://{socket.getfqdn() if host in _ANY_ADDRESS else host}:{port}"


async def _healthz(agents: Agents, _: Request) -> JSONResponse:
    try:
        agents.broker.require_database()
    except Unavailable as error:
        return JSONResponse({"error": {"code": error.code, "message": str(error)}}, error.status)
    return JSONResponse({"status": "ok", "version": __version__, "agents": len(agents.connections)})


async def serve(settings: Settings) -> None:
    check_tls(settings, settings.broker_listen)
    url, listener = own_url(settings), listen(settings.broker_listen, "TW_BROKER_LISTEN")
    database = await process.open_database(settings)
    notifications = Notifications(database, CHANNELS)
    datacenter = settings.broker_datacenter
    agents = await start(Broker(settings, database, notifications, url=url, datacenter=datacenter))
    app = Starlette(routes=[Route("/healthz", partial(_healthz, agents))])
    gc.freeze()
    await process.run_together(
        serve_http(app, agents, listener), serve_in_batches(agents.connections), *loops(agents)
    )


def main() -> None:
    # asyncio's own TLS takes a quarter of a megabyte for each connection.
    process.run_until_stopped(serve, uvloop.new_event_loop)


if __name__ == "__main__":
    process.as_program(main)
