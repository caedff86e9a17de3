"""Hosts on which a profile did not hold, and profiles that are halted for failing too often."""

from collections.abc import Collection
from dataclasses import dataclass

from ...planning import profiles
from ...schemas.messages.pool_steps import SWITCH_WAKE
from ..broker import hosts
from ..db.database import Transaction
from . import pool_holds
from .ownership import note_check_ins

# The owner of the holds that set hosts aside.
ASIDE = "profile/set_aside"


@dataclass(frozen=True)
class Failures:
    # Host to reason, the latest last.
    hosts: dict[str, str]
    # Why the profile is tried on no further host. Empty if it is.
    halted: str


def failures_of(tx: Transaction, profile: str | None) -> Failures:
    rows = tx.rows(
        "SELECT f.host, f.detail, f.halts FROM profile_failures f "
        "LEFT JOIN profiles p ON p.name = f.profile LEFT JOIN holds h ON h.id = f.hold "
        "WHERE f.profile = %(profile)s AND f.version = coalesce(p.version, 0) "
        "AND (f.hold IS NULL OR h.phase != 'ended') ORDER BY f.at",
        profile=profile or "",
    )
    halted = ""
    if len(rows) >= profiles.FAILURES_THAT_HALT and any(row.halts for row in rows):
        halted = (
            f"profile {profile} is halted after failing on {len(rows)} hosts ({rows[-1].host}: "
            f"{rows[-1].detail}). Correct it, or run `tw profile retry {profile}`"
        )
    return Failures({row.host: row.detail for row in rows}, halted)


def record(tx: Transaction, host: str, profile: str | None, version: int, detail: str) -> None:
    """Sets the locked host aside, unless that would cost the fleet too much."""
    # Entitlements that have the same profile count their failures one at a time.
    tx.execute("SELECT pg_advisory_xact_lock(hashtext(%(name)s))", name=ASIDE)
    what = f"profile {profile}" if profile else "restoring its own settings"
    message = f"{what} failed on {host}: {detail}"
    tx.record("profile.failed", message, host=host)
    current = tx.value("SELECT version FROM profiles WHERE name = %(name)s", name=profile)
    if profile and version != current:
        return
    earlier = failures_of(tx, profile)
    halts = profile is not None and profiles.halts(
        len(earlier.hosts.keys() | {host}), _verified(tx, profile, version)
    )
    hold = None
    # With no profile to blame, the host is of no use to anyone.
    if profile is None or (not earlier.halted and _may_set_aside(tx)):
        pool_holds.end(tx, [host], ASIDE)
        note = f"set aside, as {what} failed: {detail}"
        placed = pool_holds.place(
            tx, [host], owner=ASIDE, cause="profile", phase="closed", note=note
        )
        hold = placed[host]
    failure = {"version": version, "detail": detail, "hold": hold, "halts": halts, "at": tx.now}
    tx.upsert(
        "profile_failures",
        ["profile", "host"],
        [{"profile": profile or "", "host": host, **failure}],
    )
    if profile and halts and not earlier.halted:
        tx.record("profile.halted", failures_of(tx, profile).halted)
        tx.wake(SWITCH_WAKE, users_of(tx, profile))


def forgive(tx: Transaction, profile: str) -> list[str]:
    """Has the profile tried again everywhere. Returns the hosts on which it had failed."""
    failed = tx.values("SELECT host FROM profile_failures WHERE profile = %(p)s", p=profile)
    hosts.lock_hosts(tx, failed)
    aside = tx.values(
        "WITH gone AS (DELETE FROM profile_failures WHERE profile = %(profile)s RETURNING hold) "
        "SELECT host FROM holds WHERE id IN (SELECT hold FROM gone) AND phase != 'ended'",
        profile=profile,
    )
    pool_holds.end(tx, aside, ASIDE)
    users = users_of(tx, profile)
    tx.wake(SWITCH_WAKE, users)
    wake_waiting_jobs(tx, users)
    note_check_ins(tx, failed, {})
    return failed


def take_back(tx: Transaction, names: Collection[str], author: str) -> None:
    """An operator has seen to these hosts: every profile may be tried on them again."""
    hosts.lock_hosts(tx, names)
    failed = tx.tuples(
        "DELETE FROM profile_failures WHERE host = ANY(%(names)s) RETURNING host, profile",
        names=list(names),
    )
    mended = sorted({host for host, _ in failed})
    pool_holds.end(tx, mended, ASIDE)
    for name in mended:
        tx.record("profile.retried", f"took {name} back into use", author=author, host=name)
    users = [user for profile in {each for _, each in failed} for user in users_of(tx, profile)]
    tx.wake(SWITCH_WAKE, users)
    wake_waiting_jobs(tx, users)
    note_check_ins(tx, mended, {})


def users_of(tx: Transaction, profile: str, *, lock: bool = False) -> list[str]:
    return tx.values(
        "SELECT name FROM entitlements WHERE spec ->> 'profile' = %(profile)s ORDER BY name"
        + (" FOR NO KEY UPDATE" if lock else ""),
        profile=profile,
    )


def wake_waiting_jobs(tx: Transaction, entitlements: list[str]) -> None:
    """Those of entitlements that share their hosts as well."""
    waiting = tx.values(
        "SELECT j.name FROM jobs j JOIN entitlements e ON e.name = j.entitlement "
        "WHERE ARRAY[e.name, e.pool] && %(names)s::text[] AND j.waiting_since IS NOT NULL",
        names=entitlements,
    )
    tx.wake("job", waiting)


def _verified(tx: Transaction, profile: str, version: int) -> int:
    return int(
        tx.value(
            "SELECT count(*) FROM host_setups WHERE profile = %(profile)s "
            "AND version = %(version)s AND state = 'verified'",
            profile=profile,
            version=version,
        )
    )


def _may_set_aside(tx: Transaction) -> bool:
    aside = tx.value(
        "SELECT count(*) FROM holds WHERE owner = %(owner)s AND phase = 'closed'", owner=ASIDE
    )
    # Counted only as far as the answer depends on it.
    fleet = tx.value(
        "SELECT count(*) FROM (SELECT FROM hosts WHERE state = 'healthy' LIMIT %(enough)s) h",
        enough=3 * (aside + 1),
    )
    return profiles.may_set_aside(aside, fleet)
