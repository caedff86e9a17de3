"""What people ask of a job, other than a new spec. Each only records a wish for the gate."""

from collections.abc import Sequence

from ..planning.gate.rollout import reverts_on_failure
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict, NotFound
from ..schemas.job import MAX_COUNT
from ..schemas.tables.jobs import Job, Rollout, Task
from . import rollouts
from .db.database import Transaction
from .shard.jobs import commit_change, next_generation, require_job, spec_of


def _living_job(tx: Transaction, caller: Caller, name: str) -> Job:
    job = require_job(tx, caller, name, manage=True)
    if job.goal == "delete":
        raise Conflict(f"job {name} is being deleted")
    return job


def _running_job(tx: Transaction, caller: Caller, name: str) -> Job:
    job = _living_job(tx, caller, name)
    if job.goal == "stop":
        raise Conflict(f"job {name} is stopped; `tw job start {name}` starts it")
    return job


def _task(tx: Transaction, job: Job, index: int) -> Task:
    task = tx.get(Task, (job.name, index)) if 0 <= index < 2**31 else None
    if task is None:
        raise NotFound(f"job {job.name} has no task {index}")
    return task


def _open_rollout(tx: Transaction, job: Job) -> Rollout:
    rollout = tx.get(Rollout, job.rollout_id)
    if rollout is None or rollout.state not in ("running", "canary"):
        raise Conflict(f"job {job.name} has no rollout under way")
    return rollout


def scale(tx: Transaction, caller: Caller, name: str, count: int) -> None:
    job = _living_job(tx, caller, name)
    spec = spec_of(tx, job)
    if spec.type == "system":
        raise BadInput(f"job {name} is a system job: it has one task on each host")
    least, most = (spec.autoscale.min, spec.autoscale.max) if spec.autoscale else (0, MAX_COUNT)
    if not least <= count <= most:
        raise BadInput(f"job {name} can have from {least} to {most} tasks, not {count}")
    before, job.count = job.count, count
    commit_change(tx, job, caller.name, "job.scaled", f"scaled from {before} to {count}")


def restart(tx: Transaction, caller: Caller, name: str, index: int | None = None) -> None:
    """For a batch job: runs it again."""
    job = _running_job(tx, caller, name)
    if index is None:
        job.restart_before = next_generation(tx, job)
    else:
        _request(tx, _task(tx, job, index), {"cause": "restart", "kind": "restart"})
    what = "every task" if index is None else f"task {index}"
    commit_change(tx, job, caller.name, "job.restarted", f"asked for a restart of {what}")


def replace(
    tx: Transaction, caller: Caller, name: str, index: int, discard_volume: bool = False
) -> None:
    """Moves a task, to another host if there is one. It starts there with empty volumes."""
    job = require_job(tx, caller, name, manage=True, even_if_gone=discard_volume)
    task, spec = _task(tx, job, index), spec_of(tx, job)
    if spec.volumes and not discard_volume and (not spec.movable or task.role == "retired"):
        raise Conflict(
            f"task {index} of job {name} has a volume that is not movable. "
            "Add --discard-volume to delete its data"
        )
    _request(tx, task, {"cause": "restart", "kind": "move", "discard": discard_volume})
    what = f"asked to replace task {index}" + (", discarding its volume" if discard_volume else "")
    commit_change(tx, job, caller.name, "job.replaced", what)


def _request(tx: Transaction, task: Task, request: dict[str, object]) -> None:
    if task.role == "spare" or (task.role == "retired" and not request.get("discard")):
        raise Conflict(f"task {task.index} is not one of the job's running tasks")
    if task.outcome:
        task.outcome, task.failures = None, 0
    if task.host is not None:
        task.request = request
    tx.save(task)


def stop(tx: Transaction, caller: Caller, name: str) -> None:
    job = _living_job(tx, caller, name)
    rollouts.supersede(tx, job, "the job was stopped")
    job.goal = "stop"
    _end_scheduled_run(tx, job)
    commit_change(tx, job, caller.name, "job.stopped", "stopped the job")


def _end_scheduled_run(tx: Transaction, job: Job) -> None:
    """So that the job, once it is started again, waits for its schedule."""
    if job.revision and spec_of(tx, job).schedule:
        job.restart_before = 0


