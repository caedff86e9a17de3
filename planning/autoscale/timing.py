"""When a job's metric cannot be trusted, and how early its pool must recall hosts for a peak."""

from ...schemas.pool import Lend
from .grid import FINEST_STEP

# A task that is still not up after this long is broken, and must not freeze the count.
LONGEST_WARM_UP = 300.0
# Below this share, warming tasks do not skew the metric. A large job always has a few.
_SKEWING_SHARE = 0.1


def skewed_by(warming: int, count: int, rolling_for: float | None, *, paused: bool) -> str:
    """What distorts the metric now, if anything. `rolling_for` is the age of an open rollout."""
    # A rollout that stands still (paused, at its canary, held or without room) skews nothing.
    if rolling_for is not None and (warming or (rolling_for < LONGEST_WARM_UP and not paused)):
        return "a rollout"
    return "warming tasks" if warming and warming >= _SKEWING_SHARE * count else ""


def recall_notice(lend: Lend | None, interval: float) -> float | None:
    """None for a pool that lends nothing."""
    # The job grows one step before the peak, and the hosts' profiles need one more.
    return lend.recall_deadline + interval + 2 * FINEST_STEP if lend else None
