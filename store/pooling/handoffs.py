"""`ElasticHandoff`'s transaction: completes recalls, follows the window, and offers idle hosts."""

from typing import Any

from ...planning import lending
from ...schemas.messages.pool_steps import FREE_POOL, HANDOFF_WAKE, HandoffResult
from ...schemas.pool import EntitlementSpec
from ...schemas.settings import Settings
from ..db import outbox
from ..db.database import Database, Transaction
from ..gate.ledger import Ledger
from . import loans, pool_holds, profile_failures

_MOST_AT_ONCE = 2000
_POLL = 5.0
# Nothing announces that a borrower's tasks have been torn down, or that an idle host is lost.
_TEARDOWN_POLL = 0.5
_IDLE_POLL = 60.0


def review_for(database: Database, settings: Settings, pool: str) -> HandoffResult:
    stamp = database.run(outbox.begin_look, HANDOFF_WAKE, pool)
    return database.run(_review, settings, pool, stamp)


def _review(tx: Transaction, settings: Settings, pool: str, stamp: int) -> HandoffResult:
    ledger = Ledger(tx)
    ledger.lock_entitlements([pool])
    waits = _complete_recalls(tx, ledger, settings, pool)
    if pool in ledger.entitlements:
        spec = ledger.entitlement(pool).spec
        waits += _review_loans(tx, ledger, spec) + _review_offers(tx, ledger, spec)
    ledger.commit()
    again = max(min(waits), 0.05) if waits else None
    outbox.end_look(tx, HANDOFF_WAKE, pool, stamp, again)
    return HandoffResult(again=again, history_limit=settings.history_limit)


def _recalls(tx: Transaction, owner: str) -> list[Any]:
    return tx.rows(
        """SELECT l.id, l.host, l.keep_for, l.ended_at IS NOT NULL AS vacated,
            h.state = 'healthy' AND EXISTS (SELECT FROM leftovers WHERE host = l.host) AS littered
        FROM loans l JOIN holds o ON o.id = l.hold JOIN hosts h ON h.name = l.host
        WHERE l.hold IS NOT NULL AND o.owner = %(owner)s""",
        owner=owner,
    )


def _complete_recalls(
    tx: Transaction, ledger: Ledger, settings: Settings, pool: str
) -> list[float]:
    """A host is back once nothing of its borrower is left on it. Its owner's turn begins then."""
    owner = f"{HANDOFF_WAKE}/{pool}"
    recalls = _recalls(tx, owner)
    back = [each for each in recalls if each.vacated and not each.littered]
    ledger.lock_hosts([each.host for each in back])
    for each in back:
        turn = settings.owners_turn if each.keep_for is None else each.keep_for
        ledger.hosts[each.host].ownership.kept_until = tx.now + turn
    tx.update("loans", ["id"], [{"id": each.id, "hold": None} for each in back])
    pool_holds.end(tx, [each.host for each in back], owner)
    if back and pool != FREE_POOL:
        profile_failures.wake_waiting_jobs(tx, [pool])
    # Borrowers that were refused a free host for its turn look again by their own clock.
    ledger.commit()
    return [_TEARDOWN_POLL if each.vacated else _POLL for each in recalls if each not in back]


def _review_loans(tx: Transaction, ledger: Ledger, spec: EntitlementSpec) -> list[float]:
    lent = dict(
        tx.tuples(
            "SELECT name, state IN ('lost', 'retired') FROM hosts "
            "WHERE owner = %(pool)s AND lent_to IS NOT NULL",
            pool=spec.name,
        )
    )
    # Its borrower may hold on to a lost host until a fence. That must not cost the owner quota.
    lost = [name for name, is_lost in lent.items() if is_lost]
    ledger.lock_hosts(lost)
    for name in lost:
        ledger.owners.disown(ledger.hosts[name].ownership)
    if not lending.is_lending(spec.lend, tx.now):
        names = lent.keys() - lost
        ledger.lock_hosts(names)
        why = "the lending window closed" if spec.lend else f"{spec.name} no longer lends"
        loans.recall_hosts(tx, ledger, names, why, within=loans.recall_deadline(spec), keep_for=0)
    return _until_next_look(tx, spec) if lent else []


def _review_offers(tx: Transaction, ledger: Ledger, spec: EntitlementSpec) -> list[float]:
    failed = profile_failures.failures_of(tx, spec.profile).hosts
    idle = [
        lending.Idle(name, offered, kept_until, useless=lost or name in failed)
        for name, offered, kept_until, lost in tx.tuples(
            "SELECT name, offered, kept_until, state IN ('lost', 'retired') FROM hosts h "
            "WHERE owner = %(pool)s AND tenants = 0 AND lent_to IS NULL "
            "AND NOT EXISTS (SELECT FROM loans WHERE host = h.name AND hold IS NOT NULL)",
            pool=spec.name,
        )
    ]
    if not idle:
        return []
    offers = lending.plan_offers(idle, spec.lend, starved=_is_starved(tx, spec.name), now=tx.now)
    # Withdrawals first: they are what the owner counts on.
    changes = [*offers.withdraw, *offers.give_up, *offers.offer]
    batch, give_up, offer = changes[:_MOST_AT_ONCE], set(offers.give_up), set(offers.offer)
    ledger.lock_hosts(batch)
    for name in batch:
        host = ledger.hosts[name].ownership
        # The entitlement's lock keeps its own jobs out, but a borrower may have got there first.
        if host.lent_to:
            tx.wake(HANDOFF_WAKE, spec.name)
        elif name in give_up:
            ledger.owners.disown(host)
        else:
            ledger.owners.set_offered(host, name in offer)
    waits = [at - tx.now if at > tx.now else _POLL for at in offers.turns_end]
    waits += [0] if len(changes) > len(batch) else []
    return waits + (_until_next_look(tx, spec) if len(idle) > len(give_up) else [])


def _until_next_look(tx: Transaction, spec: EntitlementSpec) -> list[float]:
    turns_at = lending.window_turns_at(spec.lend, tx.now)
    return [_IDLE_POLL] + ([] if turns_at is None else [turns_at - tx.now])


def _is_starved(tx: Transaction, pool: str) -> bool:
    return bool(
        tx.value(
            """SELECT true FROM jobs j JOIN entitlements e ON e.name = j.entitlement
            JOIN operations o ON o.job = j.name WHERE e.pool = %(pool)s
                AND j.waiting_since IS NOT NULL AND o.outcome IS NULL AND o.state = 'pending'
                AND o.no_room != '' AND o.to_host IS NULL LIMIT 1""",
            pool=pool,
        )
    )
