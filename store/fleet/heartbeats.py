"""Writes what agents report, many hosts to a transaction."""

import json
from collections.abc import Sequence
from typing import Any

from ...schemas.messages.agent_api import Heartbeat, HeartbeatReply
from ...schemas.messages.host_steps import Leftover
from ..broker import health
from ..db.database import Transaction
from ..pooling.ownership import note_check_ins
from ..recovery import pause, strays
from ..shard import discovery
from ..shard.job_state import JOB_CHANNEL

_QUIET_FIELDS = {"host", "agent_id", "boot_id", "profile_fault", "usage"}
_APPLY_REPORTS = """UPDATE attempts a SET
        serial = r.serial, state = r.state, healthy = r.healthy AND r.state = 'running',
        pid = r.pid, restarts = r.restarts, exit_code = r.exit_code, reason = r.reason,
        ports_in_use = r.ports_in_use,
        started_at = coalesce(a.started_at, CASE WHEN r.state IN ('running', 'backoff')
            OR r.exit_code IS NOT NULL THEN %(now)s END),
        changed_at = CASE WHEN a.serial = 0 OR a.healthy != r.healthy OR a.restarts != r.restarts
            OR r.state = 'exited' THEN %(now)s ELSE a.changed_at END
    FROM json_populate_recordset(NULL::attempts, %(reports)s::json) r,
        LATERAL (SELECT * FROM attempts WHERE (job, index, generation) =
            (r.job, r.index, r.generation) LIMIT 1) old
    WHERE (a.job, a.index, a.generation) = (old.job, old.index, old.generation)
        AND a.host = r.host AND r.serial > a.serial AND a.state != 'exited'
    RETURNING a.job, a.index, a.host, a.state, a.healthy, a.restarts, a.reason,
        old.state AS old_state, old.healthy AS was_healthy, old.restarts AS old_restarts,
        (SELECT entitlement FROM jobs WHERE name = a.job),
        (SELECT generation = a.generation FROM tasks WHERE (job, index) = (a.job, a.index))
            AS is_current"""


def record_beats(tx: Transaction, beats: Sequence[Heartbeat]) -> set[str]:
    """For heartbeats without news. Returns the hosts that must send a full one to be believed."""
    tx.skip_flush_to_disk()
    believed = tx.values(
        """UPDATE beats b SET seen_at = %(now)s, usage = coalesce(r.usage, b.usage)
        FROM json_to_recordset(%(beats)s::json)
            r(host text, agent_id text, boot_id text, profile_fault text, usage jsonb), hosts h
        WHERE b.host = ANY(%(names)s) AND h.name = ANY(%(names)s) AND b.host = r.host
            AND h.name = r.host AND h.state = 'healthy' AND h.agent_id = r.agent_id
            AND (b.boot_id, b.profile_fault) = (r.boot_id, coalesce(r.profile_fault, ''))
        RETURNING b.host""",
        now=tx.now,
        names=[beat.host for beat in beats],
        beats=json.dumps([beat.model_dump(include=_QUIET_FIELDS) for beat in beats]),
    )
    return {beat.host for beat in beats}.difference(believed)


def record_reports(
    tx: Transaction, beats: Sequence[Heartbeat]
) -> dict[tuple[str, str], HeartbeatReply]:
    """For each enrolled agent, by host and id: its reply, but for the interval."""
    known = {
        row.name: row
        for row in tx.rows(
            "SELECT name, agent_id, state, datacenter FROM hosts WHERE name = ANY(%(names)s)",
            names=[beat.host for beat in beats],
        )
    }
    beats = [b for b in beats if b.host in known and known[b.host].agent_id == b.agent_id]
    full = {beat.host: beat for beat in beats if beat.full}
    if full:
        pause.notice_restore(tx)
        pause.notice_newer_orders(tx, list(full.values()))
    _apply_reports(tx, beats)
    leftovers = _check_in(tx, list(full.values()), known) if full else {}
    strays.follow(tx, beats)
    replies = {
        beat.host: HeartbeatReply(
            interval=0,
            send_full=beat.host not in full and known[beat.host].state != "healthy",
            tear_down=leftovers.get(beat.host, []),
        )
        for beat in beats
    }
    strays.add_orders(tx, replies)
    return {(beat.host, beat.agent_id): replies[beat.host] for beat in beats}


