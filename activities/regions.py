"""`GlobalRollout`'s activity. Peers' tokens are read here, and never pass through Temporal."""

import asyncio
import tempfile
from collections.abc import Callable

from temporalio import activity

from ..planning import regions as planning
from ..schemas.access import SYSTEM
from ..schemas.errors import BadInput, Conflict, Forbidden, NotFound, Refusal
from ..schemas.messages.looks import Looked
from ..schemas.messages.regions import ADVANCE, WAKE_KIND, Journey, Leg, Sighting
from ..sdk.client import Client
from ..store.db import outbox
from ..store.directory import peers
from ..store.regions import journeys, orders
from .context import Control, attended

_TIMEOUT = 15.0
_LONGEST_REASON = 1000


class Regions:
    def __init__(self, control: Control) -> None:
        self._settings, self._call = control.settings, control.database.call

    @activity.defn(name=ADVANCE)
    async def advance(self, job: str) -> Looked:
        again = await attended(self._look(job))
        return Looked(again=again, history_limit=self._settings.history_limit)

    async def _look(self, job: str) -> float | None:
        stamp = await self._call(outbox.begin_look, WAKE_KIND, job)
        errand = await self._call(journeys.next_errand, self._settings.region, job)
        if errand is None:
            await self._call(outbox.end_look, WAKE_KIND, job, stamp, None)
            return None
        return await self._call(journeys.note, errand, stamp, await self._run(errand))

    async def _run(self, errand: journeys.Errand) -> Callable[[Journey, Leg, float], None]:
        try:
            if errand.region == self._settings.region:
                seen = await self._call(orders.obey, SYSTEM, errand.order)
            else:
                access = await self._call(peers.access_to, self._settings, errand.region)
                seen = await asyncio.to_thread(_send, access, errand)
        except (BadInput, Conflict, Forbidden, NotFound) as refusal:
            why = str(refusal)[:_LONGEST_REASON]
            return lambda journey, leg, _: planning.on_refusal(journey, leg, why)
        except Refusal as trouble:
            # An outage or an expired token: both can be mended while the rollout waits.
            why = str(trouble)[:_LONGEST_REASON]
            return lambda _journey, leg, _: planning.on_silence(leg, why)
        return lambda journey, leg, now: planning.on_sighting(journey, leg, seen, now)


def _send(access: peers.Access, errand: journeys.Errand) -> Sighting:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(access.authority)
        file.flush()
        authority = file.name if access.authority else None
        with Client(access.url, access.token, ca_file=authority, timeout=_TIMEOUT) as peer:
            return peer.regions.order(errand.region, errand.order)
