"""The figures behind `/metrics`. No query reads every host, task or attempt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...schemas.access import SYSTEM, Caller
from ..db import Transaction
from ..directory.shards import ALIVE
from . import hosts
from .jobs import BACKUP_IS_FAILING, EXISTS, WAITING_SINCE, WAITS

# Past this, the number of hosts is PostgreSQL's own estimate.
_MOST_COUNTED = 50_000
_MOST_JOBS = 100
_PROBLEMS = {
    "jobs_in_crash_loop": ("job.crash_loop", "Jobs that have a task in a crash loop."),
    "jobs_held": ("job.held", "Jobs that have waited for TW_LONG_WAIT without progress."),
    "maintenances_blocked": ("maintenance.blocked", "Maintenances that cannot go on."),
}
_HOST_STATES = ("expected", "suspect", "lost", "retired")


@dataclass(frozen=True)
class Figure:
    """A counter if its name ends with `_total`, else a gauge."""

    name: str
    meaning: str
    # Each row has the labels' values, then the number.
    rows: list[tuple[object, ...]]
    labels: tuple[str, ...] = ()


def of_region(tx: Transaction) -> list[Figure]:
    """These name no team, job or host, so anyone may read them."""
    work = [_combined(parts) for parts in zip(*map(_work, tx.each_store()), strict=True)]
    up: list[tuple[object, ...]] = [
        (store, int(store not in tx.group.missing)) for store in tx.group.stores if store
    ]
    meaning = "1 if the shard's own database answers. If not, the figures leave out its jobs."
    return [*work, *_fleet(tx), *_shards(tx), Figure("shard_database_up", meaning, up, ("shard",))]


def _combined(parts: Sequence[Figure]) -> Figure:
    """One figure from each store's: the largest of a time, and the sum of a count."""
    numbers: dict[tuple[object, ...], list[Any]] = {}
    for row in (row for part in parts for row in part.rows):
        numbers.setdefault(row[:-1], []).append(row[-1])
    combine = max if parts[0].name.endswith("_seconds") else sum
    return replace(parts[0], rows=[(*labels, combine(each)) for labels, each in numbers.items()])


def _work(tx: Transaction) -> Iterator[Figure]:
    def query(name: str, meaning: str, sql: str, *labels: str) -> Figure:
        return Figure(name, meaning, tx.tuples(sql, now=tx.now), labels)

    yield query(
        "jobs",
        "Jobs that are not deleted.",
        f"SELECT type, count(*) FROM jobs j WHERE {EXISTS} GROUP BY type",
        "type",
    )
    yield query(
        "jobs_waiting",
        "Jobs that wait for something.",
        f"SELECT count(*) FROM jobs j WHERE {WAITS}",
    )
    yield query(
        "controllers_failing",
        "Waiting jobs whose controller is silent or failing.",
        f"SELECT count(*) FROM jobs j WHERE {WAITS} AND controller_fault != ''",
    )
    operations = tx.tuples(
        "SELECT cause, state, count(*), %(now)s - min(created_at) FROM operations "
        "WHERE outcome IS NULL GROUP BY cause, state",
        now=tx.now,
    )
    yield Figure(
        "operations", "Unfinished operations.", [row[:3] for row in operations], ("cause", "state")
    )
    yield Figure(
        "oldest_blocked_operation_age_seconds",
        "How long the oldest operation has waited for room, a budget, a controller or a person.",
        [(max((age for _, state, _, age in operations if state == "pending"), default=0),)],
    )
    yield query(
        "rollouts_under_way",
        "Rollouts that have not ended.",
        "SELECT count(*) FROM rollouts WHERE ended_at IS NULL",
    )
    yield query(
        "rollouts_failed",
        "Jobs whose latest rollout has failed, whether or not it was reverted automatically.",
        f"""SELECT count(*) FROM jobs j WHERE {EXISTS} AND j.goal = 'run' AND EXISTS (
            SELECT FROM rollouts WHERE job = j.name AND state IN ('failed', 'reverting')
                AND (id IN (j.rollout_id, j.queued_id) OR reverted_by = j.rollout_id))""",
    )
    yield query(
        "backups_failing",
        "Jobs that have a failed or overdue backup.",
        f"SELECT count(*) FROM jobs j WHERE {BACKUP_IS_FAILING}",
    )
    for name, (kind, meaning) in _PROBLEMS.items():
        yield query(name, meaning, f"SELECT count(*) FROM problems WHERE kind = '{kind}'")
    yield query(
        "notifications_waiting",
        "Notifications that their destination has not accepted yet.",
        "SELECT count(*) FROM deliveries WHERE due IS NOT NULL",
    )
    yield query(
        "workflows_failing",
        "Workflows whose step keeps raising an error.",
        "SELECT count(*) FROM outbox WHERE fault != ''",
    )
    yield query(
        "wake_delay_seconds",
        "How long the most overdue change has waited for a scheduler to take it up.",
        "SELECT greatest(%(now)s - min(due), 0) FROM outbox",
    )


