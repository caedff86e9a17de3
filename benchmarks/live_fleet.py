"""Simulated hosts that are enrolled already: `python -m benchmarks.live_fleet FILE`.

It is `opentwine.workers.simulated`, except that only its first host calls the server to enrol.
"""

import asyncio
import gc
import os
import sys
import time
from pathlib import Path

import uvloop
from pydantic import TypeAdapter

from opentwine.host.broker_link import rank_brokers
from opentwine.host.heartbeat import Session
from opentwine.host.settings import AgentSettings
from opentwine.workers.agent import run_until_signalled
from opentwine.workers.simulated import FleetEntry, SimulatedFleet

_ARRIVING_AT_ONCE = 200


async def _serve(listing: Path) -> None:
    settings = AgentSettings.read({**os.environ, "TW_AGENT_NAME": "simulated"})
    entries = TypeAdapter(list[FleetEntry]).validate_json(listing.read_bytes())
    fleet = SimulatedFleet(entries, settings.urls, settings.gateways, settings.ca_file)
    enrolled = await fleet.hosts[entries[0].facts.name].session.enrol()

    def first_choice(name: str) -> str:
        return rank_brokers(enrolled.brokers or [], name, enrolled.datacenter)[0].url

    arriving: list[Session] = []
    # One broker is filled after another, so that it writes its check-ins in large batches.
    for name in sorted(fleet.hosts, key=first_choice):
        host = fleet.hosts[name]
        # A host that has to connect again must not queue behind thousands of new ones.
        while len(arriving) >= _ARRIVING_AT_ONCE:
            await asyncio.sleep(0.1)
            arriving = [session for session in arriving if not session.connected]
        host.session.accept(enrolled)
        fleet.revive(name)
        arriving.append(host.session)
    while True:
        # Replies are read in batches, which leaves more of the machine to the control plane.
        if not fleet.http.turn.locked():
            time.sleep(0.02)
        await asyncio.sleep(0.005)


if __name__ == "__main__":
    # A collection would delay the heartbeats of every host in the process at once.
    gc.disable()
    run_until_signalled(_serve(Path(sys.argv[1])), uvloop.new_event_loop)
