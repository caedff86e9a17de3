"""Loads jobs for the planners, and commits the changes that they return."""

import json
from collections.abc import Collection, Iterator
from copy import copy
from functools import lru_cache
from operator import attrgetter
from typing import Any

from ...planning import hosts as host_rules
from ...planning import records as r
from ...planning.gate.changes import JobChanges
from ...planning.gate.state import JobState
from ...planning.maintenance.wave import Advice
from ...schemas import names
from ...schemas.job import JobSpec
from ...schemas.tables import jobs as tables
from ..broker import host_state
from ..broker.reservations import StoredReservations
from ..db import Transaction, as_row, columns, outbox
from ..directory import audiences, homes, shards
from . import clients, discovery, host_shares, prerequisites, volume_work
from .discovery import CURRENT_ATTEMPT

JOB_CHANNEL = "opentwine_job"

Slot = tuple[str, int]

# Progress is signalled to a rollout's workflow at most this often. A new state is signalled at
# once.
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


def load(
    tx: Transaction,
    name: str,
    silent_after: float = float("inf"),
    *,
    revisions: Collection[int] = (),
    slots: Collection[Slot] | None = None,
) -> JobState | None:
    """Locks the job until the transaction ends. `revisions` are loaded besides those in use."""
    state = next(iter(_load(tx, [name], silent_after, slots, revisions, lock=True)), None)
    if state:
        shards.require_unfrozen(tx, state.job.entitlement)
    return state


def lock(tx: Transaction, name: str) -> r.Job | None:
    """The first half of `load`. `load_locked` is the second."""
    return next(iter(_job_rows(tx, [name], lock=True)), None)


def load_locked(
    tx: Transaction, job: r.Job, silent_after: float, indexes: Collection[int] | None = None
) -> JobState:
    """With `indexes`, it has no other slots."""
    state = JobState(tx.now, job, {})
    slots = None if indexes is None else [(job.name, index) for index in indexes]
    _load_slots(tx, {job.name: state}, slots)
    _load_revisions(tx, {job.name: state}, ())
    load_surroundings(tx, [state], silent_after)
    state.clients = clients.clients_of(tx, job.name)
    return state


def read(
    tx: Transaction, jobs: Collection[str], silent_after: float = float("inf")
) -> list[JobState]:
    """Like the other functions that only read, this one finds each job's store itself."""
    found = homes.of_jobs(tx, jobs)
    return [state for home, its in found for state in _load(home, its, silent_after, None)]


def read_slots(
    tx: Transaction, slots: Collection[Slot], silent_after: float = float("inf")
) -> list[JobState]:
    """The jobs of these slots, each with no other slot."""
    found = homes.of_jobs(tx, {job for job, _ in slots})
    return [state for home, its in found for state in _load(home, its, silent_after, slots)]


def read_on(
    tx: Transaction,
    hosts: Collection[str],
    silent_after: float = float("inf"),
    *,
    volumes_only: bool = False,
) -> list[JobState]:
    """The jobs that have anything on these hosts, each with only the slots that do."""
    query = "SELECT job, index FROM {} WHERE host = ANY(%(hosts)s)"
    rest = " AND volume_id != 0" if volumes_only else " UNION " + query.format("cleanups")
    slots = {
        (job, index)
        for each in homes.on_hosts(tx, hosts)
        for job, index in each.tuples(query.format("placements") + rest, hosts=list(hosts))
    }
    return read_slots(tx, slots, silent_after)


def advice_on(tx: Transaction, hosts: Collection[str]) -> dict[str, list[Advice]]:
    """For each host, the latest answers of its jobs' controllers."""
    found: dict[str, list[Advice]] = {}
    for each in homes.on_hosts(tx, hosts):
        for host, *advice in each.tuples(
            """SELECT p.host, j.name,
                bool_or(coalesce(j.offer -> 'last' @> to_jsonb(p.index), false)),
                coalesce((j.offer ->> 'answered_drain')::bigint, 0)
            FROM placements p JOIN tasks t USING (job, index, host) JOIN jobs j ON j.name = p.job
            WHERE p.host = ANY(%(hosts)s) AND t.serving AND j.offer ? 'at'
            GROUP BY p.host, j.name ORDER BY j.name""",
            hosts=list(hosts),
        ):
            found.setdefault(host, []).append(Advice(*advice))
    return found


