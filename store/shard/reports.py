"""Writes what agents report of their attempts."""

from collections.abc import Collection, Sequence

from ...planning import hosts as rules
from ...planning.records import Attempt
from ...schemas import names
from ...schemas.messages.agent_api import AttemptReport, Heartbeat
from ...schemas.messages.host_steps import Leftover
from ...schemas.tables import jobs as tables
from ..db import Transaction, as_row, columns
from . import discovery
from .job_changes import JOB_CHANNEL


def apply(tx: Transaction, beats: Sequence[Heartbeat], own_jobs: Collection[str]) -> None:
    """Writes only the reports about `own_jobs`, since two stores have a job while it moves."""
    latest: dict[tuple[str, int, int, str], AttemptReport] = {}
    for beat in beats:
        for report in (each for each in beat.attempts if each.job in own_jobs):
            key = (report.job, report.index, report.generation, beat.host)
            if key not in latest or latest[key].serial < report.serial:
                latest[key] = report
    if not latest:
        return
    jobs, indexes, generations, _ = map(list, zip(*sorted(latest), strict=True))
    rows, health_changed = [], set()
    for job, entitlement, is_current, *fields in tx.tuples(
        f"""SELECT r.job, (SELECT entitlement FROM jobs WHERE name = r.job),
            (SELECT generation = r.generation FROM tasks WHERE (job, index) = (r.job, r.index)),
            {columns(Attempt, "a.")}
        FROM unnest(%(jobs)s::text[], %(indexes)s::int[], %(generations)s::bigint[])
            r(job, index, generation), LATERAL (SELECT * FROM attempts WHERE
            (job, index, generation) = (r.job, r.index, r.generation) FOR NO KEY UPDATE) a""",
        jobs=jobs,
        indexes=indexes,
        generations=generations,
    ):
        before = Attempt(*fields)
        found = latest.pop((job, before.index, before.generation, before.host), None)
        after = rules.after_report(before, found, tx.now) if found else before
        if after is before:
            continue
        rows.append(as_row(after) | {"job": job})
        if rules.is_notable_crash(before, after):
            message = f"task {after.index} on {after.host}: {after.reason}"
            tx.record("task.crashed", message, entitlement=entitlement, job=job, host=after.host)
        # A superseded attempt matters neither to the gate nor to discovery.
        if is_current and rules.concerns_the_gate(before, after):
            tx.signal_slot(names.JOB, job, after.index)
            health_changed |= {job} if after.healthy != before.healthy else set()
    tx.update(tables.Attempt, rows)
    discovery.announce(tx, health_changed)
    if rows:
        tx.notify(JOB_CHANNEL, {row["job"] for row in rows})


def close_forgotten(tx: Transaction, beats: Sequence[Heartbeat]) -> None:
    """For full heartbeats. An attempt that its host once reported and no longer knows has ended."""
    reported = {(b.host, a.job, a.index, a.generation) for b in beats for a in b.attempts}
    sent = {beat.host: beat.serial for beat in beats}
    rows = tx.tuples(
        "SELECT host, job, index, generation, serial FROM attempts "
        "WHERE host = ANY(%(names)s) AND state != 'exited' AND serial > 0",
        names=list(sent),
    )
    ended = {"state": "exited", "healthy": False, "parts": None}
    ended["reason"] = "its host has no record of it"
    forgotten = [
        {"job": job, "index": index, "generation": generation, "changed_at": tx.now, **ended}
        for host, job, index, generation, serial in rows
        if (host, job, index, generation) not in reported and serial < sent[host]
    ]
    tx.update(tables.Attempt, forgotten)
    jobs = {row["job"] for row in forgotten}
    discovery.announce(tx, jobs)
    tx.signal(names.JOB, jobs)


def cleanups_on(tx: Transaction, hosts: Sequence[str]) -> dict[str, list[Leftover]]:
    found: dict[str, list[Leftover]] = {}
    for row in tx.rows("SELECT * FROM cleanups WHERE host = ANY(%(hosts)s)", hosts=list(hosts)):
        found.setdefault(row.host, []).append(Leftover.model_validate(row._asdict()))
    return found
