"""How a rollout stands, for the workflow that follows it."""

from ..schemas.access import SYSTEM
from ..schemas.messages.rollout import Checked, Progress
from ..schemas.tables.jobs import Job, Rollout
from .db import outbox
from .db.database import Transaction
from .rollouts import OPEN_STATES, Origin, revert_to
from .shard.jobs import require_revision

# How often a workflow checks on its rollout: its own is woken on each change, another's is not.
_OWN_CHECK, _BORROWED_CHECK = 5.0, 1.0
_SLOWEST_CHECK = 300.0


def check(tx: Transaction, rollout_id: int, workflow_id: str, stamp: int) -> Checked:
    """Reports on a rollout, after reverting it if it has failed and its spec says so."""
    rollout = tx.get(Rollout, rollout_id)
    if rollout is None:
        outbox.end_look(tx, "rollout", str(rollout_id), stamp, None)
        gone = Progress(job="", revision=0, state="superseded", reason="the job was deleted")
        return Checked(progress=gone)
    if rollout.state == "reverting":
        rollout = _revert_automatically(tx, rollout)
    job = tx.get(Job, rollout.job)
    assert job is not None
    progress = Progress(
        job=job.name,
        revision=rollout.revision,
        rollout=rollout.id,
        state="paused" if job.paused and rollout.state in OPEN_STATES else rollout.state,
        updated=rollout.updated,
        count=job.count,
        reason=rollout.reason or (job.waiting if rollout.state in OPEN_STATES else ""),
    )
    repair = tx.get(Rollout, rollout.reverted_by) if rollout.reverted_by else None
    if repair and repair.state in OPEN_STATES:
        progress.state = "reverting"
    elif repair:
        done = repair.state == "succeeded"
        progress.reason += "; it was reverted" if done else f"; its revert ended: {repair.reason}"
    again = None
    if progress.state in (*OPEN_STATES, "paused"):
        waited = tx.now - (job.waiting_since or tx.now)
        is_own = rollout.workflow_id == workflow_id
        again = min(max(_OWN_CHECK if is_own else _BORROWED_CHECK, waited / 10), _SLOWEST_CHECK)
    if repair:
        # The revert shares this workflow, which ends only once both are over.
        outbox.drop(tx, "rollout", str(repair.id))
    outbox.end_look(tx, "rollout", str(rollout_id), stamp, again)
    return Checked(progress=progress, again=again)


def _revert_automatically(tx: Transaction, rollout: Rollout) -> Rollout:
    job = tx.get(Job, rollout.job, lock=True)
    current = tx.get(Rollout, rollout.id)
    assert job is not None and current is not None
    if current.state == "reverting" and job.stable_revision is not None:
        source = require_revision(tx, job.name, job.stable_revision)
        current.reverted_by = revert_to(
            tx, Origin(SYSTEM, current.workflow_id), job, source
        ).rollout
        tx.save(current)
    return current
