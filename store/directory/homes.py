"""Finds the store that keeps a job, and so the transaction in which to read or change it.

In a region with one database, every function here returns the transaction that it is given.
"""

from collections.abc import Collection, Iterator

from ...schemas.errors import Unavailable
from ...schemas.tables.stores import JobHome
from ..db import Transaction
from ..db.database import Contention, title_of
from ..db.transaction import REGION

_CLAIMS = "claims on hosts"
_HAS_ANYTHING = "placements > 0 OR cleanups OR strays"


def of_job(tx: Transaction, name: str) -> Transaction:
    (store,) = stores_of(tx, [name])
    return tx.at(store)


def of_jobs(tx: Transaction, names: Collection[str]) -> list[tuple[Transaction, list[str]]]:
    return [(tx.at(store), jobs) for store, jobs in stores_of(tx, names).items()]


def of_reachable_jobs(
    tx: Transaction, names: Collection[str]
) -> Iterator[tuple[Transaction, list[str]]]:
    """Leaves out the jobs whose store is down."""
    found = stores_of(tx, names)
    yield from ((home, found[home.store]) for home in tx.each_store(found))
    require_unchanged(tx, found)


def stores_of(tx: Transaction, names: Collection[str]) -> dict[str, list[str]]:
    elsewhere = {}
    if tx.has_other_stores and names:
        query = "SELECT name, store FROM job_homes WHERE name = ANY(%(names)s)"
        elsewhere = dict(tx.region.tuples(query, names=list(names)))
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(elsewhere.get(name, REGION), []).append(name)
    return found


def require_unchanged(tx: Transaction, found: dict[str, list[str]]) -> None:
    """Checks an earlier result of `stores_of`, for work that does not lock the jobs.

    If a job has moved since, its old store may have seemed to know nothing of it.
    """
    if stores_of(tx, [name for names in found.values() for name in names]) != found:
        raise Contention("a job has just moved to another database; try again")


def assign(tx: Transaction, jobs: Collection[str], store: str) -> None:
    if store == REGION:
        tx.region.delete(JobHome, [{"name": name} for name in jobs])
    else:
        tx.region.upsert(JobHome, [{"name": name, "store": store} for name in jobs])


def of_entitlement(tx: Transaction, name: str) -> Transaction:
    if not tx.has_other_stores:
        return tx
    query = "SELECT store FROM entitlements WHERE name = %(name)s"
    return tx.at(tx.region.value(query, name=name) or REGION)


def of_team(tx: Transaction, entitlement: str | None) -> Iterator[Transaction]:
    """The stores that a list must read: the entitlement's, or else all that can be reached."""
    return iter([of_entitlement(tx, entitlement)]) if entitlement else tx.each_store()


def of_rollout(tx: Transaction, rollout: int) -> Transaction:
    if not tx.has_other_stores:
        return tx
    for each in tx.each_store():
        if job := each.value("SELECT job FROM rollouts WHERE id = %(id)s", id=rollout):
            # While its entitlement is being moved, two stores have it.
            return of_job(tx, job)
    require_all(tx)
    return tx.region


def all_stores(tx: Transaction) -> list[Transaction]:
    """For a decision that must not overlook anything. Raises if a store is down."""
    return [tx.at(store) for store in tx.group.stores]


def require_all(tx: Transaction) -> None:
    if tx.group.missing:
        raise Unavailable(f"{title_of(min(tx.group.missing))} is unavailable")


def stores_on(tx: Transaction, hosts: Collection[str]) -> dict[str, list[str]]:
    """The stores that may have anything on these hosts, each with those of the hosts."""
    found = {REGION: list(hosts)}
    if tx.has_other_stores and hosts:
        found |= tx.region.tuples(
            "SELECT store, array_agg(host) FROM host_shares WHERE host = ANY(%(hosts)s) "
            f"AND ({_HAS_ANYTHING}) GROUP BY store",
            hosts=list(hosts),
        )
    return found


def on_hosts(tx: Transaction, hosts: Collection[str]) -> list[Transaction]:
    """Raises if one of those stores is down, since its tasks must not be overlooked."""
    found = [tx.at(store) for store in stores_on(tx, hosts)]
    for each in found[1:]:
        wait_for_claims(each)
    return found


def begin_claims(tx: Transaction) -> None:
    """A shard's transaction calls this before it claims hosts, since the claims commit first."""
    tx.lock(_CLAIMS, shared=True)


def wait_for_claims(tx: Transaction) -> None:
    """Afterwards this store shows the placements of every claim that the region has committed."""
    tx.execute(
        "SELECT pg_advisory_lock(key), pg_advisory_unlock(key) "
        "FROM hashtextextended(%(name)s, 0) key",
        name=_CLAIMS,
    )
