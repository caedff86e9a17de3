"""What one step of a one-at-a-time rollout costs, in a job of 15,000 tasks and in one of 150."""

import argparse

from .cost import QUIET_HOSTS, cost_of
from .region import Region, dev_region, seconds_until, show

HOSTS, STEPS_BEFORE = 100, 5


def apply(region: Region, tasks: int, version: int) -> int:
    spec = {"name": f"of-{tasks}", "count": tasks, "command": ["true"]}
    spec |= {"env": {"VERSION": str(version)}, "resources": {"cpu": "50m", "memory": "64Mi"}}
    spec |= {"update": {"max_unavailable": 1, "min_healthy": "0s"}}
    return int(region.apply(spec)["rollout"])


def cost_of_a_step(region: Region, tasks: int, steps: int) -> dict[str, float]:
    query = f"SELECT updated FROM rollouts WHERE id = {apply(region, tasks, 2)}"

    def reach(updated: int) -> int:
        seconds_until(lambda: region.value(query) >= updated, every=0.1)
        return int(region.value(query))

    first, last = reach(STEPS_BEFORE), []
    cost = cost_of(region, lambda: last.append(reach(first + steps)), per=1)
    region.post(f"jobs/of-{tasks}/pause", {})
    return {name: round(value / (last[0] - first), 3) for name, value in cost.items()}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench rollout-step", description=__doc__)
    parser.add_argument("--tasks", type=int, default=15_000)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    sizes = {"small": 150, "large": options.tasks}
    if not 0 < options.steps < min(sizes.values()) / 2:
        parser.error("--steps must be positive, and less than half of either job's tasks")
    # Both jobs run throughout, so that their hosts' heartbeats cost the same for both.
    with dev_region(QUIET_HOSTS, hosts=0, simulated=HOSTS) as region:
        for tasks in sizes.values():
            apply(region, tasks, 1)
        region.wait_until_idle()
        costs = {name: cost_of_a_step(region, n, options.steps) for name, n in sizes.items()}
    ratio = costs["large"]["cpu_seconds"] / costs["small"]["cpu_seconds"]
    show({**costs, "large_over_small": round(ratio, 2)}, options.json)
