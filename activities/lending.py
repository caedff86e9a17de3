"""The steps of `OfferHosts` (keyed by pool) and `ElasticHandoff`, and recalls on request."""

from collections.abc import Collection
from dataclasses import replace

from ..planning import lending
from ..planning.diff import name_some
from ..planning.lending import KEEP_FOR, Loan, Recall
from ..schemas.access import Caller
from ..schemas.errors import BadInput, NotFound
from ..schemas.pool import EntitlementSpec
from ..schemas.settings import Settings
from ..store.broker import drain_requests, host_state, loans, profiles
from ..store.broker.reservations import StoredReservations
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import jobs, reports
from .steps import Wait, condition, last_step, step

_MOST_AT_ONCE = 2000
_POLL = 5.0
# No signal is sent when an idle host is lost.
_POLL_WHILE_IDLE = 60.0
_POLL_WHILE_LENT = 3600.0


@last_step
def offer_idle_hosts(tx: Transaction, settings: Settings, pool: str) -> Wait | None:
    """Waits for as long as the pool has idle hosts, since what it offers changes with time."""
    reservations = StoredReservations(tx)
    reservations.lock_entitlements([pool])
    if pool not in reservations.entitlements:
        return None
    spec = reservations.entitlement(pool).spec
    idle = loans.idle_hosts(tx, pool, profiles.failures_of(tx, spec.profile).hosts)
    offers = lending.plan_offers(idle, spec.lend, starved=jobs.lacks_room(tx, pool), now=tx.now)
    # Withdrawals go first, since the owner counts on them.
    changes = [*offers.withdraw, *offers.give_up, *offers.offer]
    reservations.lock_hosts(changes[:_MOST_AT_ONCE])
    lending.apply_offers(reservations, offers)
    reservations.commit()
    if len(changes) > _MOST_AT_ONCE:
        return Wait("more hosts are left", 0)
    if len(idle) == len(offers.give_up):
        return None
    waits = [at - tx.now if at > tx.now else _POLL for at in offers.kept_until]
    waits += [_POLL_WHILE_IDLE, _until_window_changes(tx, spec)]
    return Wait(f"{len(idle) - len(offers.give_up)} host(s) are idle", min(waits))


def _until_window_changes(tx: Transaction, spec: EntitlementSpec | None) -> float:
    at = lending.window_changes_at(spec.lend if spec else None, tx.now)
    return _POLL_WHILE_LENT if at is None else min(at - tx.now, _POLL_WHILE_LENT)


def _locked(tx: Transaction, handoff: str) -> tuple[StoredReservations, list[Loan]]:
    reservations = StoredReservations(tx)
    hosts = [loan.host for loan in loans.of_handoff(tx, handoff)]
    reservations.lock_entitlements(loans.owners_of(tx, hosts))
    reservations.lock_hosts(hosts)
    return reservations, loans.of_handoff(tx, handoff)


@condition
@step
def switched_to_borrower(tx: Transaction, settings: Settings, handoff: str) -> Wait | None:
    """The allocator has lent the hosts, and `HostProfileSwitch` sets them up for the borrower."""
    reservations, lent = _locked(tx, handoff)
    if _recall_due(reservations, lent):
        return None
    hosts = host_state.load(tx, [loan.host for loan in lent if not loan.recalled_at]).values()
    waiting = [host.name for host in hosts if not host.ready and not host.lost]
    return Wait(f"setting up {name_some(waiting)}", _POLL_WHILE_IDLE) if waiting else None


def _recall_due(reservations: StoredReservations, lent: list[Loan]) -> dict[Recall, list[Loan]]:
    due: dict[Recall, list[Loan]] = {}
    for loan in lent:
        owner = reservations.hosts[loan.host].ownership.owner
        spec = reservations.entitlement(owner).spec if owner else None
        if not loan.recalled_at and (how := lending.recall_for_window(spec, reservations.now)):
            due.setdefault(how, []).append(loan)
    return due


@condition
@step
def recalled_or_given_back(tx: Transaction, settings: Settings, handoff: str) -> Wait | None:
    """Waits until each host is recalled or given back. Recalls them itself if the window closes."""
    reservations, lent = _locked(tx, handoff)
    lent = [loan for loan in lent if not loan.recalled_at]
    for name, host in host_state.load(tx, [loan.host for loan in lent]).items():
        # The borrower may keep a lost host until it is fenced, so free the owner's quota now.
        if host.lost and reservations.hosts[name].ownership.owner:
            reservations.owners.disown(reservations.hosts[name].ownership)
    for how, theirs in _recall_due(reservations, lent).items():
        loans.recall(reservations, theirs, how)
    reservations.commit()
    lent = [loan for loan in loans.of_handoff(tx, handoff) if not loan.recalled_at]
    if not lent:
        return None
    owners = [each.spec for each in reservations.entitlements.values()]
    wait = min((_until_window_changes(tx, spec) for spec in owners), default=_POLL_WHILE_LENT)
    return Wait(f"{name_some([loan.host for loan in lent])} lent to {lent[0].borrower}", wait)


