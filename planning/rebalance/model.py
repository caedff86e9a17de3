"""What goes into the rebalancer and what comes out. CPU in thousandths, sizes in bytes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from ...schemas.errors import BadInput
from ..allocator.model import Host, Shape

Cause = Literal["power", "heat", "spread", "fragmentation"]


@dataclass(frozen=True, slots=True)
class HostLoad:
    # As the allocator sees it: its `*_used` figures include every reservation, the tasks' too.
    host: Host
    # Its bandwidth, in the unit of `TaskLoad.network`. 0 means unknown: its network is never hot.
    network: float = 0.0
    idle_watts: float = 0.0
    peak_watts: float = 0.0
    # A pushed reading. Without one, power is linear in CPU use between idle and peak.
    watts: float | None = None
    # It holds a volume or a reservation, so it is neither emptied nor swapped.
    pinned: bool = False
    # False where its tasks may not all be down at once, or its owner would not let it go.
    swappable: bool = True


@dataclass(frozen=True)
class JobRules:
    name: str
    pool: str = "default"
    spread: Sequence[str] = ()
    max_per_host: int | None = None
    max_per_rack: int | None = None
    # The hosts that meet the job's and its entitlement's requirements. None: all.
    eligible: Collection[str] | None = None
    # Fixed port numbers, which no two tasks on a host can share.
    ports: Collection[int] = ()
    # Runs on every host: never moves, and does not keep a host from being empty.
    system: bool = False


@dataclass(frozen=True, slots=True)
class TaskLoad:
    job: str
    index: int
    host: str
    # What it reserves. A task with GPUs is not moved.
    shape: Shape
    # Measured use. NaN means unknown: the CPU request is used instead, and the task is not moved.
    cpu: float = 0.0
    network: float = 0.0
    # False for one with an immovable volume or a pending operation, and for batch work.
    movable: bool = True


@dataclass(frozen=True)
class PowerLimit:
    level: Literal["rack", "power_domain"]
    name: str
    watts: float
    # None: it applies for each rack or power domain of that name.
    datacenter: str | None = None

    def __post_init__(self) -> None:
        if not self.watts > 0:
            raise BadInput(f"the power limit of {self.name} must be above 0, not {self.watts:g}")


@dataclass(frozen=True)
class Settings:
    # The move budget: the most tasks that one plan moves, those of swaps included.
    max_moves: int = 20
    # A host is hot above this share of its CPU or network,
    saturated: float = 0.9
    # or when its use passes its pool's mean by this share of the mean,
    over_mean: float = 0.1
    # but never at or below this share. Emptying hosts fills others up to here.
    calm: float = 0.6
    # A host is worth emptying when no more than this share of any resource is reserved.
    fragmented: float = 0.35

    def __post_init__(self) -> None:
        if self.max_moves < 0:
            raise BadInput(f"the move budget cannot be negative, as {self.max_moves} is")
        if not 0 <= self.calm <= self.saturated:
            raise BadInput("the calm share must lie between 0 and the saturated share")


@dataclass(frozen=True, slots=True)
class Move:
    job: str
    index: int
    source: str
    destination: str
    cause: Cause
    reason: str


@dataclass(frozen=True)
class Swap:
    """Two hosts trade owners and tasks, so no quota changes. Both must be drained to do it."""

    host: str
    pool: str
    other_host: str
    # None: the other host is free, and `host` becomes free in its place.
    other_pool: str | None
    moves: tuple[Move, ...]
    reason: str


@dataclass(frozen=True, order=True)
class Score:
    """Lower is better, and an earlier field outranks all later ones."""

    # Summed over the racks and power domains that pass their limit.
    watts_over: float
    # Use above the hosts' limits, in whole hosts.
    heat: float
    # Pairs of one job's tasks that share a data center, a power domain, a rack, a host.
    crowding: tuple[int, ...]
    hosts_in_use: int
    hot_hosts: int


@dataclass(frozen=True)
class Plan:
    # A task moves at most once, and no move needs the room that another one frees.
    moves: tuple[Move, ...]
    swaps: tuple[Swap, ...]
    before: Score
    after: Score
    # A sentence for each hot host, rack and power domain that is left.
    unresolved: tuple[str, ...] = ()

    @property
    def gain(self) -> str:
        """What the plan achieves, in a sentence."""
        before, after = self.before, self.after
        changes = {
            "watts over power limits": (round(before.watts_over), round(after.watts_over)),
            "hot hosts": (before.hot_hosts, after.hot_hosts),
            "excess load in hosts": (round(before.heat, 2), round(after.heat, 2)),
            "pairs of tasks that fail together": (sum(before.crowding), sum(after.crowding)),
            "hosts in use": (before.hosts_in_use, after.hosts_in_use),
        }
        parts = [
            f"{what} from {old} to {new}" for what, (old, new) in changes.items() if old != new
        ]
        if parts:
            return f"Takes {', '.join(parts)}."
        return "Gains little." if self.moves or self.swaps else "No move is proposed."
