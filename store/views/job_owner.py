"""Since when a job's or an entitlement's name has belonged to its present owner."""

from ...schemas.access import Caller
from ..db import Transaction
from ..directory import homes
from ..directory.entitlements import team_since


def owned_since(tx: Transaction, caller: Caller, name: str | None) -> float | None:
    """Returns None if there is no such job, and also if the caller may not read it.

    With no name, it is about the caller's entitlement.
    """
    if name is None:
        return team_since(tx, caller)
    tx = homes.of_job(tx, name)
    job = tx.row("SELECT entitlement, created_at FROM jobs WHERE name = %(name)s", name=name)
    return float(job.created_at) if job and caller.may_read(job.entitlement) else None
