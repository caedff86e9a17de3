"""What a region does for a global rollout, its own or another region's."""

from dataclasses import replace

from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict
from ...schemas.messages.regions import Order, Sighting
from ...schemas.messages.rollout import Revert, RolloutInput, Submission
from ...schemas.tables.jobs import Job, Receipt, Rollout
from ...schemas.views.jobs import JobSummary
from .. import rollouts, submissions
from ..db.database import Transaction
from ..shard.jobs import require_job, spec_of
from ..views.jobs import job_summary
from ..views.tasks import TASK_JOINS

_HEALTH = f"""SELECT coalesce(sum(a.restarts), 0), count(*) FILTER (
        WHERE NOT s.healthy AND s.state IN ('running', 'restarting', 'failed') AND NOT EXISTS (
            SELECT FROM operations WHERE job = t.job AND index = t.index AND outcome IS NULL))
    FROM tasks t {TASK_JOINS} WHERE t.job = %(job)s AND t.role = 'regular'"""


def obey(tx: Transaction, bearer: Caller, order: Order) -> Sighting:
    caller = _acting_as(bearer, order)
    if order.spec is not None:
        if order.spec.get("name") != order.job:
            raise BadInput(f"the spec is not that of job {order.job}")
        done = _once(tx, caller, order, RolloutInput(spec=order.spec))
    elif order.revert_to:
        revert = Revert(job=order.job, to=order.revert_to)
        done = _once(tx, caller, order, RolloutInput(revert=revert))
    else:
        return _look(tx, caller, order.job, order.revision or 0, order.rollout)
    seen = _look(tx, caller, order.job, done.revision, done.rollout)
    seen.changed = done.changed
    seen.previous = tx.value(
        "SELECT nullif(revision, %(revision)s) FROM rollouts WHERE job = %(job)s "
        "AND state = 'succeeded' AND id < %(rollout)s ORDER BY id DESC LIMIT 1",
        job=order.job,
        revision=done.revision,
        rollout=done.rollout,
    )
    return seen


def _acting_as(bearer: Caller, order: Order) -> Caller:
    """The lesser of the token's rights and the author's."""
    bearer.require_manager(order.entitlement)
    name = f"{order.author} via {bearer.name}" if bearer.token_id else order.author
    if order.by_admin:
        return replace(bearer, name=name)
    return replace(bearer, name=name, role="operator", entitlement=order.entitlement)


def _once(tx: Transaction, caller: Caller, order: Order, wish: RolloutInput) -> Submission:
    request_id = f"global/{order.entitlement}/{order.job}/{order.request_id}"
    if wish.revert and tx.get(Receipt, request_id) is None:
        job = require_job(tx, caller, order.job, manage=True)
        if not _is_still(tx, job, order.revision or 0) or job.goal != "run":
            raise Conflict(f"job {job.name} has been changed there since, and is left as it is")
    return submissions.carry_out(tx, rollouts.Origin(caller, request_id=request_id), wish)


def _is_still(tx: Transaction, job: Job, revision: int) -> bool:
    """A later revision with the same spec only brings a secret's new value."""
    return job.revision == revision or spec_of(tx, job).document() == tx.value(
        "SELECT spec FROM revisions WHERE job = %(job)s AND number = %(number)s",
        job=job.name,
        number=revision,
    )


def _look(
    tx: Transaction, caller: Caller, name: str, revision: int, rollout_id: int | None
) -> Sighting:
    job = require_job(tx, caller, name, even_if_gone=True)
    summary = job_summary(tx, caller, name, even_if_gone=True)
    restarts, unwell = tx.tuples(_HEALTH, job=name)[0]
    up = summary.healthy + summary.task_states.get("placed", 0)
    is_batch = job.type == "batch"
    seen = Sighting(
        revision=revision,
        rollout=rollout_id,
        state="rolled_out",
        count=job.count,
        healthy=up,
        missing=0 if is_batch else max(0, job.count - up),
        unwell=summary.task_states.get("failed", 0) if is_batch else unwell,
        restarts=restarts,
    )
    rollout = tx.get(Rollout, rollout_id) if rollout_id else None
    if rollout and rollout.job == name and rollout.state != "succeeded":
        _judge(tx, seen, rollout, summary)
    elif job.goal != "run":
        seen.state, seen.reason = "displaced", f"the job is {summary.state} there"
    elif not _is_still(tx, job, revision):
        seen.state, seen.reason = "displaced", f"revision {job.revision} was applied there"
    return seen


def _judge(tx: Transaction, seen: Sighting, rollout: Rollout, job: JobSummary) -> None:
    repair = tx.get(Rollout, rollout.reverted_by) if rollout.reverted_by else None
    seen.state, seen.reason = "rolling", rollout.reason
    if rollout.state == "superseded":
        seen.state = "displaced"
    elif repair and repair.ended_at:
        seen.state = "reverted"
        seen.reason += "; it was reverted" if repair.state == "succeeded" else "; so did its revert"
    elif repair or rollout.state == "reverting":
        seen.reason += "; reverting"
    elif rollout.state == "failed":
        seen.state = "failed"
    elif job.state == "canary":
        seen.reason = f"the canary is healthy; run `tw job promote {job.name}` in that region"
    elif job.paused:
        seen.reason = f"paused; run `tw job resume {job.name}` in that region"
    else:
        seen.reason = job.waiting