def read_volumes(tx: Transaction, name: str) -> list[JobState]:
    """The job, if there is one, with just enough slots to show whether it has volumes."""
    tx = homes.of_job(tx, name)
    query = "SELECT index FROM placements WHERE job = %(job)s AND volume_id != 0 LIMIT 1"
    return _load(tx, [name], float("inf"), [(name, index) for index in tx.values(query, job=name)])


def _load(
    tx: Transaction,
    jobs: Collection[str],
    silent_after: float,
    slots: Collection[Slot] | None,
    revisions: Collection[int] = (),
    *,
    lock: bool = False,
) -> list[JobState]:
    if not jobs:
        return []
    states = {job.name: JobState(tx.now, job, {}) for job in _job_rows(tx, jobs, lock=lock)}
    applied = {name: state for name, state in states.items() if state.job.revision}
    if applied:
        _load_slots(tx, applied, slots)
        _load_revisions(tx, applied, revisions)
        load_surroundings(tx, applied.values(), silent_after, whole=slots is None)
    for name in applied if lock else ():
        applied[name].clients = clients.clients_of(tx, name)
    return list(states.values())


def _job_rows(tx: Transaction, jobs: Collection[str], *, lock: bool) -> list[r.Job]:
    query = f"SELECT {columns(r.Job)} FROM jobs WHERE name = ANY(%(jobs)s) ORDER BY name"
    return [r.Job(*row) for row in tx.tuples(query + " FOR NO KEY UPDATE" * lock, jobs=list(jobs))]


def _load_slots(
    tx: Transaction, states: dict[str, JobState], slots: Collection[Slot] | None
) -> None:
    where = "t.job = ANY(%(jobs)s)"
    parameters: dict[str, Any] = {"jobs": list(states)}
    if slots is not None and len(states) == 1:
        where += " AND t.index = ANY(%(at)s::int[])"
        parameters["at"] = [index for job, index in slots if job in states]
    elif slots is not None:
        where += " AND (t.job, t.index) IN (SELECT * FROM unnest(%(of)s::text[], %(at)s::int[]))"
        parameters |= {"of": [job for job, _ in slots], "at": [index for _, index in slots]}

    def select(record: type, source: str, alias: str = "t.") -> Iterator[tuple[JobState, Any]]:
        query = f"SELECT t.job, {columns(record, alias)} FROM {source.format(where)}"
        return ((states[row[0]], record(*row[1:])) for row in tx.tuples(query, **parameters))

    for state, task in select(r.Task, "tasks t WHERE {} ORDER BY t.job, t.index"):
        state.tasks[task.index] = task
    operations = select(r.Operation, "operations t WHERE {}")
    for state, op in sorted(operations, key=lambda found: found[1].number):
        if op.outcome:
            state.ended.append(op)
        else:
            state.operations[op.index] = op
    for state, placement in select(r.Placement, "placements t WHERE {}"):
        state.placements[placement.index, placement.host] = placement
    for state, cleanup in select(r.PendingCleanup, "cleanups t WHERE {}"):
        state.cleanups.append(cleanup)
    for state, work in select(r.VolumeWork, f"volume_work t WHERE {{}} AND {volume_work.CURRENT}"):
        state.volume_work.append(work)
    attached = f"tasks t, {CURRENT_ATTEMPT} WHERE t.attached AND {{}}"
    for state, attempt in select(r.Attempt, attached, "a."):
        state.attempts[attempt.index] = attempt
    query = f"SELECT job, {columns(r.Rollout)} FROM rollouts WHERE id = ANY(%(ids)s::bigint[])"
    ids = [each for s in states.values() for each in (s.job.rollout_id, s.job.queued_id)]
    for job, *fields in tx.tuples(query, ids=ids):
        state, rollout = states[job], r.Rollout(*fields)
        if rollout.id == state.job.queued_id:
            state.queued = rollout
        else:
            state.rollout = rollout


def _load_revisions(tx: Transaction, states: dict[str, JobState], also: Collection[int]) -> None:
    wanted: list[Slot] = []
    for name, state in states.items():
        job, rollout = state.job, state.rollout
        numbers = {job.revision, job.stable_revision, rollout and rollout.fallback_revision, *also}
        numbers.add(state.queued and state.queued.revision)
        numbers |= {task.revision for task in state.tasks.values()}
        numbers |= {op.revision for op in state.operations.values()}
        wanted += [(name, number) for number in numbers if number]
    while wanted:
        found = read_revisions(tx, wanted)
        for name, revision in found:
            states[name].revisions[revision.number] = revision
        renewed = {(job, each.renewed_by) for job, each in found if each.renewed_by}
        wanted = [(job, number) for job, number in renewed if number not in states[job].revisions]


