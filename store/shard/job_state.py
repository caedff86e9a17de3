"""Loads jobs for the planners. `job_changes.py` writes what they return."""

from collections.abc import Collection, Iterator
from typing import Any

from ...planning import hosts as host_rules
from ...planning import records as r
from ...planning.gate.state import JobState
from ...planning.maintenance.wave import Advice
from ..broker import host_state
from ..db import Transaction, columns
from ..directory import homes, shards
from . import clients, discovery, host_shares, volume_work
from .discovery import CURRENT_ATTEMPT
from .revisions import read_revisions

Slot = tuple[str, int]


def load(
    tx: Transaction,
    name: str,
    silent_after: float = float("inf"),
    *,
    revisions: Collection[int] = (),
    indexes: Collection[int] | None = None,
) -> JobState | None:
    """Locks the job until the transaction ends. `revisions` are loaded besides those in use."""
    if (job := lock(tx, name)) is None:
        return None
    shards.require_unfrozen(tx, job.entitlement)
    return load_locked(tx, job, silent_after, indexes, revisions, whole=indexes is None)


def lock(tx: Transaction, name: str) -> r.Job | None:
    """The first half of `load`. `load_locked` is the second."""
    return next(iter(_job_rows(tx, [name], lock=True)), None)


def lock_all(tx: Transaction, names: Collection[str]) -> None:
    """Waits for these jobs' rounds, and holds the next ones back."""
    if names:
        _job_rows(tx, names, lock=True)


def load_locked(
    tx: Transaction,
    job: r.Job,
    silent_after: float,
    indexes: Collection[int] | None = None,
    revisions: Collection[int] = (),
    *,
    whole: bool = True,
) -> JobState:
    """With `indexes`, it has no other slots. `whole` is as for `load_surroundings`."""
    slots = None if indexes is None else [(job.name, index) for index in indexes]
    (state,) = _states(tx, [job], silent_after, slots, revisions, whole=whole)
    state.clients = clients.clients_of(tx, job.name) if job.revision else {}
    return state


def read(tx: Transaction, jobs: Collection[str]) -> list[JobState]:
    """Like the other functions that only read, this one finds each job's store itself."""
    found = homes.of_jobs(tx, jobs)
    return [state for home, its in found for state in _read(home, its, None)]


def read_slots(tx: Transaction, slots: Collection[Slot]) -> list[JobState]:
    """The jobs of these slots, each with no other slot."""
    found = homes.of_jobs(tx, {job for job, _ in slots})
    return [state for home, its in found for state in _read(home, its, slots)]


def read_on(
    tx: Transaction, hosts: Collection[str], *, volumes_only: bool = False
) -> list[JobState]:
    """The jobs that have anything on these hosts, each with only the slots that do."""
    query = "SELECT job, index FROM {} WHERE host = ANY(%(hosts)s)"
    rest = " AND volume_id != 0" if volumes_only else " UNION " + query.format("cleanups")
    slots = {
        (job, index)
        for each in homes.on_hosts(tx, hosts)
        for job, index in each.tuples(query.format("placements") + rest, hosts=list(hosts))
    }
    return read_slots(tx, slots)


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
    return _read(tx, [name], [(name, index) for index in tx.values(query, job=name)])


def _read(tx: Transaction, jobs: Collection[str], slots: Collection[Slot] | None) -> list[JobState]:
    return _states(tx, _job_rows(tx, jobs), float("inf"), slots, (), whole=slots is None)


def _states(
    tx: Transaction,
    jobs: list[r.Job],
    silent_after: float,
    slots: Collection[Slot] | None,
    revisions: Collection[int],
    *,
    whole: bool,
) -> list[JobState]:
    states = [JobState(tx.now, job, {}) for job in jobs]
    if applied := {state.job.name: state for state in states if state.job.revision}:
        _load_slots(tx, applied, slots)
        _load_revisions(tx, applied, revisions)
        load_surroundings(tx, applied.values(), silent_after, whole=whole)
    return states


def _job_rows(tx: Transaction, jobs: Collection[str], *, lock: bool = False) -> list[r.Job]:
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


def load_surroundings(
    tx: Transaction, states: Collection[JobState], silent_after: float, *, whole: bool = True
) -> None:
    """Loads the pools and the hosts that the states name.

    With `whole`, also the jobs that they refer to, and every host that a system job could run on.
    """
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
    host_state.refresh_health(tx, hosts, silent_after)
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
