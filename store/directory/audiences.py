"""Signals the jobs that a change concerns, in whichever store they are."""

from collections.abc import Collection

from ...schemas import names as kinds
from ..db import Transaction

# System jobs have a task on each host, so any change to the set of hosts concerns them.
SYSTEM_JOBS = "system"
# The jobs that refer to the named jobs.
REFERRERS = "referrers"
# The waiting jobs of the named entitlements, and of those that share their hosts.
WAITING_IN = "waiting"
# Every job of the named entitlements.
JOBS_IN = "jobs"

_QUERIES = {
    JOBS_IN: "SELECT name FROM jobs WHERE entitlement = ANY(%(names)s::text[]) AND NOT gone",
    SYSTEM_JOBS: "SELECT name FROM jobs WHERE type = 'system' AND NOT gone",
    REFERRERS: "SELECT name FROM jobs WHERE refers_to && %(names)s::text[] "
    "AND ARRAY[name] != %(names)s::text[]",
    WAITING_IN: "SELECT j.name FROM jobs j JOIN entitlements e ON e.name = j.entitlement "
    "WHERE ARRAY[e.name, e.pool] && %(names)s::text[] AND j.waiting_since IS NOT NULL",
}


def signal(tx: Transaction, audience: str, names: Collection[str] = ("",)) -> None:
    """Other stores are told through the outbox, after the commit and even if they are down now."""
    signal_here(tx, audience, names)
    others = [store for store in tx.group.stores if store != tx.store]
    tx.signal(kinds.RELAY, [f"{store}/{audience}/{name}" for store in others for name in names])


def signal_here(tx: Transaction, audience: str, names: Collection[str] = ("",)) -> None:
    tx.signal(kinds.JOB, tx.values(_QUERIES[audience], names=list(names)))
