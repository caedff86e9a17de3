"""Whether a process of the control plane on this machine works. It imports little, for speed."""

import socket

from ..schemas.errors import Unavailable
from .settings import read_settings

_TIMEOUT = 5
# Three missed check-ins.
_SILENCE = 10
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "[::]": "[::1]"}


def check_listener(*, of_broker: bool) -> None:
    import httpx

    settings = read_settings()
    host, _, port = (settings.broker_listen if of_broker else settings.listen).rpartition(":")
    url = f"{'https' if settings.tls_cert else 'http'}://{_OWN_ADDRESS.get(host, host)}:{port}"
    try:
        # Its certificate names its public address, and nothing secret is sent.
        reply = httpx.get(f"{url}/healthz", verify=False, trust_env=False, timeout=_TIMEOUT)
    except httpx.HTTPError as error:
        raise Unavailable(f"{url} does not answer: {error}") from None
    if not reply.is_success:
        raise Unavailable(f"{url} answers {reply.status_code}: {reply.text[:300]}")


def check_scheduler(shard: str) -> None:
    import psycopg

    from ..store.db.address import connection_parameters

    try:
        with psycopg.connect(**connection_parameters(read_settings().database_url)) as connection:
            seen = connection.execute(
                "SELECT FROM schedulers WHERE shard = %s AND machine = %s "
                "AND seen_at > extract(epoch FROM now()) - %s",
                (shard, socket.gethostname(), _SILENCE),
            ).rowcount
    except psycopg.Error as error:
        raise Unavailable(f"the database is unavailable: {error}") from None
    if not seen:
        raise Unavailable(f"no scheduler of {shard} on this machine has checked in lately")


def check_stores() -> None:
    """Names every database and Temporal that does not answer, or is not set up for this release."""
    import asyncio
    from contextlib import closing

    from ..activities import temporals
    from ..store.db import Database, migrate

    settings = read_settings()

    async def check_temporal(name: str) -> None:
        await temporals.check_namespace(await temporals.connect(settings.for_shard(name)))

    async def check_all(database: Database) -> list[str]:
        checks = [
            (name, asyncio.to_thread(migrate.require_current, store))
            for name, store in database.stores.items()
        ] + [(name, check_temporal(name)) for name in settings.temporals]
        errors = await asyncio.gather(*(check for _, check in checks), return_exceptions=True)
        return [
            f"{name or 'region'}: {error}"
            for (name, _), error in zip(checks, errors, strict=True)
            if error
        ]

    with closing(Database(settings.database_url, 1, settings.shard_databases)) as database:
        if problems := asyncio.run(check_all(database)):
            raise Unavailable("\n".join(problems))
