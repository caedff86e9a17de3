"""Undrains hosts and waits a moment, so that the reply already shows them as uncordoned."""

import asyncio
import time
from collections.abc import Collection

from ..activities import maintenance_commands
from ..schemas.access import Caller
from ..store.broker import maintenances
from .context import Services

# A host that is silent, or whose profile has drifted, takes longer. The reply then says so.
_LONGEST_WAIT = 5.0


async def undrain(services: Services, caller: Caller, hosts: Collection[str]) -> None:
    await services.run(maintenance_commands.undrain, caller, hosts, services.settings)
    deadline = time.monotonic() + _LONGEST_WAIT
    while await services.run(maintenances.open_drains, hosts) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
