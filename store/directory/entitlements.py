"""What depends on an entitlement, and removing one."""

from collections.abc import Collection

from ...schemas.access import Caller
from ..db import Transaction
from . import homes

# SQL that is true of a private entitlement `e`.
IS_PRIVATE = "e.spec @> '{\"private\": true}'"


# These records outlive their entitlement.
_FORMER_NAMES = (
    ("hosts", "last_user"),
    ("loans", "lender"),
    ("loans", "borrower"),
    ("global_rollouts", "entitlement"),
)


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
    tx.execute(
        "UPDATE tokens SET revoked_at = %(now)s "
        "WHERE entitlement = %(name)s AND revoked_at IS NULL",
        now=tx.now,
        name=name,
    )
    home.execute("DELETE FROM volume_work WHERE entitlement = %(name)s", name=name)
    # Its deleted jobs keep their rows, so that no generation is used twice.
    home.execute(
        """WITH passed AS (UPDATE jobs SET entitlement = 'default', created_at = %(now)s,
                rollout_id = NULL, queued_id = NULL, stable_revision = NULL
            WHERE entitlement = %(name)s RETURNING name, revision),
        emptied AS (DELETE FROM rollouts WHERE job IN (SELECT name FROM passed))
        DELETE FROM revisions USING passed WHERE job = name AND number != revision""",
        now=tx.now,
        name=name,
    )
    tx.execute("DELETE FROM entitlements WHERE name = %(name)s", name=name)
    tx.execute("DELETE FROM host_time WHERE entitlement = %(name)s", name=name)
    tx.execute("DELETE FROM host_counts WHERE entitlement = %(name)s", name=name)
    for table, column in _FORMER_NAMES:
        tx.execute(
            f"UPDATE {table} SET {column} = {column} || ' (deleted)' WHERE {column} = %(name)s",
            name=name,
        )


def team_since(tx: Transaction, caller: Caller) -> float:
    """When the caller's entitlement was created. Earlier records of its name are not its own."""
    # A token may be made before its entitlement.
    query = """SELECT coalesce((SELECT created_at FROM entitlements WHERE name = %(name)s),
        (SELECT created_at FROM tokens WHERE id = %(token)s), 0)"""
    return float(tx.region.value(query, name=caller.entitlement, token=caller.token_id))
