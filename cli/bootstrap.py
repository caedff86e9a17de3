"""`tw bootstrap` and `tw health`. They run beside a server or a scheduler, with its settings."""

import socket
from contextlib import closing
from enum import StrEnum
from typing import Annotated

import typer

from ..schemas.errors import BadInput
from . import output
from .common import Json, database_url


class Part(StrEnum):
    server = "server"
    broker = "broker"
    scheduler = "scheduler"
    stores = "stores"


def bootstrap(
    name: Annotated[str, typer.Option(help="Shown as the author of changes.")] = "admin",
    again: Annotated[bool, typer.Option("--again", help="Even if there is an admin.")] = False,
    as_json: Json = False,
) -> None:
    """Create the first admin token directly in the database. It is shown only once.

    Example: TW_DATABASE_URL=postgresql://tw@db/tw tw bootstrap
    """
    from ..store.broker import first_tokens
    from ..store.db import Database, migrate

    url = database_url()
    if not name.isprintable() or not 0 < len(name) <= 100:
        raise BadInput("--name takes up to 100 printable characters")
    with closing(Database(url, connections=1)) as database:
        migrate.require_current(database)
        author = f"tw bootstrap on {socket.gethostname()}"
        token = database.run(first_tokens.bootstrap, name, author, again=again)
    output.report(as_json, {"token": token}, token)


def health(
    part: Part,
    shard: Annotated[
        str, typer.Option(envvar="TW_SHARD", help="The scheduler's shard.")
    ] = "shard-1",
    as_json: Json = False,
) -> None:
    """Check this machine's server, broker or scheduler. It exits with 0 if that is healthy.

    `stores` checks every PostgreSQL and Temporal that the settings name.

    Example: tw health scheduler --shard shard-2
    """
    from ..workers import health as checks

    if part == Part.stores:
        checks.check_stores()
        output.report(as_json, {"status": "ok"}, "every store is healthy")
        return
    if part == Part.scheduler:
        checks.check_scheduler(shard)
    else:
        checks.check_listener(of_broker=part == Part.broker)
    output.report(as_json, {"status": "ok"}, f"the {part} is healthy")
