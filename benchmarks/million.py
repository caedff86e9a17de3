"""A million hosts and a million tasks under four shards, beside 5,000 hosts in the same run."""

import argparse
import statistics
import time
from typing import Any

from .region import Region, dev_region, say, seconds_until, show, spread_jobs

SHARDS, SMALL_FLEET = 4, 5000
FILLER_TASKS = 5000
TEAMS = [f"team-{n}" for n in range(SHARDS)]
READS = {"job_status": "/api/v1/jobs/timed-0", "host_list": "/api/v1/hosts", "overview_page": "/"}


def measure(hosts: int, tasks: int) -> dict[str, Any]:
    with dev_region(hosts=0, shards=SHARDS) as region:
        for team in TEAMS:
            region.post("entitlements", {"kind": "entitlement", "name": team})
        began = time.monotonic()
        region.add_inventory(hosts)
        found: dict[str, Any] = {"hosts": hosts, "import_seconds": round(time.monotonic() - began)}
        # Each shard loads its cache for its first job.
        region.placement_rate(spread_jobs("first", SHARDS, 1, TEAMS))
        if tasks:
            found["fill_tasks_per_second"] = round(_fill(region, tasks))
        region.wait_until_idle()
        rate = region.placement_rate(spread_jobs("timed", 100, 100, TEAMS))
        region.wait_until_idle()
        found |= {"tasks": region.placed(), "placements_per_second": round(rate)}
        found |= {f"{name}_ms": _read_time(region, path) for name, path in READS.items()}
        schedulers = [p for name, p in region.processes().items() if name.startswith("scheduler")]
        found["largest_scheduler_mb"] = max(each.memory_info().rss for each in schedulers) >> 20
        found["database_mb"] = region.value("SELECT pg_database_size(current_database())") >> 20
        say(str(found))
        return found


def _fill(region: Region, tasks: int) -> float:
    began, start = time.monotonic(), region.placed()
    jobs = spread_jobs("filler", -(-tasks // FILLER_TASKS), FILLER_TASKS, TEAMS)
    for sent, job in enumerate(jobs):
        # A few jobs at a time, as people would submit them, not all in one moment.
        allowed = start + (sent - SHARDS + 1) * FILLER_TASKS
        seconds_until(lambda allowed=allowed: region.placed() >= allowed, every=0.1)  # type: ignore[misc]
        region.apply(job)
        if sent % 20 == 0:
            say(f"{region.placed()} tasks placed after {time.monotonic() - began:.0f}s")
    seconds_until(lambda: region.placed() >= start + tasks, every=0.2)
    return tasks / (time.monotonic() - began)


def _read_time(region: Region, path: str) -> float:
    times = []
    for _ in range(21):
        began = time.monotonic()
        region.http.get(path).raise_for_status()
        times.append(time.monotonic() - began)
    return round(statistics.median(times) * 1000, 1)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench million", description=__doc__)
    parser.add_argument("--hosts", type=int, default=1_000_000, help="inventory-only hosts")
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    small, large = measure(SMALL_FLEET, 0), measure(options.hosts, options.tasks)
    compared = ["placements_per_second", *(f"{name}_ms" for name in READS)]
    ratios = {name: round(large[name] / small[name], 2) for name in compared}
    show({"small": small, "large": large, "large_over_small": ratios}, options.json)
