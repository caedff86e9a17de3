"""How far a profile switch has come, in a sentence."""

from ..db.database import Transaction
from ..pooling import profile_failures, switches
from ..recovery import holding


def of_pool(tx: Transaction, pool: str) -> str:
    """Empty if all of its hosts have its profile."""
    target = switches.target_of(tx, pool)
    failures = profile_failures.failures_of(tx, target.profile)
    if failures.halted:
        return failures.halted
    behind = tx.values(
        f"SELECT name FROM hosts h WHERE {switches.KEPT_BY} AND (NOT ready OR {switches.MISMATCH}) "
        "ORDER BY closed = '', ready, name",
        **target.parameters,
    )
    if not behind:
        return ""
    how_many = "1 host has" if len(behind) == 1 else f"{len(behind):,} hosts have"
    doing = holding.why_fleet_is_held(tx) or of_host(tx, behind[0]) or "waits for its turn"
    return f"{how_many} yet to be given {target.title}; {behind[0]}: {doing}"


def of_host(tx: Transaction, name: str) -> str:
    """Empty if no switch is under way there, and none has failed."""
    setup = tx.row("SELECT * FROM host_setups WHERE host = %(name)s", name=name)
    what = f"profile {setup.profile}" if setup and setup.profile else "its own settings"
    if setup and setup.state == "asked":
        return f"being given {what}" + (f": {setup.detail}" if setup.detail else "")
    note: str | None = tx.value(
        "SELECT note FROM holds WHERE host = %(name)s AND cause = 'profile' AND phase != 'ended' "
        "ORDER BY owner != %(aside)s LIMIT 1",
        name=name,
        aside=profile_failures.ASIDE,
    )
    if note:
        return note
    if setup and name in profile_failures.failures_of(tx, setup.profile).hosts:
        return f"{what} failed: {setup.detail}"
    return ""
