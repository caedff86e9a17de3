"""`tw server`: the API, the pages, the Temporal gateway, a broker, and the judging of hosts."""

import gc
import warnings
from contextlib import suppress

import uvloop
from pydantic.warnings import UnsupportedFieldAttributeWarning

from ..activities import pruning, temporals
from ..host.settings import server_urls
from ..schemas.errors import BadInput, Unavailable
from ..schemas.messages.rollout import SUBMITTED_CHANNEL
from ..schemas.settings import Settings
from ..store.broker import health, relay
from ..store.db.notifications import Notifications
from ..store.directory import metric_sources
from ..store.shard import restore, strays
from ..store.shard.job_changes import JOB_CHANNEL
from ..store.views.job_owner import owned_since
from ..web.app import make_app
from ..web.broker.agents import CHANNELS as BROKER_CHANNELS
from ..web.broker.broker import Broker
from ..web.context import Services
from ..web.gateway import start_gateway
from ..web.streams import Streams
from . import broker, notifier, process
from .http import check_tls, listen, serve_http
from .keys import KeyHolder

_PRUNE_PERIOD = 600

CHANNELS = (*BROKER_CHANNELS, JOB_CHANNEL, SUBMITTED_CHANNEL, relay.ANSWER_CHANNEL)


async def _check_on_hosts(services: Services) -> None:
    await services.run(restore.end_if_safe)
    await services.run(strays.forget_fenced)
    while await services.run(health.find_suspects, services.settings):
        pass
    await services.run(health.declare_lost, services.settings)


async def _prune(services: Services) -> None:
    for store in services.database.stores.values():
        with suppress(Unavailable):
            await pruning.prune(store, services.settings)


async def _prune_periodically(services: Services) -> None:
    # The server runs while it connects, since heartbeats do not need Temporal.
    await process.require_namespace(services.temporal)
    period = min(_PRUNE_PERIOD, max(services.settings.keep_history, 1))
    await process.repeat("delete old records", period, lambda: _prune(services))


async def _take_up_key(services: Services, holder: KeyHolder) -> None:
    if key := services.settings.secret_key:
        # A server whose key has been retired still hears heartbeats, and `holder` logs the cause.
        with suppress(Unavailable):
            await holder.check_in()
            await services.run(metric_sources.encrypt_passwords, key)


async def serve(settings: Settings) -> None:
    check_tls(settings, settings.listen, settings.gateway_listen)
    if len(server_urls(settings.server_url, "TW_SERVER_URL")) > 1:
        raise BadInput("TW_SERVER_URL takes one address: the one that leads to this server")
    # FastAPI silences this harmless one while it builds a body's model, but ours are built later.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    database = await process.open_database(settings)
    notifications = Notifications(database, CHANNELS)
    temporal = await process.connect_temporal(settings, lazy=True)
    services = Services(settings, database, temporal, notifications)
    title = f"the server at {settings.listen}"
    holder = KeyHolder(database, settings.secret_key, title, services.signing_keys.use)
    await _take_up_key(services, holder)
    own_broker = Broker(settings, database, notifications)
    app = make_app(services, own_broker)
    gateway = await start_gateway(
        settings,
        services.authenticate,
        lambda caller, job: services.run(owned_since, caller, job),
        database,
        services.signing_keys,
    )
    try:
        listener = listen(settings.listen, "TW_LISTEN")
        agents = await broker.start(own_broker)
        gc.freeze()
        await process.run_together(
            serve_http(app, agents, listener, Streams(services)),
            *broker.loops(agents),
            process.repeat(
                "check on hosts", broker.tick(settings), lambda: _check_on_hosts(services)
            ),
            process.repeat("use renewed certificates", 1, lambda: temporals.renew([temporal])),
            notifier.run(database, settings),
            _prune_periodically(services),
            holder.run(),
        )
    finally:
        await gateway.stop(0)


def main() -> None:
    process.run_until_stopped(serve, uvloop.new_event_loop)


if __name__ == "__main__":
    process.as_program(main)
