"""Makes strays their jobs' tasks, just as they run."""

from typing import Any

from ...formats.documents import parse_job
from ...planning.accounts import DoesNotFit
from ...planning.gate import adoption
from ...planning.gate import records as r
from ...schemas.access import Caller
from ...schemas.errors import Conflict
from ...schemas.job import JobSpec
from ...schemas.messages.agent_api import Description
from ...schemas.references import references
from ...schemas.tables.jobs import Job, Revision, Rollout
from ...schemas.views.recovery import Decided, StrayChoice
from .. import admission, rollouts
from ..db.database import Transaction
from ..gate.ledger import Ledger
from ..shard.job_state import StoredJob, load_hosts, load_revisions
from ..shard.jobs import commit_change, require_revision
from . import holding, strays

_SUPERSEDED = """EXISTS (SELECT FROM strays newer WHERE (newer.job, newer.index) = (s.job, s.index)
        AND newer.generation > s.generation AND NOT newer.doomed)
    OR EXISTS (SELECT FROM tasks t WHERE (t.job, t.index) = (s.job, s.index)
        AND t.generation > s.generation)"""
# Why the stray `s` cannot be adopted. Empty if it can.
OBSTACLE = f"""CASE WHEN s.doomed THEN 'is being stopped'
    WHEN {_SUPERSEDED} THEN 'has a newer attempt in its slot, so it can only be stopped'
    WHEN s.description IS NULL THEN 'has not been described by its agent' ELSE '' END"""


def adopt(tx: Transaction, caller: Caller, choice: StrayChoice, silent_after: float) -> Decided:
    """All that are chosen and can be adopted, or none: they may have taken each other's places."""
    caller.require_fleet_operator("adopt strays")
    by_job: dict[str, list[Any]] = {}
    for row in _adoptable(tx, strays.chosen(tx, choice)):
        by_job.setdefault(row.job, []).append(row)
    jobs = [_Adoption(tx, caller, by_job[name], silent_after) for name in sorted(by_job)]
    ledger = Ledger(tx)
    ledger.lock_entitlements({name for job in jobs for name in job.state.pools})
    ledger.lock_hosts({name for job in jobs for name in job.state.hosts}, ports=True)
    for job in jobs:
        job.release_old_places(ledger)
    for job in jobs:
        job.take_places(ledger)
    for job in jobs:
        job.save(ledger)
    adopted = [strays.key_of(row) for rows in by_job.values() for row in rows]
    strays.remove(tx, adopted)
    # A report that arrived while this transaction ran has reached neither table.
    holding.ask_for_full_heartbeats(tx, {key[3] for key in adopted})
    return strays.decided(tx, len(adopted))


def _adoptable(tx: Transaction, rows: list[Any]) -> list[Any]:
    obstacles = {
        strays.key_of(row): row.obstacle
        for row in tx.rows(
            f"SELECT job, index, generation, host, {OBSTACLE} AS obstacle FROM strays s"
        )
    }
    possible = [row for row in rows if not obstacles[strays.key_of(row)]]
    if not possible:
        raise Conflict(f"{_named(rows[0])} {obstacles[strays.key_of(rows[0])]}")
    return possible


def _named(row: Any) -> str:
    return f"task {row.index} of job {row.job} on {row.host}"


