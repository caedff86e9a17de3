"""`HostProfileSwitch`'s transactions: record what hosts have answered, and decide what is next."""

from dataclasses import dataclass
from typing import Any

from ...planning import profiles
from ...planning.gate.state import generation_after
from ...schemas.messages.host_steps import ApplyProfile
from ...schemas.messages.pool_steps import (
    FREE_POOL,
    SWITCH_WAKE,
    SwitchInput,
    SwitchOrder,
    SwitchResult,
)
from ...schemas.pool import ProfileSpec
from ...schemas.settings import Settings
from ..broker import hosts
from ..db import outbox
from ..db.database import Database, Transaction
from . import pool_holds, profile_failures, switch_reports
from .ownership import UNVERIFIED

_MOST_REVIEWED = 1000
# An agent gives a reboot 15 minutes, and a switch that fails may need two.
_REBOOT_PATIENCE = 1900.0
_SHORTEST_WAIT = 0.05
# The note of a hold that was given up.
_PASSED_OVER = "passed over"

MISMATCH = (
    "(h.profile, h.profile_version) IS DISTINCT FROM (%(profile)s::text, %(version)s::bigint)"
)
KEPT_BY = "(h.lent_to = %(pool)s OR (h.owner = %(pool)s AND h.lent_to IS NULL))"
_TO_RESTORE = "(h.owner IS NULL AND h.lent_to IS NULL AND h.profile_version != 0)"
_OPEN_HOLD = "FROM holds o WHERE o.host = h.name AND o.phase != 'ended'"

_LOAD = f"""SELECT h.name, h.kind, h.state, h.ready, h.tenants, h.last_user, h.idle_since,
    {hosts.USER} AS used_by, coalesce(h.lent_to, h.owner, %(free)s) AS keeper,
    NOT {MISMATCH} AS matches, own.phase AS hold, s.generation, s.state = 'asked' AS asked,
    s.profile AS asked_profile, s.version AS asked_version, s.clear, s.has_kernel_args,
    ARRAY(SELECT o.phase {_OPEN_HOLD} AND o.owner != %(owner)s AND o.phase != 'notice') AS others,
    own.phase = 'draining' AND NOT EXISTS (SELECT FROM placements p WHERE p.host = h.name
        AND p.tenant AND p.shape != '' AND own.id != ALL(p.cleared_for)) AS emptied,
    own.starts_at AS held_since, EXISTS (SELECT FROM placements p JOIN tasks t
        USING (job, index, host) WHERE p.host = h.name AND p.tenant AND t.role = 'regular'
        AND own.id = ANY(p.cleared_for)) AS keeps_down,
    passed.times AS passed_over, passed.at AS passed_over_at,
    EXISTS (SELECT FROM leftovers l WHERE l.host = h.name) OR EXISTS (
        SELECT FROM placements p JOIN entitlements e ON e.name = p.entitlement
        WHERE p.host = h.name AND NOT p.tenant AND p.charged AND p.shape != ''
            AND e.pool != %(pool)s) AS tearing_down
    FROM hosts h LEFT JOIN host_setups s ON s.host = h.name
    LEFT JOIN holds own ON own.host = h.name AND own.owner = %(owner)s AND own.phase != 'ended'
    LEFT JOIN (SELECT host, count(*) AS times, max(ends_at) AS at FROM holds
        WHERE owner = %(owner)s AND phase = 'ended' AND note = '{_PASSED_OVER}' GROUP BY host
    ) passed ON passed.host = h.name
    WHERE h.name = ANY(%(names)s) ORDER BY h.ready, h.name"""


@dataclass(frozen=True)
class Target:
    """What a pool's hosts are to have."""

    pool: str
    profile: str | None = None
    version: int = 0
    spec: ProfileSpec | None = None
    hosts: int = 0

    @property
    def owner(self) -> str:
        return f"{SWITCH_WAKE}/{self.pool}"

    @property
    def title(self) -> str:
        return f"profile {self.profile}" if self.profile else "its own settings"

    @property
    def parameters(self) -> dict[str, Any]:
        names = ("pool", "profile", "version", "owner")
        return {name: getattr(self, name) for name in names}


def target_of(tx: Transaction, pool: str) -> Target:
    row = tx.row(
        "SELECT p.name, p.version, p.spec, e.hosts_used FROM entitlements e "
        "LEFT JOIN profiles p ON p.name = e.spec ->> 'profile' WHERE e.name = %(pool)s",
        pool=pool,
    )
    if row is None:
        return Target(pool)
    spec = ProfileSpec.model_validate(row.spec) if row.name else None
    return Target(pool, row.name, row.version or 0, spec, row.hosts_used)


def review_for(database: Database, settings: Settings, given: SwitchInput) -> SwitchResult:
    if f"{SWITCH_WAKE}/{given.pool}" == profile_failures.ASIDE:
        # Whoever ends a hold may wake its owner, and this one is no pool.
        database.run(outbox.drop, SWITCH_WAKE, given.pool)
        return SwitchResult()
    stamp = database.run(outbox.begin_look, SWITCH_WAKE, given.pool)
    return database.run(_review, settings, given, stamp)