def _apply_reports(tx: Transaction, beats: Sequence[Heartbeat]) -> None:
    latest: dict[tuple[str, int, int, str], dict[str, Any]] = {}
    for beat in beats:
        for report in beat.attempts:
            key = (report.job, report.index, report.generation, beat.host)
            if key not in latest or latest[key]["serial"] < report.serial:
                latest[key] = report.model_dump() | {"host": beat.host}
    if not latest:
        return
    reports = json.dumps([latest[key] for key in sorted(latest)])
    changed = tx.rows(_APPLY_REPORTS, now=tx.now, reports=reports)
    for row in changed:
        if row.state == "backoff" and row.old_state != "backoff" and _is_notable(row.restarts):
            message = f"task {row.index} on {row.host}: {row.reason}"
            tx.record(
                "task.crashed", message, entitlement=row.entitlement, job=row.job, host=row.host
            )
    # The end of an attempt that has been superseded is no news to the gate or to discovery.
    current = [row for row in changed if row.is_current]
    flipped = {row.job for row in current if row.healthy != row.was_healthy}
    discovery.announce(tx, flipped)
    tx.wake("job", flipped)
    tx.wake(
        "job",
        {
            row.job
            for row in current
            if row.restarts != row.old_restarts
            or (row.state != row.old_state and row.state in ("exited", "backoff"))
        },
    )
    if changed:
        tx.notify(JOB_CHANNEL, {row.job for row in changed})


def _is_notable(restarts: int) -> bool:
    """A task that crashes for ever fills the event log ever more slowly."""
    return restarts & (restarts - 1) == 0


def _check_in(
    tx: Transaction, beats: Sequence[Heartbeat], known: dict[str, Any]
) -> dict[str, list[Leftover]]:
    names = [beat.host for beat in beats]
    _close_forgotten(tx, beats)
    rows = [
        {
            "host": beat.host,
            "datacenter": known[beat.host].datacenter,
            "seen_at": tx.now,
            "boot_id": beat.boot_id,
            "profile_fault": beat.profile_fault or "",
        }
        for beat in sorted(beats, key=lambda beat: beat.host)
    ]
    back = [name for name in names if known[name].state in ("expected", "suspect", "lost")]
    note_check_ins(tx, back, {b.host: b.profile_fault for b in beats if b.profile_fault})
    tx.upsert("beats", ["host"], rows)
    datacenters = sorted({known[name].datacenter for name in names})
    tx.insert("health_checks", [{"datacenter": d} for d in datacenters], "ON CONFLICT DO NOTHING")
    health.set_state(tx, back, "healthy", "checked in")
    leftovers: dict[str, list[Leftover]] = {}
    for row in tx.rows("SELECT * FROM leftovers WHERE host = ANY(%(names)s)", names=names):
        leftovers.setdefault(row.host, []).append(Leftover.model_validate(row._asdict()))
    return leftovers


def _close_forgotten(tx: Transaction, beats: Sequence[Heartbeat]) -> None:
    """An attempt that its host once reported and no longer knows does not run."""
    reported = {(b.host, a.job, a.index, a.generation) for b in beats for a in b.attempts}
    sent = {beat.host: beat.serial for beat in beats}
    rows = tx.tuples(
        "SELECT host, job, index, generation, serial FROM attempts "
        "WHERE host = ANY(%(names)s) AND state != 'exited' AND serial > 0",
        names=[beat.host for beat in beats],
    )
    ended = {"state": "exited", "healthy": False, "reason": "its host has no record of it"}
    forgotten = [
        {"job": job, "index": index, "generation": generation, "changed_at": tx.now, **ended}
        for host, job, index, generation, serial in rows
        if (host, job, index, generation) not in reported and serial < sent[host]
    ]
    tx.update("attempts", ["job", "index", "generation"], forgotten)
    jobs = {row["job"] for row in forgotten}
    discovery.announce(tx, jobs)
    tx.wake("job", jobs)
