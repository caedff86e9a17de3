"""Checks and plans a file's documents together, in a transaction that is never committed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter

from ...activities import entitlements, global_commands, job_commands
from ...activities import maintenance_commands as maintenance
from ...activities.job_plan import plan_job
from ...activities.maintenance_plan import plan_maintenance
from ...formats.documents import Document, in_apply_order, parse_document
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict
from ...schemas.job import JobSpec
from ...schemas.plan import JobPlan, Plan
from ...schemas.tables.jobs import Job
from ...schemas.views.documents import Checked, DocumentSet
from ...schemas.views.maintenance import MaintenancePlan
from ...store.db import Transaction
from .common import SessionDep

router = APIRouter(prefix="/documents", tags=["documents"])


@dataclass(frozen=True)
class Kind:
    """How to plan and check one kind of document. Both may write, since all is rolled back."""

    plan: Callable[[Transaction, Caller, Any], Plan]
    # Raises what applying would raise. Default: `plan`, where that is cheap enough.
    check: Callable[[Transaction, Caller, Any], object] | None = None


# In the order in which they are applied.
KINDS: dict[str, Kind] = {
    "profile": Kind(entitlements.apply_profile),
    "entitlement": Kind(entitlements.apply_entitlement),
    "job": Kind(plan_job, job_commands.check_apply),
    "maintenance": Kind(plan_maintenance, maintenance.check),
}


@router.post("/plan")
async def plan_documents(
    session: SessionDep, body: DocumentSet
) -> list[JobPlan | MaintenancePlan | Plan]:
    """What applying them would do. Each job's fit is checked without the other jobs."""
    return await session.change(_plan, body, session.services.settings.region)


@router.post("/check")
async def check_documents(session: SessionDep, body: DocumentSet) -> Checked:
    """Refuses whatever applying them would refuse: fields, permissions and references."""
    await session.change(_check, body, session.services.settings.region)
    return Checked(documents=len(body.documents))


def _kind_of(document: Document, region: str) -> Kind:
    if isinstance(document, JobSpec) and document.regions:
        return Kind(
            lambda tx, caller, spec: global_commands.plan(tx, caller, region, spec),
            lambda tx, caller, spec: global_commands.admit(tx, caller, region, spec),
        )
    return KINDS[document.kind]


def _plan(tx: Transaction, caller: Caller, body: DocumentSet, region: str) -> list[Plan]:
    with tx.dry_run():
        plans = [_kind_of(each, region).plan(tx, caller, each) for each in _parse(body)]
    _require_revisions(tx, caller, body)
    return plans


def _check(tx: Transaction, caller: Caller, body: DocumentSet, region: str) -> None:
    with tx.dry_run():
        for each in _parse(body):
            kind = _kind_of(each, region)
            (kind.check or kind.plan)(tx, caller, each)
    _require_revisions(tx, caller, body)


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
        job, present = tx.get(Job, name), 0
        if job and not job.gone:
            caller.require_reader(job.entitlement)
            present = job.revision
        if present != expected:
            raise Conflict(f"job {name} is at revision {present}, not {expected}: plan again")