def _fleet(tx: Transaction) -> Iterator[Figure]:
    total = tx.value("SELECT reltuples::bigint FROM pg_class WHERE oid = 'hosts'::regclass")
    if total < _MOST_COUNTED:
        total = tx.value("SELECT count(*) FROM hosts")
    states = dict.fromkeys(_HOST_STATES, 0) | hosts.not_healthy(tx)
    states["healthy"] = max(0, total - sum(states.values()))
    yield Figure("hosts", "Hosts, by their health.", [*states.items()], ("state",))
    drains = hosts.drain_counts(tx, SYSTEM)
    yield Figure("hosts_by_drain", "Hosts that are out of use.", [*drains.items()], ("drain",))
    yield Figure(
        "failover_brake",
        "1 while failover is held because many hosts fell silent together.",
        tx.tuples("SELECT (brake != '')::int FROM listening"),
    )


def _shards(tx: Transaction) -> Iterator[Figure]:
    rows = tx.tuples(
        """SELECT name, task_failures,
            (SELECT count(*) FROM schedulers WHERE shard = s.name AND seen_at > %(since)s),
            (SELECT count(*) FROM entitlements WHERE shard = s.name) FROM shards s""",
        since=tx.now - ALIVE,
    )
    columns = {
        "workflow_task_failures_total": "Workflow tasks that failed in the shard's processes.",
        "shard_processes": "The shard's scheduler processes that are alive.",
        "shard_entitlements": "Entitlements that the shard serves.",
    }
    for at, (name, meaning) in enumerate(columns.items(), 1):
        yield Figure(name, meaning, [(row[0], row[at]) for row in rows], ("shard",))


def of_teams(tx: Transaction, caller: Caller) -> list[Figure]:
    """Of the entitlements that the caller may read."""
    caller.require_reader()
    use = tx.tuples(
        "SELECT name, hosts_used, (spec -> 'quota' ->> 'hosts')::numeric, cpu_used / 1000.0, "
        "memory_used FROM entitlements WHERE name = coalesce(%(team)s, name)",
        team=caller.entitlement,
    )
    columns = {
        "entitlement_hosts": "Hosts that the entitlement holds.",
        "entitlement_quota_hosts": "Hosts that it may hold.",
        "entitlement_cpu_cores": "Cores that its tasks have reserved.",
        "entitlement_memory_bytes": "Memory that its tasks have reserved.",
    }
    figures = [
        Figure(name, text, [(r[0], r[at]) for r in use if r[at] is not None], ("entitlement",))
        for at, (name, text) in enumerate(columns.items(), 1)
    ]
    longest = (
        f"SELECT entitlement, name, %(now)s - {WAITING_SINCE} FROM jobs j WHERE {WAITS} "
        "AND entitlement = coalesce(%(team)s, entitlement) ORDER BY 3 DESC LIMIT %(most)s"
    )
    waiting = [
        row
        for each in tx.each_store()
        for row in each.tuples(longest, now=each.now, team=caller.entitlement, most=_MOST_JOBS)
    ]
    waiting = sorted(waiting, key=lambda row: -row[2])[:_MOST_JOBS]
    meaning = f"How long the job has waited, for the {_MOST_JOBS} that have waited longest."
    # Prometheus keeps the label `job` for itself.
    return [*figures, Figure("job_waiting_seconds", meaning, waiting, ("entitlement", "job_name"))]
