"""What depends on an entitlement, and removing one."""

from collections.abc import Collection

from ..db import Transaction
from . import homes

# SQL that is true of a private entitlement `e`.
IS_PRIVATE = "e.spec @> '{\"private\": true}'"


def private_among(tx: Transaction, names: Collection[str]) -> set[str]:
    query = f"SELECT name FROM entitlements e WHERE name = ANY(%(names)s) AND {IS_PRIVATE}"
    return set(tx.values(query, names=list(names)))


def dependant(tx: Transaction, name: str, cpu_used: int) -> str | None:
    """Says what still uses the entitlement, or returns None if nothing does."""
    found: str | None = homes.of_entitlement(tx, name).value(
        """SELECT 'job ' || name || ' is in it' FROM jobs j WHERE entitlement = %(name)s
            AND (NOT gone OR EXISTS (SELECT FROM tasks WHERE job = j.name))
        UNION ALL SELECT 'entitlement ' || name || ' shares it' FROM entitlements
            WHERE pool = %(name)s AND name != %(name)s
        UNION ALL SELECT 'it has tasks' WHERE %(cpu)s > 0 LIMIT 1""",
        name=name,
        cpu=cpu_used,
    )
    return found


def delete(tx: Transaction, name: str) -> None:
    # A later team of the same name inherits nothing.
    home = homes.of_entitlement(tx, name)
    home.execute("DELETE FROM secrets WHERE entitlement = %(name)s", name=name)
    tx.execute(
        "UPDATE tokens SET revoked_at = %(now)s "
        "WHERE entitlement = %(name)s AND revoked_at IS NULL",
        now=tx.now,
        name=name,
    )
    home.execute("UPDATE jobs SET entitlement = 'default' WHERE entitlement = %(name)s", name=name)
    tx.execute("DELETE FROM entitlements WHERE name = %(name)s", name=name)
    tx.execute("DELETE FROM host_time WHERE entitlement = %(name)s", name=name)
    tx.execute("DELETE FROM host_counts WHERE entitlement = %(name)s", name=name)
    for party in ("lender", "borrower"):
        tx.execute(
            f"UPDATE loans SET {party} = {party} || ' (deleted)' WHERE {party} = %(name)s",
            name=name,
        )
