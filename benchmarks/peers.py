"""Placing, starting and rolling tasks, beside kube-scheduler and Nomad on the same work."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from opentwine.schemas.errors import Unavailable

from . import kubernetes_peer
from .nomad_peer import nomad
from .region import Region, dev_region, say, seconds_until, show, spread_jobs

HOSTS, JOBS, TASKS_PER_JOB = 5000, 25, 100
SINGLE_STARTS, ASLEEP_STARTS, REPEATS = 8, 5, 3
# Whether each kind of placement spreads its jobs. The runs share one fleet, in this order.
PLACEMENTS = {"placement": True, "placement_unspread": False}
WORKER_IDLE_SECONDS = 1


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


def median_time(
    manager: Manager, label: str, count: int, repeats: int, *, versions: int = 1, pause: float = 0
) -> float:
    """The time that the last version takes. `pause` comes before each run."""
    times = []
    for repeat in range(repeats):
        time.sleep(pause)
        name = f"{label}-{repeat}"
        times.append([time_to_run(manager, name, count, v + 1) for v in range(versions)][-1])
        manager.remove(name)
    return statistics.median(times)


def task_times(manager: Manager) -> dict[str, float]:
    return {
        "start_one": median_time(manager, "one", 1, SINGLE_STARTS),
        "start_fifty": median_time(manager, "fifty", 50, REPEATS),
        "rolling_update": median_time(manager, "ten", 10, REPEATS, versions=2),
    }


def placement_rates(hosts: int, jobs: int) -> list[float]:
    """Through the API and Temporal."""
    rates = []
    with dev_region(hosts=0) as region:
        region.add_inventory(hosts)
        for spreads in _placement_runs():
            specs = spread_jobs(f"run-{len(rates)}", jobs, TASKS_PER_JOB)
            rules = {} if spreads else {"placement": {"spread": []}}
            rates.append(region.placement_rate([spec | rules for spec in specs]))
            region.wait_until_idle()
    return rates


def _placement_runs() -> list[bool]:
    return [spreads for spreads in PLACEMENTS.values() for _ in range(REPEATS)]


def compare(ours: float, peer: float, unit: str) -> dict[str, Any]:
    speedup = peer / ours if unit == "s" else ours / peer
    return {
        "ours": round(ours, 3),
        "peer": round(peer, 3),
        "speedup": round(speedup, 2),
        "unit": unit,
    }


def beside_kubernetes(hosts: int, jobs: int) -> dict[str, Any]:
    ours = placement_rates(hosts, jobs)
    say(f"opentwine: {[round(rate) for rate in ours]} placements/s")
    theirs = kubernetes_peer.binding_rates(hosts, jobs, TASKS_PER_JOB, _placement_runs())
    say(f"kubernetes: {[round(rate) for rate in theirs]} bindings/s")

    def median(rates: list[float], spreads: bool) -> float:
        runs = zip(rates, _placement_runs(), strict=True)
        return statistics.median(rate for rate, kind in runs if kind == spreads)

    return {
        name: compare(median(ours, kind), median(theirs, kind), "tasks/s") | {"hosts": "inventory"}
        for name, kind in PLACEMENTS.items()
    }


def beside_nomad() -> dict[str, Any]:
    with dev_region(hosts=1) as region:
        ours = task_times(OpenTwine(region))
    with dev_region({"TW_WORKER_IDLE_TIMEOUT": f"{WORKER_IDLE_SECONDS}s"}, hosts=1) as region:
        manager, pause = OpenTwine(region), WORKER_IDLE_SECONDS + 2
        ours["start_one_asleep"] = median_time(manager, "asleep", 1, ASLEEP_STARTS, pause=pause)
    say(f"opentwine: {ours}")
    with nomad() as peer:
        theirs = task_times(peer)
    theirs["start_one_asleep"] = theirs["start_one"]  # Nomad's client never sleeps.
    return {name: compare(ours[name], theirs[name], "s") | {"hosts": "real"} for name in ours}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench peers", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", choices=["kubernetes", "nomad"], help="leave the other out")
    parser.add_argument("--hosts", type=int, default=HOSTS, help="for the placements")
    parser.add_argument("--jobs", type=int, default=JOBS, help="in each run of placements")
    options = parser.parse_args(argv)
    peers: dict[str, Callable[[], dict[str, Any]]] = {
        "kubernetes": partial(beside_kubernetes, options.hosts, options.jobs),
        "nomad": beside_nomad,
    }
    results, failed = {}, False
    for name in [options.only] if options.only else peers:
        try:
            results |= peers[name]()
        except Unavailable as error:
            say(f"{name} could not be measured: {error}")
            failed = True
    show(results, options.json)
    return int(failed)
