"""Strays are running attempts that the database does not know. An operator decides on each."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ...schemas import names
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.messages.agent_api import MOST_DESCRIPTIONS, AttemptName, Heartbeat, HeartbeatReply
from ...schemas.messages.host_steps import Leftover
from ...schemas.tables.recovery import Stray
from ...schemas.views.recovery import Decided, StrayChoice
from ..broker import host_state
from ..db import Transaction
from ..directory import recovery
from . import discovery

# These keep a stolen host token from filling the database. No valid spec is this large.
MOST_PER_HOST, _MOST_DESCRIPTION_BYTES = 1000, 1024**2

KEY = ["job", "index", "generation", "host"]
_FIGURES = ["state", "serial", "healthy", "pid", "restarts"]
_UNKNOWN = """SELECT r.job, r.index, r.generation, r.host
    FROM json_to_recordset(%(reports)s::json) r(job text, index int, generation bigint, host text)
    WHERE (SELECT true FROM attempts a
        WHERE (a.job, a.index, a.generation) = (r.job, r.index, r.generation)) IS NULL
    AND (SELECT true FROM cleanups l WHERE (l.job, l.index, l.host) = (r.job, r.index, r.host)
        AND l.generation >= r.generation LIMIT 1) IS NULL"""

Key = tuple[str, int, int, str]


_SUPERSEDED = """EXISTS (SELECT FROM strays newer WHERE (newer.job, newer.index) = (s.job, s.index)
        AND newer.generation > s.generation AND NOT newer.doomed)
    OR EXISTS (SELECT FROM tasks t WHERE (t.job, t.index) = (s.job, s.index)
        AND t.generation > s.generation)"""
# Why the stray `s` cannot be adopted. Empty if it can.
OBSTACLE = f"""CASE WHEN s.doomed THEN 'is being stopped'
    WHEN {_SUPERSEDED} THEN 'has a newer attempt in its slot, so it can only be stopped'
    WHEN s.description IS NULL THEN 'has not been described by its agent' ELSE '' END"""


def key_of(row: Any) -> Key:
    return (row.job, row.index, row.generation, row.host)


def follow(tx: Transaction, beats: Sequence[Heartbeat], own_jobs: Collection[str]) -> None:
    """Adds, updates and removes these hosts' strays according to their heartbeats.

    Of the jobs that the heartbeats name, `own_jobs` belong to this store. It may have a copy of
    another, which is being moved, and leaves that one's strays as they are.
    """
    others = {r.job for beat in beats for r in beat.attempts}.difference(own_jobs)
    reports = {
        (r.job, r.index, r.generation, beat.host): r
        for beat in sorted(beats, key=lambda beat: beat.serial)
        for r in beat.attempts
        if r.index >= 0 and r.job in own_jobs
    }
    live = [dict(zip(KEY, key, strict=True)) for key, r in reports.items() if r.state != "exited"]
    unknown = set(tx.tuples(_UNKNOWN, reports=json.dumps(live))) if live else set()
    recorded = {
        key_of(row): row.serial
        for row in tx.rows(
            "SELECT job, index, generation, host, serial FROM strays WHERE host = ANY(%(names)s) "
            "AND job NOT IN (SELECT name FROM jobs WHERE name = ANY(%(others)s))",
            names=[beat.host for beat in beats],
            others=list(others),
        )
    }
    if not unknown and not recorded:
        return
    unknown -= _beyond_limit(unknown - recorded.keys(), recorded)
    full = {beat.host: beat.serial for beat in beats if beat.full}
    gone = [
        key
        for key, serial in recorded.items()
        if key not in unknown and (key in reports or serial < full.get(key[3], 0))
    ]
    changed = sorted(key for key in unknown if reports[key].serial > recorded.get(key, -1))
    rows = [
        dict(zip(KEY, key, strict=True)) | reports[key].model_dump(include=set(_FIGURES))
        for key in changed
    ]
    tx.upsert(Stray, rows)
    found = [key for key in changed if key not in recorded]
    _report_found(tx, found)
    if recovery.is_paused(tx.region):
        tx.update(Stray, [dict(zip(KEY, k, strict=True), after_restore=True) for k in unknown])
    _keep_descriptions(tx, beats)
    remove(tx, gone)
    for job, index, _, host in gone:
        tx.record("stray.gone", f"the stray task {index} on {host} is gone", job=job, host=host)
    discovery.announce(tx, {key[0] for key in changed} | {key[0] for key in recorded})


def _beyond_limit(new: set[Key], recorded: Collection[Key]) -> set[Key]:
    counts, beyond = Counter(key[3] for key in recorded), set()
    for key in sorted(new):
        counts[key[3]] += 1
        if counts[key[3]] > MOST_PER_HOST:
            beyond.add(key)
    return beyond


def _report_found(tx: Transaction, found: list[Key]) -> None:
    if tx.region.value("SELECT certain FROM recoveries WHERE open"):
        tx.update(Stray, [dict(zip(KEY, key, strict=True), trusted=True) for key in found])
    for (job, host), count in Counter((key[0], key[3]) for key in found).items():
        tasks = "a task" if count == 1 else f"{count} tasks"
        tx.record(
            "stray.found",
            f"{host} runs {tasks} of job {job} that the database has no record of",
            entitlement=tx.value("SELECT entitlement FROM jobs WHERE name = %(job)s", job=job),
            job=job,
            host=host,
        )
    _refresh(tx, found)


def _keep_descriptions(tx: Transaction, beats: Sequence[Heartbeat]) -> None:
    rows = [
        each.model_dump(include={"job", "index", "generation", "ports"})
        | {
            "host": beat.host,
            "entitlement": each.spec.entitlement,
            "description": text,
        }
        for beat in beats
        for each in beat.descriptions
        if len(text := each.model_dump_json(exclude_none=True)) <= _MOST_DESCRIPTION_BYTES
    ]
    tx.update(Stray, rows)


def remove(tx: Transaction, keys: Sequence[Key]) -> None:
    tx.delete(Stray, [dict(zip(KEY, key, strict=True)) for key in keys])
    _refresh(tx, keys)


def move(source: Transaction, target: Transaction, job: str) -> None:
    """The job is being created in another store, where its strays must go on blocking it."""
    rows = source.select(Stray, "SELECT * FROM strays WHERE job = %(job)s", job=job)
    target.upsert(Stray, rows)
    source.delete(Stray, rows)
    for each in (source, target):
        host_state.report(each, {row.host for row in rows})


def _refresh(tx: Transaction, keys: Sequence[Key]) -> None:
    if keys:
        host_state.refresh_closed(tx, {key[3] for key in keys})
        host_state.report(tx, {key[3] for key in keys})
        concerned = tx.values(
            "SELECT name FROM jobs WHERE name = ANY(%(jobs)s) OR refers_to && %(jobs)s",
            jobs=list({key[0] for key in keys}),
        )
        tx.signal(names.JOB, concerned)
        host_state.signal_drain_owners(tx, {key[3] for key in keys})


def forget_fenced(tx: Transaction) -> None:
    """Removes the strays of fenced and retired hosts, on which nothing can be running."""
    rows = tx.rows(
        # With a join, PostgreSQL would read every host, and this query runs every second.
        "SELECT * FROM strays s "
        "WHERE (SELECT fenced OR state = 'retired' FROM hosts WHERE name = s.host)"
    )
    remove(tx, [key_of(row) for row in rows])


def add_commands(tx: Transaction, replies: dict[str, HeartbeatReply]) -> None:
    """Asks each host to describe its strays, and to stop those that an operator chose to stop."""
    for row in tx.rows(
        "SELECT job, index, generation, host, doomed FROM strays "
        "WHERE host = ANY(%(names)s) AND (doomed OR description IS NULL) ORDER BY found_at",
        names=list(replies),
    ):
        reply = replies[row.host]
        if row.doomed:
            reply.tear_down.append(Leftover.model_validate(row._asdict()))
        elif len(reply.describe) < MOST_DESCRIPTIONS:
            reply.describe.append(AttemptName.model_validate(row._asdict()))


def chosen(tx: Transaction, choice: StrayChoice) -> list[Any]:
    """Locks the undecided strays that match, oldest attempt first."""
    query = f"""SELECT *, {OBSTACLE} AS obstacle, %(store)s::text AS store FROM strays s
        WHERE NOT doomed AND job = coalesce(%(job)s, job)
            AND index = coalesce(%(task)s, index) AND host = coalesce(%(host)s, host)
        ORDER BY generation, job, index, host FOR UPDATE"""
    wanted = choice.model_dump(exclude={"all"})
    rows = [row for each in tx.each_store() for row in each.rows(query, store=each.store, **wanted)]
    if not rows:
        raise NotFound("no such stray waits for a decision; see `tw stray list`")
    return rows


def indexes_of(tx: Transaction, job: str) -> list[int]:
    return tx.values("SELECT index FROM strays WHERE job = %(job)s", job=job)


def decided(tx: Transaction, count: int) -> Decided:
    query = "SELECT count(*) FROM strays WHERE NOT doomed"
    return Decided(strays=count, undecided=sum(each.value(query) for each in tx.each_store()))


def stop(tx: Transaction, caller: Caller, choice: StrayChoice) -> Decided:
    """Stops them gracefully, without asking a budget or a controller. Their volumes stay."""
    caller.require_fleet_operator("stop strays")
    rows = chosen(tx, choice)
    recovery.ask_for_full_heartbeats(tx, {row.host for row in rows})
    discovery.announce(tx, {row.job for row in rows})
    for row in rows:
        tx.at(row.store).update(Stray, [dict(zip(KEY, key_of(row), strict=True), doomed=True)])
        tx.record(
            "stray.stopped",
            f"asked {row.host} to stop the stray task {row.index}",
            author=caller.name,
            entitlement=row.entitlement,
            job=row.job,
            host=row.host,
        )
    return decided(tx, len(rows))
