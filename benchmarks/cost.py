"""What a piece of work costs the control plane, in CPU time and in Temporal's own counts."""

from collections.abc import Callable

from .region import Region, cpu_seconds, temporal_requests

# The dev stack's short intervals would add the cost of heartbeats to everything.
QUIET_HOSTS = {"TW_HEARTBEAT_INTERVAL": "5s", "TW_SUSPECT_AFTER": "2m", "TW_LOST_AFTER": "1h"}
_PARTS = ("server", "scheduler", "temporal", "postgres")
_COUNTED = {
    "activities": "RespondActivityTaskCompleted",
    "workflow_tasks": "RespondWorkflowTaskCompleted",
}


def cost_of(region: Region, work: Callable[[], object], *, per: float) -> dict[str, float]:
    """Each figure is divided by `per`. Local activities are not among the activities."""
    processes = {name: each for name, each in region.processes().items() if name in _PARTS}
    requests = temporal_requests(region)
    before = {name: cpu_seconds(each) for name, each in processes.items()}
    work()
    used = {name: cpu_seconds(each) - before[name] for name, each in processes.items()}
    requests = temporal_requests(region) - requests
    found = {"cpu_seconds": sum(used.values()), **used}
    found |= {name: requests[method] for name, method in _COUNTED.items()}
    return {name: round(value / per, 3) for name, value in found.items()}
