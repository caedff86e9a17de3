"""Loads a job for the gate, and commits what the gate has made of it."""

import json
from collections.abc import Collection
from copy import copy
from dataclasses import replace
from functools import lru_cache

from ...planning.gate import records as r
from ...planning.gate.inputs import as_referenced
from ...planning.gate.state import JobState
from ...schemas.job import JobSpec
from ..broker import hosts
from ..db.database import Transaction
from ..gate.ledger import Ledger
from ..gate.tracking import Tracked, as_row, column_list
from . import discovery
from .discovery import CURRENT_ATTEMPT

JOB_CHANNEL = "opentwine_job"


@lru_cache(maxsize=512)
def _revision(number: int, spec: str, task_version: int) -> r.Revision:
    revision = r.Revision(number, JobSpec.model_validate(json.loads(spec)), task_version)
    revision.references, revision.shape  # noqa: B018 (computed once, for every copy)
    return revision


def load_revisions(tx: Transaction, job: str, numbers: Collection[int]) -> dict[int, r.Revision]:
    revisions = {}
    for number, spec, task_version, digest in tx.tuples(
        "SELECT number, spec::text, task_version, image_digest FROM revisions "
        "WHERE job = %(job)s AND number = ANY(%(numbers)s)",
        job=job,
        numbers=list(numbers),
    ):
        revisions[number] = copy(_revision(number, spec, task_version))
        revisions[number].image_digest = digest
    return revisions


def load_hosts(
    tx: Transaction,
    names: Collection[str],
    silent_after: float,
    also: str = "false",
    **more: object,
) -> dict[str, r.Host]:
    found = {}
    for row in tx.rows(
        "SELECT h.name, h.address, h.datacenter, h.power_domain, h.rack, h.type, h.labels, "
        "h.drivers, h.gpu_model, h.kind, h.state, h.fenced, h.ready, h.tenants, h.closed, "
        f"{hosts.USER} AS pool, "
        "coalesce((SELECT seen_at FROM beats WHERE host = h.name), 0) AS seen_at "
        f"FROM hosts h WHERE h.name = ANY(%(names)s) OR {also}",
        names=list(names),
        **more,
    ):
        agentless = row.kind == "inventory"
        overdue = not agentless and tx.now - row.seen_at > silent_after
        found[row.name] = r.Host(
            row.name,
            row.address,
            row.datacenter,
            row.power_domain,
            row.rack,
            hosts.matchable_labels(row.labels, row.type),
            row.drivers,
            row.gpu_model,
            agentless=agentless,
            user=row.pool,
            ready=row.ready,
            tenants=row.tenants,
            closed=row.closed,
            lost=row.state in ("lost", "retired"),
            fenced=row.fenced or row.state == "retired",
            silent=overdue or row.state != "healthy",
            seen_at=row.seen_at,
        )
    for host, *hold in tx.tuples(
        f"SELECT host, {column_list(r.Hold)} FROM holds "
        "WHERE host = ANY(%(names)s) AND phase != 'ended' ORDER BY id",
        names=list(found),
    ):
        found[host].holds.append(r.Hold(*hold))
    return found


