"""Tracks each host's state from its heartbeats: healthy, then suspect, then lost."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...planning import failover
from ...schemas.access import Caller
from ...schemas.errors import Conflict
from ...schemas.messages.agent_api import Heartbeat
from ...schemas.settings import Settings
from ...schemas.tables import fleet
from ..db import Transaction
from ..directory import recovery
from . import brokers, host_state, hosts, profiles

# A host that is handed over for maintenance is expected to stop sending heartbeats.
_NOT_HANDED_OVER = (
    "NOT EXISTS (SELECT FROM drain_requests WHERE host = h.name AND phase = 'handed_over')"
)
_EVENTS_PER_CHANGE = 100
# The most hosts that one transaction marks, so that it holds their locks only briefly.
_BATCH = 5000


def enrolled(tx: Transaction, names: Collection[str]) -> dict[str, Any]:
    rows = tx.rows(
        "SELECT name, agent_id, state, (SELECT broker FROM beats WHERE host = name) "
        "FROM hosts WHERE name = ANY(%(names)s)",
        names=list(names),
    )
    return {row.name: row for row in rows}


def check_in(
    tx: Transaction, beats: Sequence[Heartbeat], known: Mapping[str, Any], broker: str | None
) -> None:
    """Records full heartbeats, and attaches their hosts to `broker`. `known` is from `enrolled`."""
    profiles.note_faults(
        tx, {beat.host: beat.profile_fault for beat in beats if beat.profile_fault}
    )
    if broker:
        brokers.hold(tx, broker)
        # The previous broker must not go on as if it had the host, in case the agent returns to it.
        moved = [b.host for b in beats if known[b.host].broker not in (None, broker)]
        recovery.tell_brokers(tx, moved, but=broker)
        brokers.note_departures(tx, {known[host].broker for host in moved})
    rows = [
        {"host": beat.host, "broker": broker, "seen_at": tx.now}
        | {"boot_id": beat.boot_id, "profile_fault": beat.profile_fault or ""}
        for beat in sorted(beats, key=lambda beat: beat.host)
    ]
    tx.upsert(fleet.Beat, rows)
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
        "fenced = fenced AND %(state)s != 'healthy', "
        "imported = CASE WHEN %(state)s = 'retired' THEN '{}' ELSE imported END "
        "WHERE name = ANY(%(names)s) AND state NOT IN (%(state)s, 'retired') RETURNING name",
        state=state,
        now=tx.now,
        names=list(names),
    )
    if state != "healthy":
        # A host that checked in at this very moment would otherwise stay in this state.
        recovery.tell_brokers(tx, changed)
    host_state.refresh_closed(tx, changed)
    host_state.signal_jobs(tx, changed)
    host_state.signal_system_jobs(tx)
    host_state.signal_drain_owners(tx, changed)
    host_state.signal_handoffs(tx, changed)
    host_state.announce_endpoints(tx, changed)
    for name in changed[:_EVENTS_PER_CHANGE]:
        tx.record(f"host.{state}", f"{name} is {state}: {why}", author=author, host=name)
    if rest := len(changed[_EVENTS_PER_CHANGE:]):
        tx.record(f"host.{state}", f"{rest} more hosts are {state}: {why}", author=author)


def note_listening(tx: Transaction, settings: Settings) -> None:
    """Each server calls this while any agent could check in there. A gap restarts every clock."""
    tx.skip_flush_to_disk()
    tx.execute(
        "UPDATE listening SET until = greatest(until, %(now)s), "
        "since = CASE WHEN %(now)s - until > %(gap)s THEN %(now)s ELSE since END",
        now=tx.now,
        gap=settings.broker_lease,
    )


def find_suspects(tx: Transaction, settings: Settings) -> bool:
    """Returns whether more may be left. Does nothing while another server is judging hosts."""
    listening = tx.row("SELECT * FROM listening")
    before = listening.until - settings.suspect_after
    if listening.since >= before or not tx.try_lock("judge hosts"):
        return False
    brokers.expire(tx, before, settings.broker_lease)
    names = tx.values(
        "SELECT host FROM beats b WHERE broker IS NULL "
        "AND greatest(seen_at, excused_until) < %(before)s "
        "AND (SELECT state FROM hosts WHERE name = b.host) = 'healthy' "
        # A reboot for a profile's kernel arguments is no failure.
        "AND NOT EXISTS (SELECT FROM host_setups WHERE host = b.host AND state = 'asked' "
        "AND quiet_until > %(before)s)",
        before=before,
    )
    set_state(tx, names[:_BATCH], "suspect", "it has stopped sending heartbeats")
    return len(names) > _BATCH


def declare_lost(tx: Transaction, settings: Settings) -> None:
    if not tx.value(
        "SELECT brake != '' OR EXISTS (SELECT FROM hosts WHERE state = 'suspect') FROM listening"
    ):
        return
    if recovery.is_paused(tx) or not tx.try_lock("judge hosts"):
        return
    listening = tx.row("SELECT * FROM listening")
    silent = [
        failover.Silent(
            name,
            listening.until - max(seen, excused_until, listening.since),
            seen < listening.released_at,
        )
        for name, seen, excused_until in tx.tuples(
            f"SELECT h.name, {brokers.SEEN_AT}, b.excused_until FROM hosts h, LATERAL "
            "(SELECT * FROM beats WHERE host = h.name LIMIT 1) b "
            f"WHERE h.state = 'suspect' AND {_NOT_HANDED_OVER}"
        )
    ]
    lately_lost, this_minute = tx.tuples(
        "SELECT count(*) FILTER (WHERE state_since > %(lately)s AND NOT fenced), "
        "count(*) FILTER (WHERE state_since > %(now)s - 60) FROM hosts WHERE state = 'lost'",
        lately=max(tx.now - settings.lost_after, listening.released_at),
        now=tx.now,
    )[0]
    size = _fleet_size(tx, settings, vanished=max(lately_lost, this_minute) + len(silent))
    allowance = failover.lost_per_minute(size, settings.hosts_lost_per_minute) - this_minute
    verdict = failover.judge(
        silent,
        lately_lost=lately_lost,
        fleet=size,
        allowance=min(allowance, _BATCH),
        lost_after=settings.lost_after,
        brake_share=settings.brake_share,
        was_braking=bool(listening.brake),
    )
    # Read again under their locks, so that a host which is checking in right now is spared.
    lost = tx.values(
        "SELECT name FROM hosts WHERE name = ANY(%(names)s) AND state = 'suspect'",
        names=host_state.lock(tx, verdict.lost),
    )
    set_state(tx, lost, "lost", "it has been silent for too long")
    if verdict.restart_clocks:
        tx.execute("UPDATE listening SET since = until")
    if verdict.brake != listening.brake:
        tx.execute("UPDATE listening SET brake = %(brake)s", brake=verdict.brake)
        if not (verdict.brake and listening.brake):
            kind = "brake.on" if verdict.brake else "brake.off"
            tx.record(kind, verdict.brake or "the failover brake is off")


def _fleet_size(tx: Transaction, settings: Settings, vanished: int) -> int:
    """The hosts that have an agent, but for those that were lost or retired a while ago.

    It counts only up to the size at which neither the brake nor the rate limit holds back a host.
    """
    enough = int(vanished / min(settings.brake_share, failover.LOST_SHARE_PER_MINUTE)) + 1
    gone = tx.value(
        "SELECT count(*) FROM hosts h WHERE state IN ('lost', 'retired') "
        "AND state_since < %(lately)s AND (SELECT true FROM beats WHERE host = h.name)",
        lately=tx.now - settings.lost_after,
    )
    query = "SELECT count(*) FROM (SELECT FROM beats LIMIT %(most)s) counted"
    return int(tx.value(query, most=enough + gone) - gone)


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
    if host.state == "healthy" and host.kind != "inventory":
        seen_at = host_state.load(tx, [name])[name].seen_at
        raise Conflict(
            f"{name} counts as healthy: its last heartbeat was {tx.now - seen_at:.0f}s ago. Only a "
            "host that has fallen silent can be fenced; to empty this one, use `tw host drain`"
        )
    tx.execute("UPDATE hosts SET fenced = true WHERE name = %(name)s", name=name)
    set_state(tx, [name], "lost", "it was fenced")
    host_state.signal_jobs(tx, [name])
    host_state.signal_drain_owners(tx, [name])
    tx.record("host.fenced", f"fenced {name}", author=caller.name, host=name)
