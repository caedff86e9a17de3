"""How far a profile switch has come, in a sentence."""

from ...planning.drains import why_strays_block
from ...planning.ownership import PoolProfile
from ...planning.profiles import QUARANTINE
from ..broker import host_state, profiles
from ..db import Transaction
from ..directory import recovery


def of_pool(tx: Transaction, pool: str) -> str:
    """Empty if all of its hosts have its profile."""
    target = profiles.of_pool(tx, pool)
    failures = profiles.failures_of(tx, target.profile)
    if failures.halted:
        return failures.halted
    behind = profiles.behind(tx, pool)
    if not behind:
        return ""
    how_many = "1 host has" if len(behind) == 1 else f"{len(behind):,} hosts have"
    first = next(iter(profiles.in_switch(tx, pool=pool)), behind[0])
    blocked = recovery.why_fleet_is_blocked(tx) or why_strays_block(
        host_state.load(tx, [first])[first]
    )
    doing = blocked or of_host(tx, first) or "waits for its turn"
    return f"{how_many} yet to be given {target.title}; {first}: {doing}"


def of_host(tx: Transaction, name: str) -> str:
    """Empty if no switch is under way there, and none has failed."""
    setup = tx.row("SELECT * FROM host_setups WHERE host = %(name)s", name=name)
    what = PoolProfile(setup and setup.profile).title
    if setup and setup.state == "asked":
        return f"being given {what}" + (f": {setup.detail}" if setup.detail else "")
    request = tx.row(
        "SELECT phase, note FROM drain_requests WHERE host = %(name)s AND cause = 'profile' "
        "AND phase != 'ended' ORDER BY owner != %(quarantine)s LIMIT 1",
        name=name,
        quarantine=QUARANTINE,
    )
    if request:
        doing = {"draining": "being emptied for its profile", "notice": "cannot be emptied yet"}
        return ": ".join(filter(None, (doing.get(request.phase), request.note)))
    if setup and name in profiles.failures_of(tx, setup.profile).hosts:
        return f"{what} failed: {setup.detail}"
    return ""
