"""The control plane's CPU for starting many small jobs, and for jobs that wait for room."""

import argparse
import time
from typing import Any

from .cost import QUIET_HOSTS, cost_of
from .region import Region, dev_region, seconds_until, show

HOSTS, TASKS_PER_JOB, WAITING_JOBS = 20, 3, 60


def _specs(prefix: str, jobs: int, cpu: str) -> list[dict[str, Any]]:
    common = {"count": TASKS_PER_JOB, "command": ["true"]}
    common |= {"resources": {"cpu": cpu, "memory": "64Mi"}}
    return [{"name": f"{prefix}-{n}", **common} for n in range(jobs)]


def start(region: Region, prefix: str, jobs: int) -> None:
    region.apply_all(_specs(prefix, jobs, "100m"))
    region.wait_until_idle()
    if region.value("SELECT count(*) FROM rollouts WHERE state != 'succeeded'"):
        raise SystemExit("some jobs did not start")


def starting(region: Region, jobs: int) -> dict[str, Any]:
    start(region, "first", 2)
    return {"for_each_job": cost_of(region, lambda: start(region, "small", jobs), per=jobs)}


def waiting(region: Region, seconds: int) -> dict[str, Any]:
    def each_second() -> dict[str, float]:
        return cost_of(region, lambda: time.sleep(seconds), per=seconds)

    found = {"each_second_with_no_job_waiting": each_second()}
    region.apply_all(_specs("huge", WAITING_JOBS, "900"))
    refused = "SELECT count(DISTINCT job) FROM operations WHERE no_room != ''"
    seconds_until(lambda: region.value(refused) == WAITING_JOBS, every=0.5)
    return found | {"each_second_at_first": each_second(), "each_second_next": each_second()}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench small-jobs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--seconds", type=int, default=20, help="how long each wait is watched")
    parser.add_argument("--only", choices=["starting", "waiting"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    results = {}
    with dev_region(QUIET_HOSTS, hosts=0, simulated=HOSTS) as region:
        if options.only != "waiting":
            results |= starting(region, options.jobs)
        if options.only != "starting":
            results |= waiting(region, options.seconds)
    show(results, options.json)
