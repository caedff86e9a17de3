"""Entitlements and profiles."""

from fastapi import APIRouter

from ...activities import entitlements, lending
from ...schemas.plan import Plan
from ...schemas.pool import EntitlementSpec, ProfileSpec
from ...schemas.views.common import DEFAULT_PAGE, Deleted
from ...schemas.views.pools import (
    EntitlementStatus,
    EntitlementView,
    LoanView,
    ProfileStatus,
    ProfileView,
    Recall,
    Recalled,
    Retried,
)
from ...store.views import loans as loan_views
from ...store.views import pools as views
from .common import (
    PAGED,
    AfterName,
    AfterNumber,
    DocumentBody,
    Limit,
    NamePath,
    SessionDep,
    parse_as,
)

router = APIRouter(tags=["entitlements and profiles"])


@router.get("/entitlements", responses=PAGED)
async def list_entitlements(
    session: SessionDep, after: AfterName = None, limit: Limit = DEFAULT_PAGE
) -> list[EntitlementView]:
    return await session.page(views.list_entitlements, after=after, limit=limit)


@router.post("/entitlements")
async def apply_entitlement(session: SessionDep, document: DocumentBody) -> Plan:
    """Creates or updates it, and returns what changed."""
    return await session.change(
        entitlements.apply_entitlement, await parse_as(EntitlementSpec, document)
    )


@router.get("/entitlements/{entitlement}")
async def entitlement_status(session: SessionDep, entitlement: NamePath) -> EntitlementStatus:
    return await session.read(views.entitlement_status, entitlement)


@router.get("/entitlements/{entitlement}/loans", responses=PAGED)
async def list_loans(
    session: SessionDep,
    entitlement: NamePath,
    after: AfterNumber = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[LoanView]:
    """What it has lent and borrowed, the latest first."""
    return await session.page(loan_views.list_loans, entitlement, after=after, limit=limit)


@router.post("/entitlements/{entitlement}/recall")
async def recall_hosts(
    session: SessionDep, entitlement: NamePath, body: Recall | None = None
) -> Recalled:
    """Recalls what it has lent or, if it is opportunistic, what it has borrowed."""
    body = body or Recall()
    hosts = await session.change(
        lending.recall_all, entitlement, within=body.deadline, keep_for=body.keep_for
    )
    return Recalled(entitlement=entitlement, hosts=hosts)


@router.delete("/entitlements/{entitlement}")
async def delete_entitlement(session: SessionDep, entitlement: NamePath) -> Deleted:
    """Deletes an entitlement that has no jobs, deletes its secrets and revokes its tokens."""
    await session.change(entitlements.delete_entitlement, entitlement)
    return Deleted(kind="entitlement", name=entitlement)


@router.get("/profiles", responses=PAGED)
async def list_profiles(
    session: SessionDep, after: AfterName = None, limit: Limit = DEFAULT_PAGE
) -> list[ProfileView]:
    return await session.page(views.list_profiles, after=after, limit=limit)


@router.post("/profiles")
async def apply_profile(session: SessionDep, document: DocumentBody) -> Plan:
    """Creates or updates it, and returns what changed."""
    return await session.change(entitlements.apply_profile, await parse_as(ProfileSpec, document))


@router.get("/profiles/{profile}")
async def profile_status(session: SessionDep, profile: NamePath) -> ProfileStatus:
    return await session.read(views.profile_status, profile)


@router.post("/profiles/{profile}/retry")
async def retry_profile(session: SessionDep, profile: NamePath) -> Retried:
    """Retries a halted profile, also on the hosts that were quarantined after it failed there."""
    return Retried(profile=profile, hosts=await session.change(entitlements.retry_profile, profile))


@router.delete("/profiles/{profile}")
async def delete_profile(session: SessionDep, profile: NamePath) -> Deleted:
    await session.change(entitlements.delete_profile, profile)
    return Deleted(kind="profile", name=profile)
