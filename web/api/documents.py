"""Checks and plans a file's documents together, in a transaction that is never committed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter

from ...activities import entitlements, global_commands, job_commands
from ...activities import maintenance_commands as maintenance
from ...activities.dry_runs import plan_job
from ...activities.maintenance_plan import plan_maintenance
from ...formats.documents import Document, in_apply_order, parse_document
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict
from ...schemas.job import JobSpec
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.plan import DocumentWarning, JobPlan, Plan
from ...schemas.views.documents import Checked, DocumentSet
from ...schemas.views.maintenance import MaintenancePlan
from ...store.db import Transaction
from ...store.directory import subscriptions
from ...store.shard import job_state
from ..moved_tags import note_moved_tags
from .common import SessionDep

router = APIRouter(prefix="/documents", tags=["documents"])


@dataclass(frozen=True)
class Kind:
    """How to plan and check one kind of document. Both may write, since all is rolled back."""

    plan: Callable[[Transaction, Caller, Any], Plan]
    # Raises what applying would raise, and returns any warnings. Default: by `plan`.
    check: Callable[[Transaction, Caller, Any], list[DocumentWarning] | None] | None = None


def _check_maintenance(tx: Transaction, caller: Caller, spec: MaintenanceSpec) -> None:
    maintenance.check(tx, caller, spec)


# In the order in which they are applied.
KINDS: dict[str, Kind] = {
    "profile": Kind(entitlements.apply_profile),
    "entitlement": Kind(entitlements.apply_entitlement),
    "notification": Kind(subscriptions.apply),
    "job": Kind(plan_job, job_commands.check_apply),
    "maintenance": Kind(plan_maintenance, _check_maintenance),
}


@router.post("/plan")
async def plan_documents(
    session: SessionDep, body: DocumentSet
) -> list[JobPlan | MaintenancePlan | Plan]:
    """What applying them would do. Each job's fit is checked without the other jobs."""
    plans = await session.change(_plan, body, session.services.settings.region)
    jobs = [(each, plan) for each, plan in plans if isinstance(each, JobSpec)]
    await note_moved_tags(session.services, session.caller, jobs)
    return [plan for _, plan in plans]


@router.post("/check")
async def check_documents(session: SessionDep, body: DocumentSet) -> Checked:
    """Refuses whatever applying them would refuse: fields, permissions and references."""
    warnings = await session.change(_check, body, session.services.settings.region)
    return Checked(documents=len(body.documents), warnings=warnings)


def _with_kinds(body: DocumentSet, region: str) -> Iterator[tuple[Document, Kind]]:
    documents = _parse(body)
    jobs = {each.name: each for each in documents if isinstance(each, JobSpec)}
    local = Kind(partial(plan_job, together=jobs), partial(job_commands.check_apply, together=jobs))
    regional = Kind(
        lambda tx, caller, spec: global_commands.plan(tx, caller, region, spec),
        lambda tx, caller, spec: global_commands.admit(tx, caller, region, spec),
    )
    for each in documents:
        if isinstance(each, JobSpec):
            yield each, regional if each.regions else local
        else:
            yield each, KINDS[each.kind]


def _plan(
    tx: Transaction, caller: Caller, body: DocumentSet, region: str
) -> list[tuple[Document, Plan]]:
    with tx.dry_run():
        plans = [(each, kind.plan(tx, caller, each)) for each, kind in _with_kinds(body, region)]
    _require_revisions(tx, caller, body)
    return plans


def _check(
    tx: Transaction, caller: Caller, body: DocumentSet, region: str
) -> list[DocumentWarning]:
    warnings = []
    with tx.dry_run():
        for each, kind in _with_kinds(body, region):
            found = (
                kind.check(tx, caller, each) if kind.check else kind.plan(tx, caller, each).warnings
            )
            warnings += found or []
    _require_revisions(tx, caller, body)
    return warnings


def _parse(body: DocumentSet) -> list[Document]:
    documents: dict[tuple[str, str], Document] = {}
    for number, value in enumerate(body.documents, 1):
        try:
            document = parse_document(value)
        except BadInput as error:
            raise BadInput(f"document {number}: {error}") from None
        if documents.setdefault((document.kind, document.name), document) is not document:
            raise BadInput(f"the {document.kind} {document.name} is listed twice")
    return in_apply_order(documents.values(), KINDS)


def _require_revisions(tx: Transaction, caller: Caller, body: DocumentSet) -> None:
    for name, expected in body.if_revisions.items():
        state = next(iter(job_state.read_volumes(tx, name)), None)
        present = state.applied_revision if state else 0
        if state and present:
            caller.require_reader(state.job.entitlement)
        if present != expected:
            raise Conflict(f"job {name} is at revision {present}, not {expected}: plan again")
