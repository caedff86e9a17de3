"""Recalling lent hosts. A recall is a hold with a hard deadline; the gate does the evicting."""

from collections.abc import Collection
from typing import Any

from ...schemas.access import Caller
from ...schemas.errors import BadInput, NotFound
from ...schemas.messages.pool_steps import FREE_POOL, HANDOFF_WAKE
from ...schemas.pool import EntitlementSpec, Lend
from ..broker import hosts
from ..db.database import Transaction
from ..gate.ledger import Ledger
from . import pool_holds

# How long hosts that an operator or a forecast asked for are kept from borrowers.
KEEP_FOR = 600.0


def recall_deadline(spec: EntitlementSpec | None) -> float:
    return ((spec and spec.lend) or Lend()).recall_deadline


def recall_hosts(
    tx: Transaction,
    ledger: Ledger,
    names: Collection[str],
    reason: str,
    *,
    within: float,
    keep_for: float | None = None,
    author: str = "opentwine",
) -> list[str]:
    """Recalls those of these locked hosts that are lent, and not recalled already."""
    if not names:
        return []
    loans = tx.rows(
        "SELECT id, host, borrower FROM loans WHERE host = ANY(%(names)s) AND ended_at IS NULL "
        "AND recalled_at IS NULL ORDER BY host",
        names=list(names),
    )
    deadline = tx.now + within
    by_owner: dict[str | None, list[Any]] = {}
    for loan in loans:
        host = ledger.hosts[loan.host].ownership
        host.offered = False
        by_owner.setdefault(host.owner, []).append(loan)
        message = f"recalled {loan.host} from {loan.borrower}, within {within:g}s: {reason}"
        for party in filter(None, (host.owner, loan.borrower)):
            tx.record("loan.recalled", message, author=author, entitlement=party, host=loan.host)
    for owner, theirs in by_owner.items():
        holds = pool_holds.place(
            tx,
            [loan.host for loan in theirs],
            owner=f"{HANDOFF_WAKE}/{owner or FREE_POOL}",
            cause="recall",
            impact="full_state",
            phase="draining",
            deadline=deadline,
            note=f"recalled: {reason}",
        )
        recall = {"recalled_at": tx.now, "deadline": deadline, "reason": reason}
        recall["keep_for"] = keep_for
        rows = [{"id": loan.id, "hold": holds[loan.host], **recall} for loan in theirs]
        tx.update("loans", ["id"], rows)
        tx.wake(HANDOFF_WAKE, owner or FREE_POOL)
    return [loan.host for loan in loans]


def recall_for(
    tx: Transaction,
    pool: str,
    hosts_needed: int,
    reason: str,
    *,
    keep_for: float = KEEP_FOR,
    author: str = "opentwine",
) -> list[str]:
    """Has the pool keep `hosts_needed` empty hosts at hand for `keep_for` seconds.

    Its idle hosts count, and so do those on their way back, so repeating a call recalls no more.
    Only the pool's own hosts are recalled, the least used first. Returns the newly recalled ones.
    """
    ledger = Ledger(tx)
    pool = _lock_pool(ledger, pool).name
    names = tx.values(
        """SELECT name FROM hosts h WHERE owner = %(pool)s AND (tenants = 0 OR lent_to IS NOT NULL)
        AND closed IN ('', 'recalled')
        ORDER BY lent_to IS NOT NULL, closed = '', offered, cpu_used, name LIMIT %(needed)s""",
        pool=pool,
        needed=max(hosts_needed, 0),
    )
    return _take_back(tx, ledger, pool, names, reason, keep_for=keep_for, author=author)


def recall_all(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    within: float | None = None,
    keep_for: float = KEEP_FOR,
) -> list[str]:
    """An operator's word: all that the entitlement has lent or, if it borrows, has borrowed."""
    caller.require_fleet_operator("recall an entitlement's hosts")
    ledger = Ledger(tx)
    spec = _lock_pool(ledger, name)
    if spec.name != name:
        raise BadInput(f"{name} has no hosts of its own: it runs on {spec.name}'s")
    names = tx.values(
        "SELECT name FROM hosts WHERE lent_to = %(pool)s "
        "OR (owner = %(pool)s AND (tenants = 0 OR lent_to IS NOT NULL))",
        pool=name,
    )
    reason = f"{caller.name} asked for it"
    return _take_back(
        tx, ledger, name, names, reason, keep_for=keep_for, author=caller.name, within=within
    )


def _lock_pool(ledger: Ledger, name: str) -> EntitlementSpec:
    ledger.lock_entitlements([name])
    if name not in ledger.entitlements:
        raise NotFound(f"there is no entitlement {name}")
    return ledger.entitlement(ledger.entitlement(name).pool).spec


def _take_back(
    tx: Transaction,
    ledger: Ledger,
    pool: str,
    names: list[str],
    reason: str,
    *,
    keep_for: float,
    author: str,
    within: float | None = None,
) -> list[str]:
    ledger.lock_hosts(names)
    lent: dict[str | None, list[str]] = {}
    for name in names:
        host = ledger.hosts[name].ownership
        if host.lent_to and pool in (host.owner, host.lent_to):
            lent.setdefault(host.owner, []).append(name)
        elif host.owner == pool and not ledger.hosts[name].account.tenants:
            host.kept_until = max(host.kept_until, tx.now + keep_for)
            ledger.owners.set_offered(host, False)
            tx.wake(HANDOFF_WAKE, pool)
    recalled = []
    for owner, theirs in lent.items():
        spec = tx.value("SELECT spec FROM entitlements WHERE name = %(name)s", name=owner)
        usual = recall_deadline(EntitlementSpec.model_validate(spec) if spec else None)
        seconds = usual if within is None else within
        recalled += recall_hosts(
            tx, ledger, theirs, reason, within=seconds, keep_for=keep_for, author=author
        )
        _press(tx, theirs, tx.now + seconds, keep_for)
    ledger.commit()
    return sorted(recalled)


def _press(tx: Transaction, names: list[str], deadline: float, keep_for: float) -> None:
    """A second recall can only bring the deadline forward, and lengthen the owner's turn."""
    tx.execute(
        """WITH pressed AS (UPDATE loans SET deadline = least(deadline, %(deadline)s),
            keep_for = greatest(keep_for, %(keep_for)s)
            WHERE host = ANY(%(names)s) AND hold IS NOT NULL RETURNING hold)
        UPDATE holds SET deadline = %(deadline)s
        WHERE id IN (SELECT hold FROM pressed) AND deadline > %(deadline)s""",
        names=names,
        deadline=deadline,
        keep_for=keep_for,
    )
    hosts.wake_jobs_on(tx, names)
