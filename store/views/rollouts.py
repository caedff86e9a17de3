"""Rollouts and revisions."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.task import Stop
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.jobs import HistoryEntry, RevisionView, RolloutView
from ..db import Transaction
from ..db.paging import Page, Where, merge_pages, select_page
from ..directory import homes
from ..shard.jobs import require_job, require_revision

# The fields of a RolloutView, for the rollout `r`.
ROLLOUT_COLUMNS = """r.*, CASE WHEN r.is_revert THEN (
    SELECT id FROM rollouts
    WHERE job = r.job AND id < r.id AND reverted_by = r.id
    ORDER BY id DESC LIMIT 1) END AS reverts"""

_ROLLOUTS = f"SELECT {ROLLOUT_COLUMNS} FROM rollouts r JOIN jobs j ON j.name = r.job"
_HISTORY = """SELECT v.number AS revision, v.author, v.created_at, v.note, r.ended_at,
    coalesce(r.state, 'recorded') AS outcome, coalesce(r.reason, '') AS reason,
    v.number = %(current)s AS current
    FROM revisions v LEFT JOIN LATERAL (SELECT * FROM rollouts
        WHERE job = v.job AND revision = v.number ORDER BY id DESC LIMIT 1) r ON true"""


def list_rollouts(
    tx: Transaction,
    caller: Caller,
    *,
    job: str | None = None,
    under_way: bool = False,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[RolloutView]:
    """Newest first."""
    caller.require_reader()
    where = Where("NOT j.gone").given("j.entitlement = {}", caller.entitlement)
    where.given("r.job = {}", job).given("r.id < {}", after).when(under_way, "r.ended_at IS NULL")
    stores = [homes.of_job(tx, job)] if job else homes.of_team(tx, caller.entitlement)
    pages = [
        select_page(each, RolloutView, _ROLLOUTS, where, "r.id DESC", limit, lambda r: r.id)
        for each in stores
    ]
    return merge_pages(tx, pages, lambda rollout: (rollout.id,), limit, descending=True)


def get_rollout(tx: Transaction, caller: Caller, rollout_id: int) -> RolloutView:
    caller.require_reader()
    tx = homes.of_rollout(tx, rollout_id)
    for rollout in tx.select(RolloutView, f"{_ROLLOUTS} WHERE r.id = %(id)s", id=rollout_id):
        require_job(tx, caller, rollout.job, even_if_gone=True)
        return rollout
    raise NotFound(f"there is no rollout {rollout_id}")


def job_history(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[HistoryEntry]:
    """Newest first."""
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    where = Where("v.job = %(job)s", job=name, current=job.revision).given("v.number < {}", after)
    order = "v.number DESC"
    return select_page(tx, HistoryEntry, _HISTORY, where, order, limit, lambda each: each.revision)


def get_revision(tx: Transaction, caller: Caller, name: str, number: int) -> RevisionView:
    tx = homes.of_job(tx, name)
    require_job(tx, caller, name)
    revision = require_revision(tx, name, number)
    view = RevisionView.model_validate(revision.model_dump() | {"revision": number})
    stop = view.spec.get("stop", {})
    view.stop_signal_from_image = "signal" not in stop
    view.spec = view.spec | {"stop": Stop.model_validate(stop).document()}
    return view
