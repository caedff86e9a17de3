"""Placing, starting and rolling tasks, beside kube-scheduler and Nomad on the same work."""

import argparse
import statistics
import time
from typing import Any, Protocol

from opentwine.activities import job_commands, job_control
from opentwine.formats.documents import parse_job
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Unavailable
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.settings import Settings
from opentwine.store.broker.fleet_cache import FleetCache
from opentwine.workers.dev import control

from . import kubernetes_peer
from .nomad_peer import nomad
from .region import Region, dev_region, say, seconds_until, show, spread_jobs

HOSTS, JOBS, TASKS_PER_JOB = 5000, 100, 100
SINGLE_STARTS, REPEATS = 8, 3


class Manager(Protocol):
    def submit(self, name: str, count: int, version: int) -> None: ...
    def running(self, name: str, version: int) -> int: ...
    def settle(self, name: str) -> None: ...
    def remove(self, name: str) -> None: ...


class OpenTwine:
    def __init__(self, region: Region) -> None:
        self._region = region

    def submit(self, name: str, count: int, version: int) -> None:
        self._region.apply(
            {
                "name": name,
                "count": count,
                "command": ["/bin/sleep", "3600"],
                "env": {"VERSION": str(version)},
                "resources": {"cpu": "20m", "memory": "32Mi"},
                "update": {"max_unavailable": 2, "min_healthy": "0s"},
            }
        )

    def running(self, name: str, version: int) -> int:
        tasks = self._region.get(f"jobs/{name}/tasks")
        return sum((task["state"], task["revision"]) == ("running", version) for task in tasks)

    def settle(self, name: str) -> None:
        self._region.wait_until_idle()

    def remove(self, name: str) -> None:
        self._region.http.delete(f"/api/v1/jobs/{name}").raise_for_status()
        self._region.wait_until_idle()


def time_to_run(manager: Manager, name: str, count: int, version: int) -> float:
    began = time.monotonic()
    manager.submit(name, count, version)
    seconds_until(lambda: manager.running(name, version) == count, every=0.025, limit=120)
    elapsed = time.monotonic() - began
    manager.settle(name)
    return elapsed


def task_times(manager: Manager) -> dict[str, float]:
    def median(label: str, count: int, repeats: int, versions: int = 1) -> float:
        times = []
        for repeat in range(repeats):
            name = f"{label}-{repeat}"
            times.append([time_to_run(manager, name, count, v + 1) for v in range(versions)][-1])
            manager.remove(name)
        return statistics.median(times)

    return {
        "start_one": median("one", 1, SINGLE_STARTS),
        "start_fifty": median("fifty", 50, REPEATS),
        "rolling_update": median("ten", 10, REPEATS, versions=2),
    }


def placement_rates() -> tuple[float, float]:
    """Two rates: through the API and Temporal, and from the allocator's call to its commit."""
    with dev_region(hosts=0) as region:
        region.add_inventory(HOSTS)
        end_to_end = region.placement_rate(spread_jobs("spread", JOBS, TASKS_PER_JOB))
    with dev_region(hosts=0) as region:
        region.add_inventory(HOSTS)
        control.ask(region.folder, "crash", name="scheduler", power_off=False)
        return end_to_end, _allocator_rate(region)


def _allocator_rate(region: Region) -> float:
    """Calls what the Allocate activity calls, for jobs whose tasks all wait already."""
    database, cache = region.database, FleetCache()
    settings = Settings(database_url=region.env["TW_DATABASE_URL"])
    waiting = []
    for spec in spread_jobs("spread", JOBS, TASKS_PER_JOB):
        database.run(
            job_commands.apply, job_commands.Origin(SYSTEM), parse_job({"kind": "job", **spec})
        )
        waiting.append(RoundInput(job=spec["name"], shard="shard-1"))
        job_control.round_for(database, settings, waiting[-1])
    began = time.monotonic()
    placed = sum(job_control.allocate_for(database, settings, cache, given) for given in waiting)
    elapsed = time.monotonic() - began
    if not placed == region.placed() == JOBS * TASKS_PER_JOB:
        raise SystemExit(f"only {placed} tasks were placed")
    return placed / elapsed


def compare(ours: float, peer: float, unit: str) -> dict[str, Any]:
    speedup = peer / ours if unit == "s" else ours / peer
    return {
        "ours": round(ours, 3),
        "peer": round(peer, 3),
        "speedup": round(speedup, 2),
        "unit": unit,
    }


def beside_kubernetes() -> dict[str, Any]:
    end_to_end, from_allocator = placement_rates()
    say(f"opentwine: {end_to_end:.0f} placements/s, {from_allocator:.0f} from the allocator")
    peer = kubernetes_peer.binding_rate(HOSTS, JOBS, TASKS_PER_JOB)
    rates = {"placement": end_to_end, "allocator_to_commit": from_allocator}
    return {k: compare(ours, peer, "tasks/s") | {"hosts": "inventory"} for k, ours in rates.items()}


def beside_nomad() -> dict[str, Any]:
    with dev_region(hosts=1) as region:
        ours = task_times(OpenTwine(region))
    say(f"opentwine: {ours}")
    with nomad() as peer:
        theirs = task_times(peer)
    return {name: compare(ours[name], theirs[name], "s") | {"hosts": "real"} for name in ours}


def main(argv: list[str]) -> int:
    peers = {"kubernetes": beside_kubernetes, "nomad": beside_nomad}
    parser = argparse.ArgumentParser(prog="scripts/bench peers", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", choices=list(peers), help="leave the other peer out")
    options = parser.parse_args(argv)
    results, failed = {}, False
    for name in [options.only] if options.only else peers:
        try:
            results |= peers[name]()
        except Unavailable as error:
            say(f"{name} could not be measured: {error}")
            failed = True
    show(results, options.json)
    return int(failed)
