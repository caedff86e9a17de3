"""Tracks each host's state from its heartbeats: healthy, then suspect, then lost."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...planning import failover
from ...schemas.access import Caller
from ...schemas.errors import Conflict
from ...schemas.messages.agent_api import Heartbeat
from ...schemas.names import ENDPOINTS_CHANNEL
from ...schemas.settings import Settings
from ...schemas.tables import fleet
from ..db import Transaction
from ..directory import recovery
from . import host_state, hosts, profiles

# A host that is handed over for maintenance is expected to stop sending heartbeats.
_NOT_HANDED_OVER = (
    "NOT EXISTS (SELECT FROM drain_requests WHERE host = h.name AND phase = 'handed_over')"
)
_EVENTS_PER_CHANGE = 100
_BEAT_FIELDS = {"host", "agent_id", "boot_id", "profile_fault", "usage"}


def record_beats(tx: Transaction, beats: Sequence[Heartbeat]) -> set[str]:
    """Returns the hosts whose state or boot id has changed. They must send a full report."""
    tx.skip_flush_to_disk()
    unchanged = tx.values(
        """UPDATE beats b SET seen_at = %(now)s, usage = coalesce(r.usage, b.usage)
        FROM json_to_recordset(%(beats)s::json)
            r(host text, agent_id text, boot_id text, profile_fault text, usage jsonb), hosts h
        WHERE b.host = ANY(%(names)s) AND h.name = ANY(%(names)s) AND b.host = r.host
            AND h.name = r.host AND h.state = 'healthy' AND h.agent_id = r.agent_id
            AND (b.boot_id, b.profile_fault) = (r.boot_id, coalesce(r.profile_fault, ''))
        RETURNING b.host""",
        now=tx.now,
        names=[beat.host for beat in beats],
        beats=json.dumps([beat.model_dump(include=_BEAT_FIELDS) for beat in beats]),
    )
    return {beat.host for beat in beats}.difference(unchanged)


def enrolled(tx: Transaction, names: Collection[str]) -> dict[str, Any]:
    query = "SELECT name, agent_id, state, datacenter FROM hosts WHERE name = ANY(%(names)s)"
    return {row.name: row for row in tx.rows(query, names=list(names))}


def check_in(tx: Transaction, beats: Sequence[Heartbeat], known: Mapping[str, Any]) -> None:
    """Records full heartbeats. `known` is what `enrolled` returned for their hosts."""
    profiles.note_faults(
        tx, {beat.host: beat.profile_fault for beat in beats if beat.profile_fault}
    )
    rows = [
        {"host": beat.host, "datacenter": known[beat.host].datacenter, "seen_at": tx.now}
        | {"boot_id": beat.boot_id, "profile_fault": beat.profile_fault or ""}
        for beat in sorted(beats, key=lambda beat: beat.host)
    ]
    tx.upsert(fleet.Beat, rows)
    datacenters = [
        {"datacenter": each} for each in sorted({known[b.host].datacenter for b in beats})
    ]
    tx.insert(fleet.HealthCheck, datacenters, "ON CONFLICT DO NOTHING")
    back = [
        beat.host for beat in beats if known[beat.host].state in ("expected", "suspect", "lost")
    ]
    profiles.signal_rollouts(tx, back)
    set_state(tx, back, "healthy", "checked in")


def set_state(
    tx: Transaction, names: Collection[str], state: str, why: str, author: str = "opentwine"
) -> None:
    if not names:
        return
    host_state.lock(tx, names)
    changed = tx.values(
        "UPDATE hosts SET state = %(state)s, state_since = %(now)s, "
        "fenced = fenced AND %(state)s != 'healthy' "
        "WHERE name = ANY(%(names)s) AND state NOT IN (%(state)s, 'retired') RETURNING name",
        state=state,
        now=tx.now,
        names=list(names),
    )
    host_state.refresh_closed(tx, changed)
    host_state.signal_jobs(tx, changed)
    host_state.signal_system_jobs(tx)
    host_state.signal_drain_owners(tx, changed)
    host_state.signal_handoffs(tx, changed)
    jobs = tx.values("SELECT DISTINCT job FROM placements WHERE host = ANY(%(n)s)", n=changed)
    tx.notify(ENDPOINTS_CHANNEL, jobs)
    for name in changed[:_EVENTS_PER_CHANGE]:
        tx.record(f"host.{state}", f"{name} is {state}: {why}", author=author, host=name)
    if rest := len(changed[_EVENTS_PER_CHANGE:]):
        tx.record(f"host.{state}", f"{rest} more hosts are {state}: {why}", author=author)


def note_listening(tx: Transaction, settings: Settings) -> None:
    """Records that a server is receiving heartbeats. After a gap, every host's timeout restarts."""
    tx.skip_flush_to_disk()
    tx.execute(
        "UPDATE listening SET until = greatest(until, %(now)s), "
        "since = CASE WHEN %(now)s - until > %(gap)s THEN %(now)s ELSE since END",
        now=tx.now,
        gap=settings.suspect_after / 2,
    )


