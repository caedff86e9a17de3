"""One 15,000-task job rolled out over 1,000 simulated hosts, beside one a tenth of that size."""

import argparse
import asyncio
import time
from typing import Any

from temporalio.client import Client

from .region import Region, dev_region, say, seconds_until, show

# With the dev stack's short intervals, heartbeats alone would use up this machine.
PRODUCTION_TIMES = {"TW_HEARTBEAT_INTERVAL": "10s", "TW_SUSPECT_AFTER": "2m", "TW_LOST_AFTER": "5m"}


def roll(region: Region, name: str, tasks: int, version: int, **fields: Any) -> float:
    began = time.monotonic()
    spec = {"name": name, "count": tasks, "command": ["true"], "env": {"VERSION": str(version)}}
    spec |= {"resources": {"cpu": 1.2, "memory": "1Gi"}, "update": {"min_healthy": "0s"}}
    path = f"rollouts/{region.apply(spec | fields)['rollout']}"
    seconds_until(lambda: region.get(path)["ended_at"], every=0.5)
    if region.get(path)["state"] != "succeeded":
        raise SystemExit(f"the rollout failed: {region.get(path)['reason']}")
    return round(time.monotonic() - began, 1)


async def histories(region: Region, name: str) -> dict[str, int]:
    client = await Client.connect(region.env["TW_TEMPORAL_SERVER"])
    runs = [run.raw_info async for run in client.list_workflows(f"WorkflowId = 'job/{name}'")]
    return {
        "workflow_runs": len(runs),
        "longest_history_events": max(run.history_length for run in runs),
        "largest_history_kb": max(run.history_size_bytes for run in runs) >> 10,
    }


def measure(tasks: int) -> dict[str, Any]:
    hosts = tasks // 15
    with dev_region(PRODUCTION_TIMES, hosts=0, simulated=hosts) as region:
        found: dict[str, Any] = {"tasks": tasks, "simulated_hosts": hosts}
        found["first_start_seconds"] = roll(region, "big", tasks, 1)
        found["rolling_update_seconds"] = roll(region, "big", tasks, 2)
        region.wait_until_idle()
        found |= asyncio.run(histories(region, "big"))
        say(str(found))
        return found


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench big-job", description=__doc__)
    parser.add_argument("--tasks", type=int, default=15_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    small, large = measure(options.tasks // 10), measure(options.tasks)
    times = ("first_start_seconds", "rolling_update_seconds")
    ratios = {name: round(large[name] / small[name], 1) for name in times}
    show({"small": small, "large": large, "large_over_small": ratios}, options.json)
