"""What hosts cost the control plane while nothing happens: heartbeats and open polls."""

import argparse
import time
from typing import Any

from .overheads import PRODUCTION_TIMES, at_rest
from .region import dev_region, say, show

CONTROL_PLANE = ("server", "scheduler", "temporal", "postgres")
SETTLE_SECONDS = 15
# One full cycle: an empty poll ends after a minute, and so does a host token's cache entry.
WATCH_SECONDS = 60


def measure(**fleet: int) -> dict[str, Any]:
    with dev_region(PRODUCTION_TIMES, **fleet) as region:
        time.sleep(SETTLE_SECONDS)
        figures = at_rest(region, WATCH_SECONDS)
        found: dict[str, Any] = {
            "healthy_hosts": region.value("SELECT count(*) FROM hosts WHERE state = 'healthy'"),
            "server_sockets": len(region.processes()["server"].net_connections()),
        }
    found |= {name: each for name, each in figures.items() if name.startswith(CONTROL_PLANE)}
    say(str(found))
    return found


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench idle-hosts", description=__doc__)
    parser.add_argument("--real", type=int, default=100)
    parser.add_argument("--simulated", type=int, default=3000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    results = {
        "no_hosts": measure(hosts=0),
        "real_agents": measure(hosts=options.real),
        "simulated_hosts": measure(hosts=0, simulated=options.simulated),
    }
    show(results, options.json)
