"""Finding the attempts whose agents have the logs, or can run a command."""

from typing import NamedTuple

from ...schemas.access import Caller
from ...schemas.errors import Conflict, NotFound
from ...schemas.mistakes import suggest
from ...schemas.tables.jobs import Job
from ..db import Transaction
from ..db.paging import Where
from ..directory import homes
from ..shard.jobs import require_job
from ..shard.revisions import read_revisions


class Target(NamedTuple):
    task: int
    generation: int
    host: str
    revision: int
    host_is_lost: bool
    host_features: list[str]


class LogSources(NamedTuple):
    targets: list[Target]
    # More attempts may start.
    goes_on: bool


_TARGETS = """SELECT DISTINCT ON (index) index, generation, host, revision,
    (SELECT state = 'lost' FROM hosts WHERE name = a.host),
    coalesce((SELECT features FROM hosts WHERE name = a.host), '{}') FROM attempts a"""
_IS_A_SLOT = """EXISTS (SELECT FROM tasks t WHERE (t.job, t.index) = (a.job, a.index)
    AND t.role != 'retired')"""


def _latest(tx: Transaction, where: Where) -> list[Target]:
    query = f"{_TARGETS} WHERE {where} ORDER BY index, generation DESC"
    return [Target(*row) for row in tx.tuples(query, **where.parameters)]


def log_sources(
    tx: Transaction,
    caller: Caller,
    name: str,
    task: int | None,
    attempt: int | None,
    part: str | None = None,
) -> LogSources:
    """For each task, the latest attempt that its agent has reported on."""
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    where = Where("serial > 0").given("job = {}", name).given("index = {}", task)
    where.given("generation = {}", attempt)
    where.when(task is None and attempt is None and job.goal == "run", _IS_A_SLOT)
    targets = _latest(tx, where)
    if part is not None:
        targets = _with_part(tx, job, targets, part)
    if attempt is not None:
        if not targets:
            raise NotFound(f"job {name} has no attempt {attempt} that has started")
        return LogSources(targets, goes_on=False)
    slots = Where().given("job = {}", name).given("index = {}", task)
    unfinished = tx.value(
        f"SELECT bool_or(outcome IS NULL AND role != 'retired') FROM tasks WHERE {slots}",
        **slots.parameters,
    )
    if task is not None and unfinished is None and not targets and not job.waiting:
        raise NotFound(f"job {name} has no task {task}")
    return LogSources(targets, goes_on=bool(unfinished or job.waiting))


def _with_part(tx: Transaction, job: Job, targets: list[Target], part: str) -> list[Target]:
    """During a rollout, only some tasks may have the init step or sidecar."""
    numbers = {job.revision, *(target.revision for target in targets)}
    revisions = read_revisions(tx, [(job.name, number) for number in numbers])
    parts = {revision.number: revision.spec.parts for _, revision in revisions}
    known = sorted({name for each in parts.values() for name in each})
    if part not in known:
        advice = suggest(part, known) if known else "it has none"
        raise NotFound(f"job {job.name} has no init step or sidecar {part}: {advice}")
    return [target for target in targets if part in parts.get(target.revision, ())]


def running_attempt(tx: Transaction, caller: Caller, name: str, task: int) -> Target:
    return _current(tx, caller, name, task, "state IN ('running', 'stopping')", "is not running")


def unfinished_attempt(tx: Transaction, caller: Caller, name: str, task: int) -> Target:
    """One that its host has, whether it runs, is being set up or waits to be restarted."""
    condition = "serial > 0 AND state != 'exited'"
    return _current(tx, caller, name, task, condition, "has ended, or has not reached a host")


def _current(
    tx: Transaction, caller: Caller, name: str, task: int, condition: str, otherwise: str
) -> Target:
    tx = homes.of_job(tx, name)
    require_job(tx, caller, name)
    where = Where(condition).given("job = {}", name)
    current = "SELECT generation FROM tasks t WHERE (t.job, t.index) = (a.job, a.index)"
    for target in _latest(
        tx, where.given("index = {}", task).when(True, f"generation IN ({current})")
    ):
        if target.host_is_lost:
            raise Conflict(f"task {task} of job {name} is on {target.host}, which is lost")
        return target
    raise Conflict(f"task {task} of job {name} {otherwise}")