def find_suspects(tx: Transaction, settings: Settings) -> bool:
    """Checks the data center that is most overdue. Returns False if none is due."""
    datacenter = tx.value(
        """UPDATE health_checks SET checked_at = %(now)s WHERE datacenter = (
            SELECT datacenter FROM health_checks WHERE checked_at < %(now)s - %(period)s
            ORDER BY checked_at LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING datacenter""",
        now=tx.now,
        period=settings.suspect_after / 5,
    )
    if datacenter is None:
        return False
    listening = tx.row("SELECT * FROM listening")
    if listening.until - listening.since > settings.suspect_after:
        names = tx.values(
            "SELECT host FROM beats b WHERE datacenter = %(datacenter)s AND seen_at < %(before)s "
            "AND (SELECT state FROM hosts WHERE name = b.host) = 'healthy' "
            # A reboot for a profile's kernel arguments is no failure.
            "AND NOT EXISTS (SELECT FROM host_setups WHERE host = b.host AND state = 'asked' "
            "AND quiet_until > %(before)s)",
            datacenter=datacenter,
            before=listening.until - settings.suspect_after,
        )
        set_state(tx, names, "suspect", "it has stopped sending heartbeats")
    return True


def declare_lost(tx: Transaction, settings: Settings) -> None:
    suspects = tx.values("SELECT name FROM hosts WHERE state = 'suspect'")
    if not suspects and not tx.value("SELECT brake FROM listening"):
        return
    if recovery.is_paused(tx):
        return
    listening = tx.row("SELECT * FROM listening FOR UPDATE")
    # Lock them first, so that a host which is checking in right now is not declared lost.
    host_state.lock(tx, suspects)
    silent = [
        failover.Silent(
            name, listening.until - max(seen, listening.since), seen < listening.released_at
        )
        for name, seen in tx.tuples(
            "SELECT h.name, b.seen_at FROM hosts h JOIN beats b ON b.host = h.name "
            f"WHERE h.name = ANY(%(names)s) AND h.state = 'suspect' AND {_NOT_HANDED_OVER}",
            names=suspects,
        )
    ]
    lately_lost, this_minute = tx.tuples(
        "SELECT count(*) FILTER (WHERE state_since > %(lately)s AND NOT fenced), "
        "count(*) FILTER (WHERE state_since > %(now)s - 60) FROM hosts WHERE state = 'lost'",
        lately=max(tx.now - settings.lost_after, listening.released_at),
        now=tx.now,
    )[0]
    verdict = failover.judge(
        silent,
        lately_lost=lately_lost,
        fleet=_fleet_size(tx, settings, silent_hosts=lately_lost + len(silent)),
        allowance=settings.hosts_lost_per_minute - this_minute,
        lost_after=settings.lost_after,
        brake_share=settings.brake_share,
        was_braking=bool(listening.brake),
    )
    if verdict.restart_clocks:
        tx.execute("UPDATE listening SET since = until")
    set_state(tx, verdict.lost, "lost", "it has been silent for too long")
    if verdict.brake != listening.brake:
        tx.execute("UPDATE listening SET brake = %(brake)s", brake=verdict.brake)
        if not (verdict.brake and listening.brake):
            kind = "brake.on" if verdict.brake else "brake.off"
            tx.record(kind, verdict.brake or "the failover brake is off")


def _fleet_size(tx: Transaction, settings: Settings, silent_hosts: int) -> int:
    """Stops counting once the fleet is too large for the silent hosts to trigger the brake."""
    return int(
        tx.value(
            "SELECT count(*) FROM (SELECT FROM beats b WHERE NOT (SELECT state_since < %(lately)s "
            "AND state IN ('lost', 'retired') FROM hosts WHERE name = b.host) LIMIT %(enough)s) f",
            lately=tx.now - settings.lost_after,
            enough=int(silent_hosts / settings.brake_share) + 1,
        )
    )


def release_brake(tx: Transaction, caller: Caller) -> None:
    """An operator confirms that the silent hosts are down. They fail over, at the limited rate."""
    caller.require_fleet_operator("release the failover brake")
    if not tx.execute("UPDATE listening SET released_at = %(now)s WHERE brake != ''", now=tx.now):
        raise Conflict("the failover brake is not on")
    tx.record("brake.released", "released the failover brake", author=caller.name)


def due_to_be_lost(tx: Transaction) -> list[str]:
    """The silent hosts that will be declared lost unless they return or the brake holds."""
    return tx.values(f"SELECT name FROM hosts h WHERE state = 'suspect' AND {_NOT_HANDED_OVER}")


def fence(tx: Transaction, caller: Caller, name: str) -> None:
    """An operator confirms that nothing runs on the host, so its tasks may start elsewhere."""
    caller.require_fleet_operator("fence a host")
    host = hosts.require_host(tx, name, lock=True)
    seen_at = tx.value("SELECT seen_at FROM beats WHERE host = %(name)s", name=name) or 0
    if host.state == "healthy" and host.kind != "inventory":
        raise Conflict(
            f"{name} counts as healthy: its last heartbeat was {tx.now - seen_at:.0f}s ago. Only a "
            "host that has fallen silent can be fenced; to empty this one, use `tw host drain`"
        )
    tx.execute("UPDATE hosts SET fenced = true WHERE name = %(name)s", name=name)
    set_state(tx, [name], "lost", "it was fenced")
    host_state.signal_jobs(tx, [name])
    host_state.signal_drain_owners(tx, [name])
    tx.record("host.fenced", f"fenced {name}", author=caller.name, host=name)
