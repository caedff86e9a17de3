"""`tw server`, `tw broker`, `tw scheduler` and `tw migrate`. Their settings are TW_ variables."""

import os
from typing import Annotated

import typer

from ..schemas.errors import Conflict, Unavailable
from .common import database_url
from .output import say


def server() -> None:
    """Run the API, the pages, the gateway, the health checks and a broker.

    Example: TW_DATABASE_URL=postgresql://tw@db/tw TW_TEMPORAL_SERVER=temporal:7233 tw server
    """
    from ..workers.server import main

    main()


def broker(
    listen: Annotated[
        str | None, typer.Option(help="Or TW_BROKER_LISTEN.", show_default="127.0.0.1:7702")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(help="How agents reach it. Or TW_BROKER_URL.", show_default="from --listen"),
    ] = None,
    datacenter: Annotated[
        str | None,
        typer.Option(help="Whose agents prefer it. Or TW_BROKER_DATACENTER.", show_default="any"),
    ] = None,
) -> None:
    """Hold agents' connections in place of the servers, for a large region.

    Agents learn of it from the servers, and need no new setting.

    Example: tw broker --listen 0.0.0.0:7702 --url https://b1.example.com:7702 --datacenter dc-1
    """
    from ..workers.broker import main

    given = {"TW_BROKER_LISTEN": listen, "TW_BROKER_URL": url, "TW_BROKER_DATACENTER": datacenter}
    os.environ.update({name: value for name, value in given.items() if value})
    main()


def scheduler(
    shard: Annotated[
        str, typer.Option(envvar="TW_SHARD", help="The shard to serve. A new name adds one.")
    ] = "shard-1",
) -> None:
    """Run the workflows and the allocator of one shard.

    Example: tw scheduler --shard shard-2
    """
    from ..workers.scheduler import main

    main(shard)


def migrate() -> None:
    """Bring the region's and the shards' databases to this release's schema. Safe to repeat.

    Example: TW_DATABASE_URL=postgresql://tw@db/tw tw migrate
    """
    from ..store.db.database import title_of
    from ..store.db.migrate import upgrade
    from ..workers.settings import read_shard_databases

    shards = read_shard_databases()
    upgrade(database_url())
    say("the database's schema is up to date")
    failures = []
    for shard, url in shards.items():
        try:
            upgrade(url, shard)
            say(f"{title_of(shard)} is up to date")
        except (Conflict, Unavailable) as error:
            failures.append(f"{shard}: {error}")
    if failures:
        raise Unavailable("not migrated: " + "; ".join(failures))