def read_revisions(tx: Transaction, wanted: Collection[Slot]) -> list[tuple[str, r.Revision]]:
    """By job and number."""
    found = []
    for row in tx.rows(
        "SELECT job, number, spec::text, task_version, image_digest, other_digests, "
        "secret_versions, renewed_by, author, note "
        "FROM unnest(%(jobs)s::text[], %(numbers)s::bigint[]) wanted(job, number) "
        "JOIN revisions USING (job, number) WHERE job = ANY(%(jobs)s)",
        jobs=[job for job, _ in wanted],
        numbers=[number for _, number in wanted],
    ):
        revision = copy(_parsed(row.spec))
        vars(revision).update(row._asdict(), spec=revision.spec)
        found.append((vars(revision).pop("job"), revision))
    return found


@lru_cache(maxsize=512)
def _parsed(spec: str) -> r.Revision:
    revision = r.Revision(0, JobSpec.model_validate(json.loads(spec)), 0)
    revision.references, revision.shape, revision.features  # noqa: B018 (computed once, for every copy)
    revision.restart_references, revision.reload_references, revision.reloads  # noqa: B018
    return revision


def load_surroundings(
    tx: Transaction, states: Collection[JobState], silent_after: float, *, whole: bool = True
) -> None:
    """Loads the pools, the hosts and the other jobs that the states name."""
    revisions = [each for state in states for each in state.revisions.values()]
    entitlements = tx.rows(
        "SELECT e.name, e.pool, coalesce(p.spec -> 'require', '{}') AS required "
        "FROM entitlements e JOIN entitlements p ON p.name = e.pool WHERE e.name = ANY(%(names)s)",
        names=list({each.spec.entitlement for each in revisions}),
    )
    pools = {each.name: each.pool for each in entitlements}
    required = {each.name: each.required for each in entitlements}
    wanted = [_hosts_of(tx, state, pools, whole=whole) for state in states]
    hosts = host_state.load(tx, set[str]().union(*wanted), silent_after)
    for name, placed in _placed_on(tx, [h for h in hosts.values() if h.over_committed]).items():
        hosts[name].excess = host_rules.excess(hosts[name], placed)
    others = discovery.other_jobs(tx, [each.references for each in revisions if whole])
    for state, own in zip(states, wanted, strict=True):
        state.pools, state.required = pools, required
        seen = others.seen_by(state.job.entitlement)
        state.referenced, state.healthy, state.hidden = seen.jobs, seen.healthy, seen.hidden
        state.hosts = {name: hosts[name] for name in sorted(own)}
        if whole and state.spec.type == "system":
            _set_others_remain(tx, state)


def _hosts_of(tx: Transaction, state: JobState, pools: dict[str, str], *, whole: bool) -> set[str]:
    found = {host for _, host in state.placements} | {each.host for each in state.cleanups}
    found |= {host for w in state.open_work() for host in (w.host, w.to_host) if host}
    if state.spec.type == "system":
        found |= {task.home for task in state.tasks.values() if task.home}
        pool = None if state.spec.placement.whole_fleet else pools.get(state.spec.entitlement, "")
        found.update(host_state.of_pool(tx, pool) if whole else ())
    return found


def _set_others_remain(tx: Transaction, state: JobState) -> None:
    draining = [host for host in state.hosts.values() if host.active_drain]
    for name, placed in _placed_on(tx, draining).items():
        host = state.hosts[name]
        host.others_remain = host_rules.others_remain(placed.values(), host.active_drain)
    for name, others in host_shares.stored(tx, [host.name for host in draining]).items():
        state.hosts[name].others_remain |= any(each.tenants_remain for each in others.values())


def _placed_on(tx: Transaction, hosts: list[r.Host]) -> dict[str, dict[Slot, r.Placement]]:
    """Every job's placements on these hosts."""
    placed: dict[str, dict[Slot, r.Placement]] = {host.name: {} for host in hosts}
    query = f"SELECT job, {columns(r.Placement)} FROM placements WHERE host = ANY(%(hosts)s)"
    for job, *fields in tx.tuples(query, hosts=list(placed)) if placed else ():
        placement = r.Placement(*fields)
        placed[placement.host][job, placement.index] = placement
    return placed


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
