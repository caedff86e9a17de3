"""Which volumes are larger than their `size`."""

from collections.abc import Collection, Sequence

from ...schemas.messages.volumes import UsageReport, VolumeUse
from ...schemas.units import format_bytes
from ..gate.state import JobState
from ..records import Event

VolumeKey = tuple[str, int, int, str]


def key_of(use: VolumeUse) -> VolumeKey:
    return use.job, use.index, use.volume_id, use.name


def excess(
    report: UsageReport, jobs: Sequence[JobState], known: Collection[VolumeKey]
) -> tuple[set[VolumeKey], list[Event]]:
    """The volumes in use that are too large, and an event for each that was not `known` to be."""
    states, found, events = {state.job.name: state for state in jobs}, set(), []
    for use in report.volumes:
        state = states.get(use.job)
        task = state.tasks.get(use.index) if state else None
        placement = state.placement_of(task) if state and task else None
        if not state or not placement or placement.volume_id != use.volume_id:
            continue
        volume = state.spec.volumes.get(use.name)
        if placement.host != report.host or not volume or not 0 < volume.size < use.used:
            continue
        found.add(key_of(use))
        if key_of(use) not in known:
            message = (
                f"the volume {use.name} of task {use.index} uses {format_bytes(use.used)}, "
                f"and its size is {format_bytes(volume.size)}"
            )
            entitlement = state.job.entitlement
            events.append(
                Event("volume.too_large", message, "opentwine", entitlement, use.job, report.host)
            )
    return found, events
