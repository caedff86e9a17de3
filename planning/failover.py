"""When silence makes a host lost. Silence is not death, least of all when it is widespread."""

from collections.abc import Sequence
from dataclasses import dataclass

# Fewer hosts than this failing together is bad luck, however small the fleet.
_LEAST_FOR_BRAKE = 3


@dataclass(frozen=True)
class Silent:
    host: str
    # Only time in which the control plane was listening counts.
    seconds: float
    # An operator has let it through the brake.
    released: bool = False


@dataclass(frozen=True)
class Verdict:
    lost: list[str]
    # Why the brake is on, if it is.
    brake: str = ""
    # The brake has gone off because hosts are coming back. The rest get their full time again.
    restart_clocks: bool = False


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
    """`lately_lost` hosts vanished with these; `allowance` is what the rate limit leaves."""
    vanished = lately_lost + sum(not each.released for each in silent)
    braking = vanished >= _LEAST_FOR_BRAKE and vanished > fleet * brake_share
    overdue = [e for e in silent if e.seconds > lost_after and (e.released or not braking)]
    overdue.sort(key=lambda each: (-each.seconds, each.host))
    lost = [each.host for each in overdue[: max(allowance, 0)]]
    if all(each.released for each in silent):
        return Verdict(lost)
    if not braking:
        return Verdict([], restart_clocks=True) if was_braking else Verdict(lost)
    return Verdict(
        lost,
        f"{vanished} of {fleet} hosts fell silent together, which may be a network fault, "
        "so their tasks are not being moved",
    )
