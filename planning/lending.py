"""Which idle hosts a pool offers, and which lent hosts it needs back."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from ..schemas.pool import Lend
from .allocator import Demand, Fleet, Host, allocate

# How much longer a returned host is kept while one of its owner's tasks still has no place.
LONGEST_TURN = 900.0
_DAY = 24 * 60


@dataclass(frozen=True, slots=True)
class Idle:
    name: str
    offered: bool = False
    # It was recalled, and its owner has until then to use it.
    kept_until: float = 0
    # Lost, or unable to take its owner's profile.
    useless: bool = False


@dataclass
class Offers:
    offer: list[str] = field(default_factory=list)
    withdraw: list[str] = field(default_factory=list)
    give_up: list[str] = field(default_factory=list)
    # When each host that is kept for its owner's turn is to be looked at again.
    turns_end: list[float] = field(default_factory=list)


def is_lending(lend: Lend | None, now: float) -> bool:
    return lend is not None and lend.is_open(datetime.fromtimestamp(now, UTC))


def window_turns_at(lend: Lend | None, now: float) -> float | None:
    """When the window next opens or closes."""
    if lend is None or lend.window is None:
        return None
    minutes = (60.0 * (now // 60 + ahead) for ahead in range(1, _DAY + 1))
    is_open = is_lending(lend, now)
    return next((at for at in minutes if is_lending(lend, at) != is_open), None)


def plan_offers(idle: Iterable[Idle], lend: Lend | None, *, starved: bool, now: float) -> Offers:
    """`starved`: one of the pool's tasks waits for room."""
    offers, kept = Offers(), 0
    lending = is_lending(lend, now)
    # Whatever is kept already goes on being kept, so that offers do not wander.
    for host in sorted(idle, key=lambda host: (-host.kept_until, host.offered, host.name)):
        has_turn = now < host.kept_until + (LONGEST_TURN if starved else 0)
        if host.useless or (lend is None and not has_turn):
            offers.give_up.append(host.name)
        elif has_turn or not lending or (lend and kept < lend.keep_hosts):
            kept += 1
            offers.withdraw += [host.name] if host.offered else []
            offers.turns_end += [host.kept_until] if has_turn else []
        elif not host.offered:
            offers.offer.append(host.name)
    return offers


def choose_recalls(
    demand: Demand,
    *,
    coming: Sequence[Host],
    own: Sequence[Host],
    free: Sequence[Host],
    around: Collection[Host] = (),
) -> Counter[str]:
    """How many of the tasks each lent host would take, using as few hosts as will do.

    The hosts are given as they will be once their borrowers have left. Those that are `coming` back
    anyway go first, then the pool's `own`, then the `free` pool's, as far as the quota allows.
    `around` has the job's other hosts, which count towards `max_per_rack`.
    """
    fleet = Fleet()
    fleet.update(replace(host, closed="in use") for host in around)
    tasks: Counter[str] = Counter()
    # Spread and preferences would evict more than is needed. The allocator applies them later.
    packed = replace(demand, spread=(), prefer={}, failing=(), gang=False)
    for hosts, user in ((coming, demand.pool), (own, demand.pool), (free, None)):
        waiting = [replace(host, user=None, lender=None) for host in hosts]
        fleet.update(waiting)
        part = replace(
            packed,
            count=demand.count - tasks.total(),
            staying=Counter(demand.staying) + tasks,
            claimable=None if user else demand.claimable,
        )
        tasks.update(choice.host for choice in allocate(fleet, part).choices)
        fleet.update(replace(host, closed="in use") for host in waiting)
    return Counter() if demand.gang and tasks.total() < demand.count else tasks
