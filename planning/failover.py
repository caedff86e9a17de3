"""Decides which silent hosts are lost. If many are silent at once, a brake stops failover."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Fewer silent hosts than this never trigger the brake, however small the fleet.
_LEAST_FOR_BRAKE = 3
# By default this share of the fleet may be declared lost in a minute, and at least this many hosts.
LOST_SHARE_PER_MINUTE, _LEAST_LOST_PER_MINUTE = 0.05, 120
# About a third of the TLS handshakes and check-ins that one core can take.
_RECONNECTS_PER_SECOND = 500


@dataclass(frozen=True)
class Silent:
    host: str
    # Only time in which the control plane was listening counts.
    seconds: float
    # An operator has released the brake for it.
    released: bool = False


@dataclass(frozen=True)
class Verdict:
    lost: list[str]
    # Why the brake is on, if it is.
    brake: str = ""
    # The brake is off again because hosts are coming back, so the others' timeouts restart.
    restart_clocks: bool = False


def lost_per_minute(fleet: int, configured: int | None) -> int:
    scaled = max(_LEAST_LOST_PER_MINUTE, int(fleet * LOST_SHARE_PER_MINUTE))
    return scaled if configured is None else configured


def late_after(interval: float, suspect_after: float) -> float:
    """The silence after which a broker writes down when it last heard a host.

    It is well over one interval, and leaves time for the write before the host is suspect.
    """
    return min(3 * interval, (interval + suspect_after) / 2)


def reconnect_spread(agents: int, suspect_after: float) -> float:
    """Over how many seconds a dead broker's agents should turn to the others.

    It is a power of two, so that it seldom changes: every agent is told when it does.
    """
    seconds = 2.0 ** math.ceil(math.log2(max(agents / _RECONNECTS_PER_SECOND, 0.25)))
    return min(seconds, suspect_after)


def judge(
    silent: Sequence[Silent],
    *,
    lately_lost: int,
    fleet: int,
    allowance: int,
    lost_after: float,
    brake_share: float,
    was_braking: bool = False,
) -> Verdict:
    """`lately_lost` hosts were lost just before these. The rate limit allows `allowance` more."""
    silent_count = lately_lost + sum(not each.released for each in silent)
    braking = silent_count >= _LEAST_FOR_BRAKE and silent_count > fleet * brake_share
    overdue = [e for e in silent if e.seconds > lost_after and (e.released or not braking)]
    overdue.sort(key=lambda each: (-each.seconds, each.host))
    lost = [each.host for each in overdue[: max(allowance, 0)]]
    if all(each.released for each in silent):
        return Verdict(lost)
    if not braking:
        return Verdict([], restart_clocks=True) if was_braking else Verdict(lost)
    return Verdict(
        lost,
        f"{silent_count} of {fleet} hosts fell silent together, which may be a network fault, "
        "so their tasks are not being moved",
    )