def start(tx: Transaction, caller: Caller, name: str) -> None:
    job = _living_job(tx, caller, name)
    job.goal = "run"
    commit_change(tx, job, caller.name, "job.started", "started the job")
    rollouts.reopen(tx, caller, job)


def delete(tx: Transaction, caller: Caller, name: str, volumes: bool = False) -> None:
    job = require_job(tx, caller, name, manage=True, even_if_gone=volumes)
    if job.gone and not tx.value("SELECT true FROM tasks WHERE job = %(job)s LIMIT 1", job=name):
        raise NotFound(f"there is no job {name}")
    rollouts.supersede(tx, job, "the job was deleted")
    job.goal, job.gone, job.refers_to = "delete", False, []
    job.delete_volumes = job.delete_volumes or volumes
    _end_scheduled_run(tx, job)
    what = "asked to delete the job" + (" and its volumes" if volumes else "")
    commit_change(tx, job, caller.name, "job.deleting", what)


def pause(tx: Transaction, caller: Caller, name: str) -> None:
    """Holds rollouts and restarts. Failover, maintenance and scaling go on."""
    job = _living_job(tx, caller, name)
    job.paused = True
    commit_change(tx, job, caller.name, "job.paused", "paused the job")


def resume(tx: Transaction, caller: Caller, name: str) -> None:
    job = _living_job(tx, caller, name)
    job.paused = False
    commit_change(tx, job, caller.name, "job.resumed", "resumed the job")


def promote(tx: Transaction, caller: Caller, name: str) -> None:
    job = _running_job(tx, caller, name)
    rollout = _open_rollout(tx, job)
    rollout.promoted, rollout.state = True, "running"
    tx.save(rollout)
    commit_change(tx, job, caller.name, "rollout.promoted", f"promoted revision {job.revision}")


def abort(tx: Transaction, caller: Caller, name: str) -> None:
    """Fails the rollout, which is then reverted if its spec says so."""
    job = _running_job(tx, caller, name)
    rollout = _open_rollout(tx, job)
    if reverts_on_failure(spec_of(tx, job), job.revision, job.stable_revision, rollout.is_revert):
        rollout.state = "reverting"
    else:
        rollout.state, rollout.ended_at = "failed", tx.now
    rollout.reason = f"aborted by {caller.name}"
    tx.save(rollout)
    tx.wake("rollout", str(rollout.id))
    commit_change(tx, job, caller.name, "rollout.aborted", f"aborted revision {job.revision}")


def approve(tx: Transaction, caller: Caller, name: str, ids: Sequence[str] = ()) -> list[str]:
    """Stands in for the controller, for these or for all pending operations. The budget holds."""
    job = require_job(tx, caller, name, manage=True)
    pending = {
        f"{name}.{number}": number
        for number in tx.values(
            "SELECT number FROM operations WHERE job = %(job)s AND state = 'pending' "
            "AND outcome IS NULL AND gated ORDER BY number",
            job=name,
        )
    }
    for unknown in (each for each in ids if each not in pending):
        raise NotFound(f"job {name} has no pending operation {unknown}")
    chosen = list(ids or pending)
    if not chosen:
        raise Conflict(f"job {name} has nothing that waits for approval")
    tx.execute(
        "UPDATE operations SET overridden = true WHERE job = %(job)s AND number = ANY(%(numbers)s)",
        job=name,
        numbers=[pending[each] for each in chosen],
    )
    shown = ", ".join(chosen[:10]) + (f" and {len(chosen) - 10} more" if len(chosen) > 10 else "")
    what = f"overrode the controller and approved {shown}"
    commit_change(tx, job, caller.name, "operations.overridden", what)
    return chosen


def steer(tx: Transaction, caller: Caller, rollout_id: int, action: str) -> None:
    """For a workflow's updates, which must not touch a later rollout of the same job."""
    rollout = tx.get(Rollout, rollout_id)
    if rollout is None:
        raise NotFound("the rollout's job has been deleted")
    job = require_job(tx, caller, rollout.job, manage=True)
    if job.rollout_id not in (rollout.id, rollout.reverted_by):
        raise Conflict("this rollout has been superseded")
    {"pause": pause, "resume": resume, "promote": promote, "abort": abort}[action](
        tx, caller, job.name
    )
