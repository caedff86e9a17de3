"""Records lasting problems as events, and sends events through Apprise.

Servers do this by themselves, without Temporal, so that a stuck scheduler is reported too.
"""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..formats.certificates import system_authorities
from ..schemas.errors import BadInput, Refusal
from ..schemas.notification import EVENTS
from ..schemas.settings import Settings
from ..schemas.tables.notifications import Problem
from ..store.db import Database, Transaction
from ..store.directory import deliveries, subscriptions
from ..store.directory.deliveries import Claimed
from ..store.views.problems import current_problems, recorded_problems

log = logging.getLogger(__name__)

# Threads of its own, so that slow destinations cannot use up those that reach the database.
_threads = ThreadPoolExecutor(16, "notify")


def note_problems(tx: Transaction, settings: Settings) -> None:
    """Records one event when a problem begins. It gets another only after it has ended."""
    tx.lock("problems")
    current, recorded = current_problems(tx, settings.long_wait), recorded_problems(tx)
    new = sorted(current.keys() - recorded)
    tx.insert(Problem, [{"kind": kind, "name": name} for kind, name in new])
    tx.delete(Problem, [{"kind": kind, "name": name} for kind, name in recorded - current.keys()])
    tx.record_all(current[key] for key in new)


def _apprise(url: str) -> Any:
    """It is imported only when needed, since loading its plugins takes time and memory."""
    import apprise

    # It sends through `requests`, which would trust only the authorities that it brings itself.
    os.environ.setdefault("REQUESTS_CA_BUNDLE", system_authorities() or "")
    # Its messages may quote the URL.
    logging.getLogger("apprise").disabled = True
    return apprise.Apprise(url, asset=apprise.AppriseAsset(app_id="OpenTwine", async_mode=False))


async def service_of(url: str) -> str:
    """Names the service that the URL is for. Contacts nothing."""
    found = await asyncio.get_running_loop().run_in_executor(_threads, _apprise, url)
    if len(found) != 1:
        raise BadInput(
            "that is not one URL that Apprise knows. They look like slack://TOKEN/CHANNEL, "
            "mailtos://USER:PASSWORD@HOST or, for a webhook, jsons://HOST/PATH"
        )
    return str(found[0].service_name)


async def send(url: str, title: str, body: str) -> str:
    """Returns why it failed, or nothing."""

    def notify() -> bool:
        return bool(_apprise(url).notify(body, title, notify_type="warning", body_format="text"))

    accepted = await asyncio.get_running_loop().run_in_executor(_threads, notify)
    return "" if accepted else "it could not be reached, or refused the message"


class Notifier:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._sending: dict[str, asyncio.Task[None]] = {}

    async def step(self) -> None:
        """Starts to send what is due, and does not wait for it."""
        await self._database.call(deliveries.queue_new_events)
        await self._start_sending()

    async def _start_sending(self) -> None:
        for message in await self._database.call(deliveries.claim, list(self._sending)):
            self._sending[message.destination] = asyncio.create_task(self._deliver(message))

    async def _deliver(self, message: Claimed) -> None:
        try:
            error = await self._send(message)
            await self._database.call(deliveries.record_try, message, error)
            self._sending.pop(message.destination, None)
            if not error:
                await self._start_sending()
        except Exception as failure:
            # Only its type is logged, since its text may quote the URL. The claim will expire.
            log.warning("cannot notify %s: %s", message.destination, type(failure).__name__)
            self._sending.pop(message.destination, None)

    async def _send(self, message: Claimed) -> str:
        key = self._settings.secret_key
        try:
            url = await self._database.call(subscriptions.url_of, key, message.destination)
        except Refusal as refusal:
            return str(refusal)
        about = f"job {message.job}" if message.job else ""
        parts = (f"OpenTwine {self._settings.region}", about, EVENTS.get(message.kind))
        return await send(url, ": ".join(filter(None, parts)), message.message)
