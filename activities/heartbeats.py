"""Writes what agents report, many hosts to a transaction."""

from collections.abc import Sequence

from ..schemas.messages.agent_api import Heartbeat, HeartbeatReply
from ..store.broker import health, reported_events
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import job_state, reports, restore, strays
from . import exchange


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
    checked_in = {beat.host for beat in full}
    replies = {
        beat.host: HeartbeatReply(
            interval=0,
            send_full=beat.host not in checked_in and known[beat.host].state != "healthy",
        )
        for beat in beats
    }
    named = {each.job for beat in beats for each in (*beat.attempts, *beat.descriptions)}
    jobs = homes.stores_of(tx, named)
    # A full heartbeat also concerns a store by what it leaves out.
    stores = list(tx.each_store(sorted({*jobs, *homes.stores_on(tx, checked_in)})))
    own = {each.store: set(jobs.get(each.store, ())) for each in stores}
    returning = {a.job for b in full if known[b.host].state != "healthy" for a in b.attempts}
    for each in stores:
        # A round that ran during this check-in could move a task away without the reply saying so.
        # It could also see the host as healthy before it sees that the host's tasks have died.
        job_state.lock_all(each, returning & own[each.store])
        reports.apply(each, beats, own[each.store])
        if full:
            _follow_full_reports(each, full, replies)
    if full:
        health.check_in(tx, full, known, broker)
    for each in stores:
        strays.follow(each, beats, own[each.store])
        strays.add_commands(each, replies)
    homes.require_unchanged(tx, jobs)
    unconfirmed = {job for store in tx.group.missing for job in jobs.get(store, ())}
    for beat in full:
        replies[beat.host].unconfirmed = sorted({each.job for each in beat.attempts} & unconfirmed)
    for store in tx.group.missing:
        exchange.note_missed_reports(tx, store)
    reported_events.limit(tx)
    return {(beat.host, beat.agent_id): replies[beat.host] for beat in beats}


def _follow_full_reports(
    tx: Transaction, full: Sequence[Heartbeat], replies: dict[str, HeartbeatReply]
) -> None:
    reports.close_forgotten(tx, full)
    for host, leftovers in reports.cleanups_on(tx, [beat.host for beat in full]).items():
        replies[host].tear_down += leftovers