class StoredJob:
    """A job's state, with its row locked until the transaction ends unless `lock` is off."""

    def __init__(
        self,
        tx: Transaction,
        name: str,
        silent_after: float,
        *,
        lock: bool = True,
        also_revisions: Collection[int] = (),
    ) -> None:
        self._tx, self._silent_after = tx, silent_after
        rollout_id, *columns = tx.tuples(
            f"SELECT rollout_id, {column_list(r.Job)} FROM jobs WHERE name = %(name)s"
            + (" FOR NO KEY UPDATE" if lock else ""),
            name=name,
        )[0]
        self._tasks = Tracked(r.Task, "tasks", ["index"], name)
        self._operations = Tracked(r.Operation, "operations", ["number"], name)
        self._placements = Tracked(r.Placement, "placements", ["index", "host"], name)
        self._leftovers = Tracked(r.Leftover, "leftovers", ["index", "generation", "host"], name)
        self.state = state = JobState(tx.now, r.Job(*columns), {})
        self._load_rows(rollout_id)
        self._load_surroundings(also_revisions)
        self._job = replace(state.job)
        self._rollout = replace(state.rollout) if state.rollout else None
        self._digests = {number: each.image_digest for number, each in state.revisions.items()}

    def _load_rows(self, rollout_id: int | None) -> None:
        tx, state = self._tx, self.state
        state.tasks = {t.index: t for t in sorted(self._tasks.load(tx), key=lambda t: t.index)}
        for op in sorted(self._operations.load(tx), key=lambda op: op.number):
            if op.outcome:
                state.ended.append(op)
            else:
                state.operations[op.index] = op
        state.placements = {(p.index, p.host): p for p in self._placements.load(tx)}
        state.leftovers = self._leftovers.load(tx)
        for row in tx.tuples(
            f"SELECT {column_list(r.Attempt, 'a.')} FROM tasks t, {CURRENT_ATTEMPT} "
            "WHERE t.job = %(job)s AND t.attached",
            job=state.job.name,
        ):
            state.attempts[row[0]] = r.Attempt(*row)
        for row in tx.tuples(
            f"SELECT {column_list(r.Rollout)} FROM rollouts WHERE id = %(id)s", id=rollout_id
        ):
            state.rollout = r.Rollout(*row)

    def _load_surroundings(self, also_revisions: Collection[int]) -> None:
        tx, state, job = self._tx, self.state, self.state.job
        numbers = {task.revision for task in state.tasks.values()}
        numbers |= {op.revision for op in state.operations.values()}
        numbers |= {job.revision, job.stable_revision or job.revision, *also_revisions}
        state.revisions = load_revisions(tx, job.name, numbers)
        if state.revisions:
            self.load_for_revisions()

    def load_for_revisions(self) -> None:
        """Loads the pools, hosts and other jobs that the state's revisions and rows name."""
        tx, state = self._tx, self.state
        state.pools = dict(
            tx.tuples(
                "SELECT name, pool FROM entitlements WHERE name = ANY(%(names)s)",
                names=list({each.spec.entitlement for each in state.revisions.values()}),
            )
        )
        names = {host for _, host in state.placements} | {each.host for each in state.leftovers}
        if state.spec.type == "system":
            self._load_system_hosts(names | {t.home for t in state.tasks.values() if t.home})
        else:
            state.hosts = load_hosts(tx, names, self._silent_after)
        others = {job for each in state.revisions.values() for job in each.references.jobs}
        for other, peers in discovery.peers_of(tx, others - {state.job.name}).items():
            if referenced := as_referenced(peers):
                state.referenced[other] = referenced

    def _load_system_hosts(self, names: set[str]) -> None:
        tx, state = self._tx, self.state
        theirs = "(h.owner = %(pool)s OR h.lent_to = %(pool)s)"
        also = "h.kind != 'inventory'" if state.spec.placement.whole_fleet else theirs
        pool = state.pools.get(state.spec.entitlement)
        state.hosts = load_hosts(tx, names, self._silent_after, also, pool=pool)
        drains = {name: hold for name, host in state.hosts.items() if (hold := host.drain)}
        for name in tx.values(
            "SELECT DISTINCT host FROM placements WHERE host = ANY(%(names)s) "
            "AND tenant AND (shape != '' AND cleared_for = '{}' "
            "OR volume_id != 0 AND host = ANY(%(wiped)s))",
            names=list(drains),
            wiped=[name for name, hold in drains.items() if hold.destroys_state],
        ):
            state.hosts[name].others_remain = True

    def save(self, ledger: Ledger | None = None) -> None:
        """With a `ledger`, the placements' changes have been booked in it already."""
        tx, state, job = self._tx, self.state, self.state.job
        tasks = self._tasks.changes(state.tasks.values())
        self._tasks.write(tx, tasks)
        operations = self._operations.changes([*state.operations.values(), *state.ended])
        self._operations.write(tx, operations)
        tx.insert("attempts", [{"job": job.name, **as_row(each)} for each in state.begun])
        self._save_placements(ledger)
        self._save_leftovers()
        if job != self._job:
            tx.update("jobs", ["name"], [as_row(job)])
        self._save_rollout()
        for event in state.events:
            tx.record(
                event.kind,
                event.message,
                entitlement=job.entitlement,
                job=job.name,
                data=event.data,
            )
        self._announce(tasks)
        if tasks or operations or job != self._job or state.rollout != self._rollout:
            tx.notify(JOB_CHANNEL, [job.name])

    def _save_placements(self, ledger: Ledger | None) -> None:
        tx, state = self._tx, self.state
        changes = self._placements.changes(state.placements.values())
        if ledger is None:
            ledger = Ledger(tx)
            ledger.book_all(changes)
        self._placements.write(tx, changes)
        ledger.commit()
        touched = {each.host for pair in changes for each in pair if each}
        if touched and hosts.wake_holders(tx, touched) and state.spec.type != "system":
            hosts.wake_system_jobs(tx)

    def _save_leftovers(self) -> None:
        tx = self._tx
        changes = self._leftovers.changes(self.state.leftovers)
        self._leftovers.write(tx, changes)
        closing = {
            each.host for pair in changes if None in pair for each in pair if each and each.may_run
        }
        hosts.refresh_closed(tx, closing)
        cleaned = [before for before, after in changes if before and not after and before.may_run]
        for leftover in cleaned:
            tx.execute(
                "UPDATE attempts SET state = 'exited', healthy = false WHERE job = %(job)s AND "
                "index = %(index)s AND generation <= %(generation)s AND host = %(host)s",
                job=self.state.job.name,
                **as_row(leftover),
            )

    def _save_rollout(self) -> None:
        tx, state = self._tx, self.state
        for number, revision in state.revisions.items():
            if revision.image_digest != self._digests[number]:
                tx.execute(
                    "UPDATE revisions SET image_digest = %(digest)s WHERE job = %(job)s "
                    "AND task_version = %(version)s AND image_digest IS NULL",
                    digest=revision.image_digest,
                    job=state.job.name,
                    version=revision.task_version,
                )
        if state.rollout and self._rollout and state.rollout != self._rollout:
            tx.update("rollouts", ["id"], [as_row(state.rollout)])
            if state.rollout.state != self._rollout.state:
                tx.wake("rollout", str(state.rollout.id))

    def _announce(self, tasks: list[tuple[r.Task | None, r.Task | None]]) -> None:
        tx, name = self._tx, self.state.job.name

        def differ(*fields: str) -> bool:
            return any(
                (getattr(before, field, None) or None) != (getattr(after, field, None) or None)
                for before, after in tasks
                for field in fields
            )

        if differ("serving", "generation"):
            discovery.announce(tx, [name])
        if differ("place"):
            referrers = tx.values(
                "SELECT name FROM jobs WHERE refers_to @> ARRAY[%(name)s] AND name != %(name)s",
                name=name,
            )
            tx.wake("job", referrers)
