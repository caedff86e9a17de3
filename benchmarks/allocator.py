"""Time the allocator alone, on a small and a large fleet of inventory-only hosts.

A job's cost is `allocate` and the `update` that writes its hosts back, in CPU time. The fleets take
turns, so that a busy machine slows both alike.
"""

import argparse
import json
import random
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil

from opentwine.planning.allocator import Demand, Fleet, Host, Shape, allocate

GIB = 1 << 30
SPREAD = ("datacenter", "power_domain", "rack")
DATACENTERS = 4
HOSTS_PER_RACK = 40
# Cores, GiB and labels.
TYPES = [
    (18, 64, {"type": "small", "disk": "ssd"}),
    (36, 256, {"type": "large", "disk": "ssd"}),
    (18, 128, {"type": "storage", "disk": "hdd"}),
]
# The share of hosts in use, and the number of pools that use them.
SCENARIOS = {"empty": (0.0, 20), "many_pools": (0.6, 200), "one_pool": (0.6, 1)}


def inventory(size: int, used: float, pools: int, hosts_per_domain: int) -> Iterator[Host]:
    rng = random.Random(0)
    domains = max(3 * DATACENTERS, size // hosts_per_domain)
    for number in range(size):
        rack = number // HOSTS_PER_RACK
        cores, gib, labels = TYPES[rack // domains % len(TYPES)]
        pool = rng.randrange(pools) if rng.random() < used else None
        yield Host(
            name=f"host-{number:07}.example",
            cpu=cores * 1000,
            memory=gib * GIB,
            datacenter=f"dc-{rack % domains % DATACENTERS}",
            power_domain=f"msb-{rack % domains}",
            rack=f"rack-{rack // domains}",
            labels=labels,
            cpu_used=0 if pool is None else rng.randint(1, cores) * 1000,
            memory_used=0 if pool is None else rng.randint(1, gib) * GIB,
            user=None if pool is None else f"pool-{pool}",
            profile=None if pool is None else f"profile-{pool % 3}",
        )


def job(count: int, pool: int) -> Demand:
    return Demand(
        Shape(1000, 2 * GIB), count, f"pool-{pool}", profile=f"profile-{pool % 3}", spread=SPREAD
    )


def place(fleet: Fleet, demand: Demand) -> float:
    """Places a job as the store does, and returns the allocator's milliseconds."""
    began = time.thread_time()
    choices = allocate(fleet, demand).choices
    spent = time.thread_time() - began
    if len(choices) < demand.count:
        raise SystemExit(f"{len(fleet):,} hosts are too few for the benchmark's jobs")
    fresh: dict[str, Host] = {}
    for choice in choices:
        host = fresh.get(choice.host) or fleet.host(choice.host)
        fresh[host.name] = replace(
            host,
            cpu_used=host.cpu_used + demand.shape.cpu,
            memory_used=host.memory_used + demand.shape.memory,
            user=demand.pool,
            profile=demand.profile,
        )
    began = time.thread_time()
    fleet.update(fresh.values())
    return 1000 * (spent + time.thread_time() - began)


def refuse(fleet: Fleet, demand: Demand) -> float:
    runs = timeit.repeat(lambda: allocate(fleet, demand), timer=time.thread_time, number=1)
    return round(1000 * statistics.median(runs), 1)


def measure(
    scenario: str, small: int, large: int, jobs: int, hosts_per_domain: int
) -> dict[str, float]:
    used, pools = SCENARIOS[scenario]
    fleets = {size: Fleet() for size in (small, large)}
    fleets[small].update(inventory(small, used, pools, hosts_per_domain))
    memory, began = psutil.Process().memory_info().rss, time.thread_time()
    fleets[large].update(inventory(large, used, pools, hosts_per_domain))
    loading = time.thread_time() - began
    turns = [
        [place(fleets[size], job(100, n % pools)) for size in (small, large)] for n in range(jobs)
    ]
    memory = psutil.Process().memory_info().rss - memory
    small_ms, large_ms = map(statistics.median, zip(*turns, strict=True))
    return {
        "small_ms": round(small_ms, 2),
        "large_ms": round(large_ms, 2),
        "ratio": round(large_ms / small_ms, 2),
        "bytes_per_host": round(memory / large),
        "generate_and_load_seconds": round(loading, 1),
        "no_host_fits_ms": refuse(
            fleets[large], replace(job(100, 0), shape=Shape(1000, 1024 * GIB))
        ),
        "quota_is_short_ms": refuse(fleets[large], replace(job(100, pools), claimable=1)),
        "job_of_15000_ms": round(place(fleets[large], job(15_000, 0))),
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench allocator", description=__doc__)
    parser.add_argument("--small", type=int, default=10_000, metavar="HOSTS")
    parser.add_argument("--large", type=int, default=1_000_000, metavar="HOSTS")
    parser.add_argument("--jobs", type=int, default=100, help="jobs of 100 tasks on each fleet")
    parser.add_argument("--hosts-per-domain", type=int, default=10_000, metavar="HOSTS")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="default: all")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    sizes = options.small, options.large, options.jobs, options.hosts_per_domain
    if min(sizes) < 1 or options.small >= options.large:
        parser.error("every number must be at least 1, and --small less than --large")
    results = {}
    for scenario in options.scenario or SCENARIOS:
        # Measure in a new process. Here, reusing an earlier fleet's freed memory would hide the
        # growth.
        with ProcessPoolExecutor(1) as worker:
            results[scenario] = worker.submit(measure, scenario, *sizes).result()
    if options.json:
        print(json.dumps(results))
    else:
        for scenario, result in results.items():
            print(scenario, *(f"  {name:28}{value}" for name, value in result.items()), sep="\n")
    return 0
