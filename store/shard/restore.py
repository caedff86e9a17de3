"""Detects a restored database, and pauses the region until the database matches the fleet."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...planning import restores
from ...planning.diff import name_some
from ...planning.gate.state import name_tasks
from ...schemas.access import SYSTEM, Caller
from ...schemas.errors import Conflict
from ...schemas.messages.agent_api import Heartbeat
from ...schemas.names import JOB
from ...schemas.tables.fleet import Beat
from ...schemas.units import format_duration
from ...schemas.views.recovery import RecoveryStatus
from ..broker import host_state
from ..broker.brokers import SEEN_AT
from ..db import Transaction
from ..db.database import title_of
from ..directory import homes, recovery

# After a longer gap an operator must end the pause, since unknown hosts may have joined.
_LONGEST_SAFE_GAP = 3600.0
_MOST_NAMED = 20


def begin(tx: Transaction, reason: str, *, certain: bool, author: str = SYSTEM.name) -> None:
    """Pauses the whole region, whichever of its databases was restored."""
    tx = tx.region
    began = tx.execute(
        f"""INSERT INTO recoveries (reason, certain, known_until)
        SELECT %(reason)s, %(certain)s, min({SEEN_AT}) FROM beats b JOIN hosts h ON h.name = b.host
        WHERE h.state = 'healthy' ON CONFLICT DO NOTHING""",
        reason=reason,
        certain=certain,
    )
    if certain:
        tx.execute("UPDATE recoveries SET certain = true WHERE open")
    if began or certain:
        recovery.ask_for_full_heartbeats(tx)
        tx.record("recovery.began", f"paused the region: {reason}", author=author)


def notice_restore(tx: Transaction) -> None:
    """Begins a recovery if this is a restored dump, and marks a new database as the original."""
    if tx.value(f"SELECT EXISTS (SELECT FROM lineage) AND NOT {recovery.IS_COPY}"):
        return
    tx.execute("LOCK lineage IN SHARE ROW EXCLUSIVE MODE")
    if tx.value(f"SELECT {recovery.IS_COPY}"):
        begin(tx, f"{title_of(tx.store)} was restored from a dump", certain=True)
    tx.execute("DELETE FROM lineage")
    tx.execute(
        "INSERT INTO lineage (id, mark) VALUES "
        "(1, 'lineage'::regclass::oid || '/' || pg_current_xact_id()::xid)"
    )


def notice_newer_commands(tx: Transaction, beats: Sequence[Heartbeat]) -> None:
    """If an agent reports a newer generation than the database has, the database was restored.

    This detects what `notice_restore` cannot: a disk snapshot, a lagging replica or a new database.
    """
    commands = [{"host": b.host, **b.newest_order.model_dump()} for b in beats if b.newest_order]
    claims = []
    for home, jobs in homes.of_reachable_jobs(tx, {each["job"] for each in commands}):
        own = set(jobs)
        claims += _unknown(home, [each for each in commands if each["job"] in own])
    if claims:
        _pause_if_believed(tx.region, sorted(claims))


def _unknown(tx: Transaction, commands: list[dict[str, Any]]) -> list[tuple[str, str, int]]:
    return tx.tuples(
        """SELECT o.*
        FROM json_to_recordset(%(commands)s::json) o(host text, job text, generation bigint)
        WHERE o.generation > coalesce((SELECT generation FROM jobs WHERE name = o.job), 0)
            AND o.generation > 1000 * %(last_recovery)s
            AND o.generation < 1000 * (%(now)s + 3600)""",
        commands=json.dumps(commands),
        last_recovery=recovery.last_began_at(tx) or 0,
        now=tx.now,
    )


def _pause_if_believed(tx: Transaction, unknown: list[tuple[str, str, int]]) -> None:
    hosts = host_state.lock(tx, [host for host, _, _ in unknown])
    query = "SELECT host, seen_at FROM beats WHERE host = ANY(%(hosts)s)"
    seen_at = dict(tx.tuples(query, hosts=hosts))
    since = max(recovery.last_began_at(tx) or 0, tx.now - restores.AGREEMENT)
    earlier = tx.values("SELECT host FROM beats WHERE ahead_at > %(since)s LIMIT 2", since=since)
    tx.upsert(Beat, [{"host": host, "ahead_at": tx.now} for host in hosts])
    used = "SELECT true FROM jobs WHERE generation > 0 LIMIT 1"
    is_believed = partial(
        restores.is_believed,
        hosts_ahead=len({*hosts, *earlier}),
        listening_since=tx.value("SELECT since FROM listening"),
        is_empty=not any(each.value(used) for each in tx.each_store()),
    )
    for host, job, generation in unknown:
        what = f"{host} has had a command about job {job} that the database has no record of"
        if is_believed(restores.Claim(host, job, generation / 1000, seen_at.get(host))):
            begin(tx, f"the database is behind: {what}", certain=False)
            return
        if host not in earlier:
            advice = "If it was restored, run `tw recovery begin`; if not, revoke that host's token"
            tx.record("host.ahead", f"{what}. {advice}", host=host, job=job)


def end_if_safe(tx: Transaction) -> None:
    """Ends the pause if there is nothing for an operator to check."""
    notice_restore(tx)
    if tx.value("SELECT true FROM recoveries WHERE open") and not _concerns(tx):
        _end(tx, SYSTEM.name, "every host has checked in, and no old work is under way")


def finish(tx: Transaction, caller: Caller) -> None:
    caller.require_fleet_operator("end the pause after a restore")
    notice_restore(tx)
    if not _end(tx, caller.name, "it goes on with what the database says"):
        raise Conflict("the region is not paused")


def _end(tx: Transaction, author: str, why: str) -> bool:
    if not tx.execute("UPDATE recoveries SET open = false WHERE open"):
        return False
    tx.signal(JOB, tx.values("SELECT name FROM jobs WHERE waiting_since IS NOT NULL"))
    tx.record("recovery.ended", f"the region is no longer paused: {why}", author=author)
    return True


def status(tx: Transaction, caller: Caller) -> RecoveryStatus:
    caller.require_reader()
    paused = recovery.is_paused(tx)
    row = tx.row("SELECT reason, began_at, known_until FROM recoveries WHERE open")
    # The concerns name every team's jobs, so a team's token does not see them.
    shows_details = row is not None and caller.entitlement is None
    return RecoveryStatus(
        paused=paused,
        concerns=_concerns(tx) if shows_details else [],
        strays=sum(each.value("SELECT count(*) FROM strays") for each in tx.each_store()),
        **(row._asdict() if shows_details else {}),
    )


def _concerns(tx: Transaction) -> list[str]:
    row = tx.row("SELECT * FROM recoveries WHERE open")
    if row is None:
        return []
    stores = list(tx.each_store())
    return [
        *(f"{title_of(store)} is unavailable" for store in sorted(tx.group.missing)),
        *_age(row.began_at, row.known_until),
        *_absent_hosts(tx),
        *(concern for each in stores for concern in _missing_tasks(each)),
        *(concern for each in stores for concern in _old_work(each, row.began_at)),
        *_old_procedures(tx),
    ]


def _age(began_at: float, known_until: float | None) -> list[str]:
    if known_until is None:
        what = "the database knew no running host"
    elif began_at - known_until > _LONGEST_SAFE_GAP:
        what = f"the database is {format_duration((began_at - known_until) // 60 * 60)} behind"
    else:
        return []
    return [f"{what}: make tokens for the hosts that it lacks, and wait for them to check in"]


def _absent_hosts(tx: Transaction) -> list[str]:
    names = tx.values(
        "SELECT host FROM beats b JOIN hosts h ON h.name = b.host WHERE b.boot_id = %(mark)s "
        "AND h.state != 'retired' AND NOT h.fenced ORDER BY host",
        mark=recovery.UNCONFIRMED,
    )
    return [f"not heard from yet: {name_some(names, _MOST_NAMED)}"] if names else []


def _missing_tasks(tx: Transaction) -> list[str]:
    """Tasks that should run and are on no host: stopped since the backup, or on a silent host."""
    rows = tx.tuples(
        """SELECT t.job, array_agg(t.index ORDER BY t.index) FROM tasks t
        JOIN attempts a USING (job, index, generation) JOIN jobs j ON j.name = t.job
        WHERE t.serving AND t.role = 'regular' AND a.state = 'exited'
            AND j.goal = 'run' AND NOT (j.type = 'batch' AND a.exit_code IS NOT NULL)
            AND NOT EXISTS (SELECT FROM strays s WHERE (s.job, s.index) = (t.job, t.index))
        GROUP BY t.job ORDER BY t.job LIMIT %(most)s""",
        most=_MOST_NAMED,
    )
    return [
        f"job {job}: no host runs {name_tasks(indexes)} any more, and it would start again"
        for job, indexes in rows
    ]


def _old_work(tx: Transaction, began_at: float) -> list[str]:
    """Work that was under way at the backup may have been finished or cancelled since."""
    jobs = tx.tuples(
        """SELECT * FROM (SELECT name, CASE
            WHEN goal != 'run' THEN CASE WHEN live > 0 OR (goal = 'delete' AND NOT gone)
                THEN 'its ' || CASE goal WHEN 'stop' THEN 'stop' ELSE 'deletion' END END
            WHEN EXISTS (SELECT FROM rollouts WHERE id IN (rollout_id, queued_id)
                AND ended_at IS NULL AND started_at < %(began)s) THEN 'its rollout'
            WHEN asked THEN 'a restart or a move'
            WHEN live > count AND type != 'system' THEN 'its scale-in'
            WHEN EXISTS (SELECT FROM operations WHERE job = name AND outcome IS NULL)
                THEN 'its operations' END AS work
        FROM jobs j, LATERAL (SELECT count(*) AS live,
            bool_or(request IS NOT NULL OR generation < j.restart_before) AS asked
            FROM tasks WHERE job = j.name AND serving) t) found
        WHERE work IS NOT NULL ORDER BY name LIMIT %(most)s""",
        began=began_at,
        most=_MOST_NAMED,
    )
    return [f"job {job}: {work} would go on" for job, work in jobs]


def _old_procedures(tx: Transaction) -> list[str]:
    owners = tx.values(
        "SELECT owner FROM drain_requests WHERE phase != 'ended' "
        "UNION SELECT kind || '/' || key FROM outbox "
        "WHERE kind IN ('maintenance', 'swap') ORDER BY 1 LIMIT %(most)s",
        most=_MOST_NAMED,
    )
    return [f"{owner} would go on" for owner in owners]
