"""The loops in a server that find lasting problems and send notifications."""

from contextlib import suppress

from ..activities.notifications import Notifier, note_problems
from ..schemas.errors import Unavailable
from ..schemas.settings import Settings
from ..store.db import Database
from . import process

_SEND_PERIOD, _PROBLEM_PERIOD = 2.0, 5.0


async def run(database: Database, settings: Settings) -> None:
    async def find_problems() -> None:
        for store in database.stores.values():
            with suppress(Unavailable):
                await store.call(note_problems, settings)

    await process.run_together(
        process.repeat("look for problems", _PROBLEM_PERIOD, find_problems),
        process.repeat("send notifications", _SEND_PERIOD, Notifier(database, settings).step),
    )