class _Adoption:
    """One job's part. Its strays come oldest first."""

    def __init__(self, tx: Transaction, caller: Caller, rows: list[Any], silent: float) -> None:
        self._tx, self._caller, self._rows = tx, caller, rows
        self._told = [Description.model_validate_json(row.description) for row in rows]
        self._numbers = self._record_revisions()
        self._stored = StoredJob(tx, rows[0].job, silent, also_revisions=self._numbers)
        self.state = self._stored.state
        self.state.hosts |= load_hosts(tx, {row.host for row in rows}, silent)

    def _record_revisions(self) -> list[int]:
        """The revision of each stray. The job's becomes that of its latest attempt."""
        tx, name = self._tx, self._rows[0].job
        first = {"name": name, "entitlement": self._told[0].spec.entitlement}
        tx.insert("jobs", [first], "ON CONFLICT DO NOTHING")
        job = tx.get(Job, name, lock=True)
        assert job is not None
        applied = self._applied_since_the_restore(job)
        if applied is None:
            rollouts.supersede(tx, job, "newer tasks were found running, and adopted")
        found: dict[str, Revision] = {}
        revisions = []
        for told in self._told:
            key = f"{told.image_digest}{told.spec.model_dump_json()}"
            found[key] = found.get(key) or self._revision_of(job, told)
            revisions.append(found[key])
        latest = tx.row(
            "SELECT revision, generation FROM tasks WHERE job = %(job)s "
            "ORDER BY generation DESC LIMIT 1",
            job=name,
        )
        wanted = revisions[-1]
        if latest and latest.generation > self._rows[-1].generation:
            wanted = require_revision(tx, name, latest.revision)
        self._make_current(job, applied or wanted)
        if applied is None:
            job.stable_revision = job.revision
        count = len(self._rows)
        what = "a stray task" if count == 1 else f"{count} stray tasks"
        commit_change(tx, job, self._caller.name, "stray.adopted", f"adopted {what}")
        return [revision.number for revision in revisions]

    def _applied_since_the_restore(self, job: Job) -> Revision | None:
        rollout = self._tx.get(Rollout, job.rollout_id) if job.rollout_id else None
        since = self._tx.value("SELECT max(began_at) FROM recoveries") or self._rows[0].found_at
        if rollout is None or rollout.ended_at or rollout.started_at < since:
            return None
        return require_revision(self._tx, job.name, job.revision)

    def _revision_of(self, job: Job, told: Description) -> Revision:
        tx = self._tx
        numbers = tx.values("SELECT number FROM revisions WHERE job = %(job)s", job=job.name)
        for number, known in sorted(load_revisions(tx, job.name, numbers).items(), reverse=True):
            same_image = known.image_digest in (None, told.image_digest)
            if same_image and known.spec.task_part() == told.spec.task_part():
                revision = require_revision(tx, job.name, number)
                revision.image_digest = told.image_digest
                return tx.save(revision)
        # The job's own fields, such as its controller, are those of when the task was started.
        fields = told.spec.document() | told.job_fields | {"name": job.name}
        spec = parse_job({key: value for key, value in fields.items() if value is not None})
        admission.admit(tx, self._caller, spec, None)
        revision = self._add_revision(job, spec, admission.secret_versions(tx, spec), None)
        revision.image_digest = told.image_digest
        return tx.save(revision)

    def _add_revision(
        self, job: Job, spec: JobSpec, secrets: dict[str, int], twin: Revision | None
    ) -> Revision:
        job.revision += 1
        return self._tx.save(
            Revision(
                job=job.name,
                number=job.revision,
                spec=spec.document(),
                task_version=twin.task_version if twin else job.revision,
                image_digest=twin.image_digest if twin else None,
                secret_versions=secrets,
                author=self._caller.name,
                note="adopted from running tasks",
            )
        )

    def _make_current(self, job: Job, wanted: Revision) -> None:
        present = require_revision(self._tx, job.name, job.revision)
        if present.task_version != wanted.task_version:
            spec = JobSpec.model_validate(wanted.spec)
            present = self._add_revision(job, spec, wanted.secret_versions, wanted)
        spec = JobSpec.model_validate(present.spec)
        job.entitlement, job.type = spec.entitlement, spec.type
        job.goal, job.gone, job.delete_volumes = "run", False, False
        job.refers_to = sorted(references(spec).jobs | set(job.refers_to))

    def release_old_places(self, ledger: Ledger) -> None:
        others = self._tx.values(
            "SELECT index FROM strays WHERE job = %(j)s", j=self.state.job.name
        )
        found = [
            r.Attempt(row.index, row.generation, row.host, number, told.ports, told.gpus)
            for row, told, number in zip(self._rows, self._told, self._numbers, strict=True)
        ]
        released = adoption.take_in(self.state, found, undecided=set(others))
        ledger.book_all([(placement, None) for placement in released])

    def take_places(self, ledger: Ledger) -> None:
        state = self.state
        for row, told, number in zip(self._rows, self._told, self._numbers, strict=True):
            revision = state.revisions[number]
            spec = revision.spec
            wanted = r.Placement(row.index, row.host, spec.entitlement, revision.shape)
            wanted.ports, wanted.gpus, wanted.volume_id = told.ports, told.gpus, told.volume_id
            wanted.tenant = spec.type != "system"
            if wanted.tenant:
                self._assume_set_up(ledger, row.host, state.pools[spec.entitlement])
            try:
                placed = ledger.reserve(revision, wanted, is_new=True, gpus=tuple(told.gpus))
                if (placed.ports, placed.gpus) != (told.ports, told.gpus):
                    raise DoesNotFit("the database gives its ports or GPUs to another task")
            except DoesNotFit as refusal:
                raise Conflict(
                    f"{_named(row)} cannot be adopted: {refusal}. Nothing was changed. "
                    "Adopt with --all, raise the quota, or adopt the other jobs one by one"
                ) from None
            state.placements[row.index, row.host] = placed
            task = state.tasks[row.index]
            task.replacement, task.joining = told.replacement, told.joining

    def _assume_set_up(self, ledger: Ledger, host: str, pool: str) -> None:
        """The task would not have been started before its host had the pool's profile."""
        ownership = ledger.hosts[host].ownership
        if ownership.user not in (None, pool) and not ledger.hosts[host].account.tenants:
            ledger.owners.release(ownership)
        profile = self._tx.row(
            "SELECT p.name, coalesce(p.version, 0) AS version FROM entitlements e "
            "LEFT JOIN profiles p ON p.name = e.spec ->> 'profile' WHERE e.name = %(pool)s",
            pool=pool,
        )
        if ownership.user != pool:
            ownership.profile, ownership.profile_version = profile
            ownership.last_user = pool

    def save(self, ledger: Ledger) -> None:
        adoption.conclude(self.state)
        self._stored.save(ledger)
        now = self._tx.now
        figures = ("job", "index", "generation", "host", "state", "serial", "healthy", "pid")
        attempts = [
            {name: getattr(row, name) for name in (*figures, "restarts")}
            | {"revision": number, "ports": told.ports, "gpus": told.gpus, "changed_at": now}
            | {"started_at": None if row.state == "preparing" else now}
            for row, told, number in zip(self._rows, self._told, self._numbers, strict=True)
        ]
        self._tx.insert("attempts", attempts)
