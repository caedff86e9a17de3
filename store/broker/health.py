"""Judges hosts by their heartbeats: healthy, then suspect, then lost."""

from collections.abc import Collection

from ...planning import failover
from ...schemas.access import Caller
from ...schemas.errors import Conflict
from ...schemas.settings import Settings
from ..db.database import Transaction
from ..recovery import holding
from ..shard import discovery
from . import hosts

# A host that has been handed over is expected to go quiet.
_NOT_HANDED_OVER = "NOT EXISTS (SELECT FROM holds WHERE host = h.name AND phase = 'handed_over')"
_EVENTS_PER_CHANGE = 100


def set_state(
    tx: Transaction, names: Collection[str], state: str, why: str, author: str = "opentwine"
) -> None:
    if not names:
        return
    hosts.lock_hosts(tx, names)
    changed = tx.values(
        "UPDATE hosts SET state = %(state)s, state_since = %(now)s, "
        "fenced = fenced AND %(state)s != 'healthy' "
        "WHERE name = ANY(%(names)s) AND state NOT IN (%(state)s, 'retired') RETURNING name",
        state=state,
        now=tx.now,
        names=list(names),
    )
    hosts.refresh_closed(tx, changed)
    hosts.wake_jobs_on(tx, changed)
    hosts.wake_system_jobs(tx)
    hosts.wake_holders(tx, changed)
    discovery.announce(
        tx, tx.values("SELECT DISTINCT job FROM placements WHERE host = ANY(%(n)s)", n=changed)
    )
    for name in changed[:_EVENTS_PER_CHANGE]:
        tx.record(f"host.{state}", f"{name} is {state}: {why}", author=author, host=name)
    if rest := len(changed[_EVENTS_PER_CHANGE:]):
        tx.record(f"host.{state}", f"{rest} more hosts are {state}: {why}", author=author)


def keep_listening(tx: Transaction, settings: Settings) -> None:
    """Each server calls this while it writes its heartbeats. A gap restarts every clock."""
    tx.skip_flush_to_disk()
    tx.execute(
        "UPDATE listening SET until = greatest(until, %(now)s), "
        "since = CASE WHEN %(now)s - until > %(gap)s THEN %(now)s ELSE since END",
        now=tx.now,
        gap=settings.suspect_after / 2,
    )


def find_suspects(tx: Transaction, settings: Settings) -> bool:
    """Checks one data center whose turn it is. False if it was nobody's."""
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
    if holding.is_paused(tx):
        return
    listening = tx.row("SELECT * FROM listening FOR UPDATE")
    # Locked before they are read, so that one which is checking in right now is not missed.
    hosts.lock_hosts(tx, suspects)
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
        fleet=_fleet_size(tx, settings, vanished=lately_lost + len(silent)),
        allowance=settings.hosts_lost_per_minute - this_minute,
        lost_after=settings.lost_after,
        brake_share=settings.brake_share,
    )
    if listening.brake and not verdict.brake and not all(each.released for each in silent):
        # Hosts are coming back. The stragglers get their full time again.
        tx.execute("UPDATE listening SET since = until")
        verdict = failover.Verdict(lost=[])
    set_state(tx, verdict.lost, "lost", "it has been silent for too long")
    if verdict.brake != listening.brake:
        tx.execute("UPDATE listening SET brake = %(brake)s", brake=verdict.brake)
        if not (verdict.brake and listening.brake):
            kind = "brake.on" if verdict.brake else "brake.off"
            tx.record(kind, verdict.brake or "the failover brake is off")


def _fleet_size(tx: Transaction, settings: Settings, vanished: int) -> int:
    """Counts no further than the size at which that many hosts cannot set off the brake."""
    return int(
        tx.value(
            "SELECT count(*) FROM (SELECT FROM beats b WHERE NOT (SELECT state_since < %(lately)s "
            "AND state IN ('lost', 'retired') FROM hosts WHERE name = b.host) LIMIT %(enough)s) f",
            lately=tx.now - settings.lost_after,
            enough=int(vanished / settings.brake_share) + 1,
        )
    )


def release_brake(tx: Transaction, caller: Caller) -> None:
    """The hosts that are silent now really are down: fail them over, within the rate limit."""
    caller.require_fleet_operator("release the failover brake")
    if not tx.execute("UPDATE listening SET released_at = %(now)s WHERE brake != ''", now=tx.now):
        raise Conflict("the failover brake is not on")
    tx.record("brake.released", "released the failover brake", author=caller.name)


def fence(tx: Transaction, caller: Caller, name: str) -> None:
    """An operator vouches that nothing runs on the host, so its tasks may start elsewhere."""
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
    hosts.wake_jobs_on(tx, [name])
    hosts.wake_holders(tx, [name])
    tx.record("host.fenced", f"fenced {name}", author=caller.name, host=name)