def _review(tx: Transaction, settings: Settings, given: SwitchInput, stamp: int) -> SwitchResult:
    target = target_of(tx, given.pool)
    names = {*_unsettled(tx, target), *(report.host for report in given.reports)}
    hosts.lock_hosts(tx, names)
    # Read again, since a host may have joined under a newer profile while it was being locked.
    target = target_of(tx, given.pool)
    switch_reports.record(tx, settings, given.pool, given.reports)
    rows = {
        row.name: row
        for row in tx.rows(_LOAD, names=list(names), free=FREE_POOL, **target.parameters)
    }
    agentless = [r.name for r in rows.values() if r.kind == "inventory" and r.keeper == target.pool]
    _set_on_paper(tx, target, agentless)
    failures = profile_failures.failures_of(tx, target.profile)
    steps = profiles.next_steps(
        [_candidate(row, target, failures) for row in rows.values() if row.kind != "inventory"],
        batch=profiles.MOST_UNHURRIED
        if target.pool == FREE_POOL
        else profiles.batch_size(target.hosts),
        halted=bool(failures.halted),
        keep=settings.keep_profile_for,
        now=tx.now,
    )
    _carry_out(tx, target, steps)
    free_hands = max(0, profiles.MOST_IN_FLIGHT - len(given.busy))
    due = [rows[name] for name in steps.switch if name not in given.busy][:free_hands]
    orders = _ask(tx, target, due)
    if len(names) >= _MOST_REVIEWED:
        steps.look_within(0 if agentless or steps.make_ready else outbox.PATIENCE)
    again = None if steps.again is None else max(steps.again, _SHORTEST_WAIT)
    outbox.end_look(tx, SWITCH_WAKE, given.pool, stamp, again)
    return SwitchResult(orders=orders, again=again, history_limit=settings.history_limit)


def _unsettled(tx: Transaction, target: Target) -> list[str]:
    """Hosts that this pool holds, then those that tasks wait for, then the rest."""
    theirs = _TO_RESTORE if target.pool == FREE_POOL else KEPT_BY
    return tx.values(
        f"""(SELECT host FROM holds WHERE owner = %(owner)s AND phase IN ('closed', 'draining'))
        UNION (SELECT name FROM hosts h WHERE {theirs} AND (NOT ready OR {MISMATCH})
            AND state NOT IN ('lost', 'retired')
            ORDER BY closed != '', ready, profile_version != %(unverified)s, tenants, idle_since
            LIMIT %(most)s)""",
        most=_MOST_REVIEWED,
        unverified=UNVERIFIED,
        **target.parameters,
    )


def _needs_clearing(row: Any) -> bool:
    return row.used_by is not None and row.last_user not in (None, row.used_by)


def _candidate(row: Any, target: Target, failures: profile_failures.Failures) -> profiles.Candidate:
    return profiles.Candidate(
        row.name,
        matches=row.matches,
        needs_clearing=_needs_clearing(row),
        ready=row.ready,
        tenants=row.tenants,
        unused_since=None if row.used_by else row.idle_since,
        healthy=row.state == "healthy",
        lost=row.state in ("lost", "retired"),
        held_by_others=bool(row.others),
        handed_over="handed_over" in row.others,
        tearing_down=row.tearing_down,
        failed=row.name in failures.hosts,
        asked=bool(row.asked),
        hold=row.hold or "",
        held_since=row.held_since or 0,
        emptied=bool(row.emptied),
        keeps_down=row.keeps_down,
        passed_over=row.passed_over or 0,
        passed_over_at=row.passed_over_at or 0,
        gone=row.keeper != target.pool,
    )


def _set_on_paper(tx: Transaction, target: Target, names: list[str]) -> None:
    done = {"profile": target.profile, "profile_version": target.version, "ready": True}
    tx.update("hosts", ["name"], [{"name": name, **done} for name in names])


def _carry_out(tx: Transaction, target: Target, steps: profiles.Steps) -> None:
    if steps.make_ready:
        tx.execute(
            f"UPDATE hosts h SET ready = true, last_user = {hosts.USER} "
            "WHERE name = ANY(%(names)s)",
            names=steps.make_ready,
        )
        hosts.wake_jobs_on(tx, steps.make_ready)
    pool_holds.end(tx, steps.end_hold, target.owner)
    pool_holds.end(tx, steps.pass_over, target.owner, _PASSED_OVER)
    for name in steps.pass_over:
        message = f"{name} would not empty, so its tasks start again; it gets {target.title} later"
        tx.record("profile.passed_over", message, entitlement=target.pool, host=name)
    hold = {"owner": target.owner, "cause": "profile"}
    note = f"cannot be given {target.title}"
    pool_holds.place(tx, steps.turn_away, **hold, phase="closed", note=note)
    note = f"being emptied to be given {target.title}"
    pool_holds.place(tx, steps.drain, **hold, phase="draining", note=note)
    for name in steps.drain:
        tx.record("profile.draining", f"{name} is {note}", entitlement=target.pool, host=name)


def _ask(tx: Transaction, target: Target, rows: list[Any]) -> list[SwitchOrder]:
    """Commits each request before it is sent. One that is still right is sent again as it was."""
    orders, setups, unverified = [], [], []
    for row in rows:
        generation, clear = row.generation or 0, _needs_clearing(row)
        asked = (row.asked_profile, row.asked_version, row.clear) if row.asked else None
        if asked != (target.profile, target.version, clear):
            generation = generation_after(generation, tx.now)
            reboots = bool(row.has_kernel_args or (target.spec and target.spec.kernel_args))
            setups.append(
                {
                    "host": row.name,
                    "generation": generation,
                    "profile": target.profile,
                    "version": target.version,
                    "clear": clear,
                    "state": "asked",
                    "detail": "",
                    "silences": 0,
                    "has_kernel_args": reboots,
                    "quiet_until": tx.now + _REBOOT_PATIENCE if reboots else 0,
                }
            )
            unverified.append(
                {"name": row.name, "profile_version": UNVERIFIED, "ready": row.used_by is None}
            )
        request = ApplyProfile(generation=generation, profile=target.spec, clear=clear)
        orders.append(SwitchOrder(host=row.name, request=request))
    tx.upsert("host_setups", ["host"], setups)
    tx.update("hosts", ["name"], unverified)
    return orders
