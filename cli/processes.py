"""`tw server`, `tw scheduler` and `tw migrate`. Their settings are TW_ variables."""

from typing import Annotated

import typer

from .common import database_url
from .output import say


def server() -> None:
    """Run the API, the pages, the gateway and the health checks.

    Example: TW_DATABASE_URL=postgresql://tw@db/tw TW_TEMPORAL_SERVER=temporal:7233 tw server
    """
    from ..workers.server import main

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
    """Bring the database to this release's schema. Safe to repeat.

    Example: TW_DATABASE_URL=postgresql://tw@db/tw tw migrate
    """
    from ..store.db.migrate import upgrade

    upgrade(database_url())
    say("the database's schema is up to date")
