"""Writes the changes that a planner has made to a job, and signals those whom they concern."""

import json
from operator import attrgetter

from ...planning.gate.changes import JobChanges
from ...planning.gate.state import JobState
from ...schemas import names
from ...schemas.tables import jobs as tables
from ..broker import host_state
from ..broker.reservations import StoredReservations
from ..db import Transaction, as_row, outbox
from ..directory import audiences
from . import clients, discovery, prerequisites, volume_work

JOB_CHANNEL = "opentwine_job"

# A rollout's workflow is told of a new state at once, and of mere progress at most this often.
_PROGRESS_INTERVAL = 5.0
# The names that private tasks have for a job depend on these fields.
_NAMED_BY = attrgetter("revision", "count", "gone")
# These tables are cleared when a deleted job's name is used again.
_HISTORY_TABLES = (
    "revisions",
    "rollouts",
    "attempts",
    "whole_requests",
    "pushed_values",
    "demand_slots",
    "autoscalers",
    "scaling_points",
    "cron_firings",
)


def save(tx: Transaction, changes: JobChanges, booked: StoredReservations | None = None) -> None:
    """With `booked`, the changes to placements have been booked there already."""
    before, after, name = changes.before, changes.after, changes.after.job.name
    name_is_reused = before.job.revision and after.job.created_at != before.job.created_at
    if name_is_reused:
        for table in _HISTORY_TABLES:
            tx.execute(f"DELETE FROM {table} WHERE job = %(job)s", job=name)
        before = JobState(before.now, before.job, {})
    if after.job != before.job:
        tx.write(tables.Job, [(before.job, after.job)])
    _save_revisions(tx, before, after)
    _save_rollouts(tx, before, after)
    tx.write(tables.Task, changes.tasks, job=name)
    tx.write(tables.Operation, changes.operations, job=name)
    tx.insert(tables.Attempt, [as_row(each) | {"job": name} for each in after.begun])
    _save_reloads(tx, after)
    save_placements(tx, changes, booked)
    if after.job.watches != before.job.watches:
        clients.register(tx, name, after.job.watches)
    if after.clients:
        clients.signal_if_changed(tx, name, after.clients)
    _save_cleanups(tx, changes)
    volume_work.save(tx, changes)
    tx.record_all(after.events)
    has_moved = changes.alters("place")
    # A task leaves discovery when its host is cleared for a drain, even if it goes on running.
    cleared = any(
        old and new and old.cleared_for != new.cleared_for for old, new in changes.placements
    )
    if cleared or has_moved or changes.alters("serving", "generation"):
        discovery.announce(tx, [name])
    if _NAMED_BY(after.job) != _NAMED_BY(before.job):
        discovery.announce_names(tx, {before.job.entitlement, after.job.entitlement})
    # One of the two entitlements may be private.
    has_new_owner = before.job.entitlement != after.job.entitlement
    if has_new_owner:
        discovery.announce(tx, [name])
    if has_moved or has_new_owner:
        audiences.signal(tx, audiences.REFERRERS, [name])
    if (
        changes.tasks
        or changes.operations
        or (after.job, after.rollout, after.queued) != (before.job, before.rollout, before.queued)
    ):
        tx.notify(JOB_CHANNEL, [name])
    if changes.concerns_followers:
        prerequisites.signal_followers(tx, name)


def _save_reloads(tx: Transaction, after: JobState) -> None:
    """An attempt's launch is made from its revision."""
    reloaded = {op.index for op in after.approved if op.kind == "reload"}
    tasks = [after.tasks[index] for index in sorted(reloaded) if index in after.tasks]
    rows = [{"index": t.index, "generation": t.generation, "revision": t.revision} for t in tasks]
    tx.update(tables.Attempt, [row | {"job": after.job.name} for row in rows])


def _save_revisions(tx: Transaction, before: JobState, after: JobState) -> None:
    name = after.job.name
    for number, revision in after.revisions.items():
        old = before.revisions.get(number)
        if old is None:
            tx.insert(
                tables.Revision,
                [as_row(revision) | {"job": name, "spec": revision.spec.to_apply()}],
            )
            continue
        if revision.renewed_by != old.renewed_by:
            tx.update(
                tables.Revision,
                [{"job": name, "number": number, "renewed_by": revision.renewed_by}],
            )
        if revision.image_digest != old.image_digest:
            tx.execute(
                "UPDATE revisions SET image_digest = %(digest)s, other_digests = %(others)s::jsonb "
                "WHERE job = %(job)s AND task_version = %(version)s AND image_digest IS NULL",
                digest=revision.image_digest,
                others=json.dumps(revision.other_digests),
                job=name,
                version=revision.task_version,
            )


def _save_rollouts(tx: Transaction, before: JobState, after: JobState) -> None:
    stored = {each.id: each for each in (before.rollout, before.queued) if each}
    progress = attrgetter("waiting", "count")
    for new in filter(None, (*after.replaced_rollouts, after.rollout, after.queued)):
        if (old := stored.get(new.id)) is None:
            tx.insert(tables.Rollout, [as_row(new) | {"job": after.job.name}])
            tx.signal(names.ROLLOUT, str(new.id), after=outbox.REDELIVERY)
            continue
        if new != old:
            tx.write(tables.Rollout, [(old, new)])
        if (new.state, new.promoted) != (old.state, old.promoted) or (
            new.is_open and after.job.paused != before.job.paused
        ):
            tx.signal(names.ROLLOUT, str(new.id))
        elif new.is_open and (new != old or progress(after.job) != progress(before.job)):
            tx.signal(names.ROLLOUT, str(new.id), after=_PROGRESS_INTERVAL)


def save_placements(
    tx: Transaction, changes: JobChanges, booked: StoredReservations | None
) -> None:
    after = changes.after
    if booked is None:
        booked = StoredReservations(tx)
        booked.give_back(changes.placements)
    tx.write(tables.Placement, changes.placements, job=after.job.name)
    booked.commit()
    touched = {each.host for pair in changes.placements + changes.cleanups for each in pair if each}
    touched |= {op.from_host for _, op in changes.operations if op and op.drain and op.from_host}
    host_state.report(tx, touched)
    concerned = [
        name
        for name in touched
        if name not in after.hosts or after.hosts[name].drains or not after.hosts[name].ready
    ]
    if concerned and host_state.signal_drain_owners(tx, concerned) and after.spec.type != "system":
        host_state.signal_system_jobs(tx)


def _save_cleanups(tx: Transaction, changes: JobChanges) -> None:
    name = changes.after.job.name
    tx.write(tables.PendingCleanup, changes.cleanups, job=name)
    added_or_done = [each for pair in changes.cleanups if None in pair for each in pair if each]
    host_state.refresh_closed(tx, {each.host for each in added_or_done if each.may_run})
    for done in (old for old, new in changes.cleanups if old and not new and old.may_run):
        tx.execute(
            "UPDATE attempts SET state = 'exited', healthy = false WHERE job = %(job)s AND "
            "index = %(index)s AND generation <= %(generation)s AND host = %(host)s",
            job=name,
            **as_row(done),
        )
