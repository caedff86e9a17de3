"""Writes what agents report, many hosts to a transaction."""

from collections.abc import Sequence

from ..schemas.messages.agent_api import Heartbeat, HeartbeatReply
from ..store.broker import health
from ..store.db import Transaction
from ..store.shard import reports, restore, strays


def record_reports(
    tx: Transaction, beats: Sequence[Heartbeat], broker: str | None = None
) -> dict[tuple[str, str], HeartbeatReply]:
    """The reply for each enrolled agent, by its host and id. The caller sets the interval.

    A full heartbeat attaches its host to `broker`.
    """
    known = health.enrolled(tx, [beat.host for beat in beats])
    beats = [b for b in beats if b.host in known and known[b.host].agent_id == b.agent_id]
    full = list({beat.host: beat for beat in beats if beat.full}.values())
    if full:
        restore.notice_restore(tx)
        restore.notice_newer_commands(tx, full)
    reports.apply(tx, beats)
    cleanups = {}
    if full:
        reports.close_forgotten(tx, full)
        health.check_in(tx, full, known, broker)
        cleanups = reports.cleanups_on(tx, [beat.host for beat in full])
    strays.follow(tx, beats)
    checked_in = {beat.host for beat in full}
    replies = {
        beat.host: HeartbeatReply(
            interval=0,
            send_full=beat.host not in checked_in and known[beat.host].state != "healthy",
            tear_down=cleanups.get(beat.host, []),
        )
        for beat in beats
    }
    strays.add_commands(tx, replies)
    return {(beat.host, beat.agent_id): replies[beat.host] for beat in beats}
