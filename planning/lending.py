"""Which idle hosts a pool offers, which lent hosts it needs back, and what a recall does."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from ..schemas import names
from ..schemas.pool import EntitlementSpec, Lend
from . import records
from .allocator import Demand, Fleet, Host, allocate
from .booking import Reservations
from .ownership import loan_events
from .records import DrainRequest

# A returned host is kept from borrowers this much longer if its owner has an unplaced task.
LONGEST_EXTRA_KEEP = 900.0
_DAY = 24 * 60
# How long hosts that an operator or a forecast asked for are kept from borrowers.
KEEP_FOR = 600.0


@dataclass(frozen=True, slots=True)
class Loan:
    id: int
    host: str
    borrower: str
    # The key of the `ElasticHandoff` that follows it.
    handoff: str = ""
    # When the borrower's last task or volume went.
    ended_at: float | None = None
    recalled_at: float | None = None
    deadline: float | None = None
    reason: str = ""
    # The recall's drain request, until the host is back.
    drain: int | None = None
    # How long the host is then kept from borrowers. None: the setting `owners_turn`.
    keep_for: float | None = None
    # The room that waiting jobs count on: job to [cpu, memory, disk].
    promised: Mapping[str, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Recall:
    reason: str
    # Seconds until the deadline. None: the owner's usual time.
    within: float | None = None
    keep_for: float | None = None
    author: str = "opentwine"


@dataclass(frozen=True, slots=True)
class Idle:
    name: str
    offered: bool = False
    # It was recalled, and its owner has until then to use it.
    kept_until: float = 0
    # Lost, or unable to take its owner's profile.
    unusable: bool = False


@dataclass
class Offers:
    offer: list[str] = field(default_factory=list)
    withdraw: list[str] = field(default_factory=list)
    give_up: list[str] = field(default_factory=list)
    # When each host that is reserved for its owner may be offered again.
    kept_until: list[float] = field(default_factory=list)


def is_lending(lend: Lend | None, now: float) -> bool:
    return lend is not None and lend.is_open(datetime.fromtimestamp(now, UTC))


def window_changes_at(lend: Lend | None, now: float) -> float | None:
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
    # Prefer to keep the hosts that are kept already, so that the offers stay stable.
    for host in sorted(idle, key=lambda host: (-host.kept_until, host.offered, host.name)):
        is_kept = now < host.kept_until + (LONGEST_EXTRA_KEEP if starved else 0)
        if host.unusable or (lend is None and not is_kept):
            offers.give_up.append(host.name)
        elif is_kept or not lending or (lend and kept < lend.keep_hosts):
            kept += 1
            offers.withdraw += [host.name] if host.offered else []
            offers.kept_until += [host.kept_until] if is_kept else []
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


def apply_offers(reservations: Reservations, offers: Offers) -> None:
    give_up, offer = set(offers.give_up), set(offers.offer)
    for name in (*offers.withdraw, *offers.give_up, *offers.offer):
        booked = reservations.hosts.get(name)
        # A borrower may have taken the host since the offers were planned.
        if booked is None or booked.ownership.lent_to:
            continue
        if name in give_up:
            reservations.owners.disown(booked.ownership)
        else:
            reservations.owners.set_offered(booked.ownership, name in offer)


def recall_deadline(owner: EntitlementSpec | None) -> float:
    return ((owner and owner.lend) or Lend()).recall_deadline


def recall_for_window(owner: EntitlementSpec | None, now: float) -> Recall | None:
    """The recall that is due because the owner no longer lends. The free pool always does."""
    if owner is None or is_lending(owner.lend, now):
        return None
    why = "the lending window closed" if owner.lend else f"{owner.name} no longer lends"
    return Recall(why, keep_for=0)


@dataclass
class RecallPlan:
    # The hosts that were not recalled already.
    newly_recalled: list[str]
    # By host.
    loans: dict[str, Loan] = field(default_factory=dict)
    # By the request's owner, and then by host.
    requests: dict[str, dict[str, DrainRequest]] = field(default_factory=dict)
    # The keys of the `ElasticHandoff` workflows that have something new to do.
    handoffs: set[str] = field(default_factory=set)


def plan_recall(
    reservations: Reservations,
    loans: Sequence[Loan],
    how: Recall,
    *,
    requests: Mapping[str, DrainRequest],
    batches: Iterable[Loan],
    new_key: Callable[[Collection[str]], str],
) -> RecallPlan:
    """`requests` are those of earlier recalls. `batches` are all open loans of the same handoffs.

    A batch that is recalled whole keeps its workflow. Any other hosts get a new one.
    """
    new = [loan for loan in loans if loan.recalled_at is None]
    plan, handoff = RecallPlan([loan.host for loan in new]), ""
    if new:
        batch = {loan.id for loan in batches if loan.handoff == new[0].handoff}
        is_whole = batch == {loan.id for loan in new}
        handoff = new[0].handoff if is_whole else new_key(plan.newly_recalled)
        plan.handoffs = {handoff, *(loan.handoff for loan in new)} - {""}
    for loan in loans:
        recalled = plan.loans[loan.host] = _recall(reservations, loan, how, handoff)
        owner = reservations.hosts[loan.host].ownership.owner
        request = _recall_request(recalled, owner, requests.get(loan.host))
        plan.requests.setdefault(request.owner, {})[loan.host] = request
    return plan


def _recall(reservations: Reservations, loan: Loan, how: Recall, handoff: str) -> Loan:
    """A second recall can only bring the deadline forward, and keep the host for longer."""
    host = reservations.hosts[loan.host].ownership
    owner = reservations.entitlement(host.owner).spec if host.owner else None
    within = recall_deadline(owner) if how.within is None else how.within
    deadline, host.offered = reservations.now + within, False
    if loan.deadline is not None:
        keep_for = max((k for k in (loan.keep_for, how.keep_for) if k is not None), default=None)
        return replace(loan, deadline=min(loan.deadline, deadline), keep_for=keep_for)
    message = f"recalled {loan.host} from {loan.borrower}, within {within:g}s: {how.reason}"
    events = loan_events("loan.recalled", message, host, loan.borrower, how.author)
    reservations.owners.transfers.events += events
    return replace(
        loan,
        handoff=handoff,
        recalled_at=reservations.now,
        deadline=deadline,
        reason=how.reason,
        keep_for=how.keep_for,
    )


def _recall_request(loan: Loan, owner: str | None, present: DrainRequest | None) -> DrainRequest:
    """The request cordons the recalled host. `ElasticHandoff` then evicts the borrower."""
    request = present or DrainRequest(
        0,
        "recall",
        "full_state",
        "closed",
        owner=f"{names.OFFER_HOSTS}/{owner or names.FREE_POOL}",
        starts_at=loan.recalled_at or 0,
        note=f"recalled: {loan.reason}",
        workflow=f"{names.ELASTIC_HANDOFF}/{loan.handoff}",
    )
    return replace(request, deadline=loan.deadline)


def has_left(loan: Loan, host: records.Host, *, cleaning_up: bool) -> bool:
    """A silent host cannot confirm its cleanups, so the return does not wait for them."""
    is_busy = (cleaning_up or host.has_strays) and host.state == "healthy"
    return loan.ended_at is not None and not is_busy


def withdraw(
    reservations: Reservations, pool: str, hosts: Collection[str], keep_for: float
) -> list[str]:
    """Takes the pool's idle hosts off offer. Returns those that it has lent or borrowed."""
    lent = []
    for name in hosts:
        host = reservations.hosts[name].ownership
        if host.lent_to and pool in (host.owner, host.lent_to):
            lent.append(name)
        elif host.owner == pool and not reservations.hosts[name].account.tenants:
            host.kept_until = max(host.kept_until, reservations.now + keep_for)
            reservations.owners.set_offered(host, False)
            reservations.owners.signal_offers(pool)
    return lent


def keep_for_owner(reservations: Reservations, loan: Loan, usual: float) -> None:
    host = reservations.hosts[loan.host].ownership
    host.kept_until = reservations.now + (usual if loan.keep_for is None else loan.keep_for)
    if host.owner:
        reservations.owners.signal_offers(host.owner)
