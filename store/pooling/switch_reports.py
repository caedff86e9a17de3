"""What hosts have answered to `ApplyProfile`. Only the answer to a host's latest request counts."""

from typing import Any

from ...schemas.messages.host_steps import ProfileOutcome
from ...schemas.messages.pool_steps import FREE_POOL, HANDOFF_WAKE, SWITCH_WAKE, SwitchReport
from ...schemas.settings import Settings
from ..broker import hosts
from ..db.database import Transaction
from . import profile_failures

# Each takes at least five seconds.
MOST_SILENCES = 12


def record(tx: Transaction, settings: Settings, pool: str, reports: list[SwitchReport]) -> None:
    """The hosts are locked."""
    if not reports:
        return
    asked = {
        (row.host, row.generation): row
        for row in tx.rows(
            "SELECT s.*, coalesce(h.lent_to, h.owner, %(free)s) AS keeper, h.tenants, h.owner, "
            "coalesce(b.seen_at, 0) AS seen_at, p.spec -> 'kernel_args' != '[]' AS wants_args "
            "FROM host_setups s JOIN hosts h ON h.name = s.host LEFT JOIN beats b USING (host) "
            "LEFT JOIN profiles p ON (p.name, p.version) = (s.profile, s.version) "
            "WHERE s.host = ANY(%(names)s) AND s.state = 'asked'",
            free=FREE_POOL,
            names=[report.host for report in reports],
        )
    }
    for report in reports:
        setup = asked.pop((report.host, report.generation), None)
        if setup is None:
            continue
        outcome = report.outcome or _after_silence(tx, settings, setup, report.silence)
        if outcome is None:
            continue
        # PostgreSQL's text cannot hold every character that an agent may send.
        detail = "".join(filter(str.isprintable, " ".join(outcome.detail.split())))
        if outcome.state == "working":
            _revise(tx, setup, detail=detail, silences=0)
            continue
        _revise(
            tx, setup, state=outcome.state, detail=detail, private=outcome.private, quiet_until=0
        )
        if outcome.state == "verified":
            _verified(tx, setup, private=outcome.private)
        else:
            _failed(tx, setup, detail)
        if setup.keeper != pool:
            tx.wake(SWITCH_WAKE, setup.keeper)


def _revise(tx: Transaction, setup: Any, **columns: object) -> None:
    tx.update("host_setups", ["host"], [{"host": setup.host, **columns}])


def _after_silence(
    tx: Transaction, settings: Settings, setup: Any, silence: str
) -> ProfileOutcome | None:
    """A host that is down, or cut off, is the health check's business."""
    if tx.now - setup.seen_at > settings.suspect_after:
        return None
    detail = f"its agent {silence}"
    if setup.silences + 1 >= MOST_SILENCES:
        return ProfileOutcome(state="failed", detail=detail, private=setup.private)
    _revise(tx, setup, detail=detail, silences=setup.silences + 1)
    return None


def _verified(tx: Transaction, setup: Any, *, private: bool) -> None:
    host = {"name": setup.host, "profile": setup.profile, "profile_version": setup.version}
    tx.update("hosts", ["name"], [host | ({"last_user": None} if setup.clear else {})])
    if setup.profile is None or setup.wants_args is False:
        _revise(tx, setup, has_kernel_args=False)
    what = f"profile {setup.profile}" if setup.profile else "its own settings"
    where = ", on a private copy of /proc/sys and /sys" if private else ""
    cleared = ", and cleared away what its last user left" if setup.clear else ""
    tx.record(
        "profile.verified",
        f"{setup.host} verified {what}{where}{cleared}",
        entitlement=None if setup.keeper == FREE_POOL else setup.keeper,
        host=setup.host,
        data={"profile": setup.profile, "version": setup.version},
    )


def _failed(tx: Transaction, setup: Any, detail: str) -> None:
    profile_failures.record(tx, setup.host, setup.profile, setup.version, detail)
    # Tasks that were stopped for the switch start again, on the values that the host went back to.
    if tx.execute(
        "UPDATE hosts h SET ready = true WHERE name = %(host)s AND tenants > 0 "
        f"AND last_user = {hosts.USER} AND EXISTS (SELECT FROM holds o JOIN placements p "
        "ON p.host = o.host AND o.id = ANY(p.cleared_for) "
        "WHERE o.host = h.name AND o.owner = %(owner)s AND o.phase = 'draining')",
        host=setup.host,
        owner=f"{SWITCH_WAKE}/{setup.keeper}",
    ):
        hosts.wake_jobs_on(tx, [setup.host])
    if setup.owner and not setup.tenants:
        tx.wake(HANDOFF_WAKE, setup.owner)