@step
def evict_borrower(tx: Transaction, settings: Settings, handoff: str) -> None:
    """Begins the drain. The borrower's tasks then move or stop, by the deadline at the latest."""
    _, recalled = _locked(tx, handoff)
    for host, request in host_state.open_requests(tx, [loan.host for loan in recalled]):
        if (request.cause, request.phase) == ("recall", "closed"):
            drain_requests.put(tx, request.owner, {host: replace(request, phase="draining")})


@condition
@last_step
def borrower_has_left(tx: Transaction, settings: Settings, handoff: str) -> Wait | list[str]:
    """Returns the hosts that the borrower has left, or an empty list once all are returned."""
    recalled = loans.of_handoff(tx, handoff)
    hosts = host_state.load(tx, [loan.host for loan in recalled])
    stores = homes.on_hosts(tx, hosts)
    cleanups = {host for each in stores for host in reports.cleanups_on(each, list(hosts))}
    empty = [
        loan.host
        for loan in recalled
        if lending.has_left(loan, hosts[loan.host], cleaning_up=loan.host in cleanups)
    ]
    if empty or not recalled:
        return empty
    return Wait(f"waits for {recalled[0].borrower} to leave {name_some(hosts)}", _POLL)


@step
def switch_back(tx: Transaction, settings: Settings, handoff: str, hosts: list[str]) -> None:
    """Starts the switch to the owner's profile. No task starts on a host until that is done."""
    profiles.signal_rollouts(tx, hosts)
    host_state.signal_drain_owners(tx, hosts, but=handoff)


@step
def return_to_owner(tx: Transaction, settings: Settings, handoff: str, hosts: list[str]) -> None:
    """Uncordons the hosts, and reserves them for their owner for a while."""
    reservations, recalled = _locked(tx, handoff)
    back = [loan for loan in recalled if loan.host in hosts and loan.ended_at]
    for loan in back:
        lending.keep_for_owner(reservations, loan, settings.owners_turn)
    reservations.commit()
    loans.complete_recalls(tx, back)
    jobs.signal_waiting(tx, reservations.entitlements)


def recall_for(
    tx: Transaction, pool: str, hosts_needed: int, reason: str, author: str = "opentwine"
) -> list[str]:
    """Makes this many empty hosts available to the pool. Returns the hosts that it recalled.

    Idle hosts and hosts that are already recalled count, so a repeated call recalls no more.
    """
    reservations = StoredReservations(tx)
    pool = _lock_pool(reservations, pool)
    hosts = loans.usable_unused_hosts(tx, pool)[: max(hosts_needed, 0)]
    return _take_back(reservations, pool, hosts, Recall(reason, None, KEEP_FOR, author))


def recall_all(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    within: float | None = None,
    keep_for: float = KEEP_FOR,
) -> list[str]:
    """Recalls all that the entitlement has lent or, if it borrows, all that it has borrowed."""
    caller.require_fleet_operator("recall an entitlement's hosts")
    reservations = StoredReservations(tx)
    if (pool := _lock_pool(reservations, name)) != name:
        raise BadInput(f"{name} has no hosts of its own: it runs on {pool}'s")
    hosts = loans.borrowed_hosts(tx, name) + loans.unused_hosts(tx, name)
    how = Recall(f"{caller.name} asked for it", within, keep_for, caller.name)
    return _take_back(reservations, name, hosts, how)


def _lock_pool(reservations: StoredReservations, name: str) -> str:
    reservations.lock_entitlements([name])
    if name not in reservations.entitlements:
        raise NotFound(f"there is no entitlement {name}")
    return reservations.entitlement(name).pool


def _take_back(
    reservations: StoredReservations, pool: str, hosts: Collection[str], how: Recall
) -> list[str]:
    reservations.lock_entitlements(loans.owners_of(reservations.tx, hosts))
    reservations.lock_hosts(hosts)
    lent = lending.withdraw(reservations, pool, hosts, how.keep_for or 0)
    recalled = loans.recall(reservations, loans.on_hosts(reservations.tx, lent), how)
    reservations.commit()
    return sorted(recalled)
