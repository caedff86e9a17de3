"""Following a maintenance or a drain."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .common import client
from .progress import Step, Watched

if TYPE_CHECKING:
    from ..schemas.views.maintenance import MaintenanceStatus, MaintenanceView


def tally(status: "MaintenanceView") -> str:
    return ", ".join(f"{count:,} {state}" for state, count in sorted(status.counts.items()))


def describe(status: "MaintenanceView") -> str:
    return f"{status.state} ({tally(status)})" + (f": {status.reason}" if status.reason else "")


def _count(status: "MaintenanceView", *states: str) -> int:
    return sum(status.counts.get(state, 0) for state in states)


def _maintenance_step(status: "MaintenanceStatus") -> Step:
    text, succeeded = describe(status), None
    if status.ended_at:
        succeeded = status.state == "done"
    elif status.needs_person:
        text = f"waits for a person: {text}"
        succeeded = status.state != "halted" and not _count(status, "failed", "missing")
    total = sum(status.counts.values())
    return Step(text, succeeded, status.done, total, status)


def _drain_step(status: "MaintenanceStatus") -> Step:
    total, empty = sum(status.counts.values()), _count(status, "away", "retired")
    if empty == total:
        text = "retired" if status.impact == "host_loss" else "drained until `tw host undrain`"
        return Step(text, True, empty, total, status)
    # A host that is being retired passes through `restarting`.
    if not _count(status, "waiting", "draining", "restarting"):
        return Step(f"was cancelled ({tally(status)})", False, empty, total, status)
    return Step(f"{empty} of {total} empty; {status.reason}", None, empty, total, status)


def _watch(label: str, name: str, step: Callable[["MaintenanceStatus"], Step]) -> Watched:
    return Watched(label, lambda: step(client().maintenances.status(name)))


def watch_maintenance(status: "MaintenanceStatus") -> Watched:
    return _watch(f"maintenance {status.name}", status.name, _maintenance_step)


def watch_drain(status: "MaintenanceStatus") -> Watched:
    first, *others = status.spec["hosts"]
    label = f"host {first}" + (f" and {len(others)} more" if others else "")
    return _watch(label, status.name, _drain_step)
