"""Entitlements, profiles and shards."""

import asyncio
from contextlib import suppress

from fastapi import Response

from ...schemas.errors import Forbidden, NotFound
from ...schemas.pool import Quota
from ...schemas.views.pools import EntitlementView
from ...store.views import host_counts, jobs, loans, pools, shards
from ..api.common import NamePath
from .charts import SECONDS, Span, hosts_chart
from .diffs import as_yaml
from .visit import PAGE_SIZE, After, VisitDep, page_router

router = page_router()


def _quota(entitlement: EntitlementView) -> Quota:
    return Quota.model_validate(entitlement.quota)


@router.get("/entitlements")
async def entitlement_list(visit: VisitDep, after: str | None = None) -> Response:
    found = await visit.read(pools.list_entitlements, after=after, limit=PAGE_SIZE)
    return visit.show("entitlements", entitlements=found, quota_of=_quota)


@router.get("/entitlements/{name}")
async def entitlement_page(
    visit: VisitDep, name: NamePath, span: Span = "1d", after: After = None
) -> Response:
    entitlement = await visit.read(pools.entitlement_status, name)
    history, own_jobs = await asyncio.gather(
        visit.tally(host_counts.history, name, SECONDS[span]),
        visit.listing(jobs.list_jobs, entitlement=name, limit=10),
    )
    move = None
    with suppress(NotFound, Forbidden):
        move = await visit.read(shards.latest_move, entitlement.pool)
    return visit.show(
        "entitlement",
        entitlement=entitlement,
        quota=_quota(entitlement),
        span=span,
        chart=hosts_chart(history.value or [], _quota(entitlement).hosts),
        history=history,
        jobs=own_jobs,
        loans=await visit.read(loans.list_loans, name, after=after, limit=15),
        move=move,
        document=as_yaml(entitlement.spec),
    )


@router.get("/profiles")
async def profile_list(visit: VisitDep, after: str | None = None) -> Response:
    found = await visit.read(pools.list_profiles, after=after, limit=PAGE_SIZE)
    return visit.show("profiles", profiles=found)


@router.get("/profiles/{name}")
async def profile_page(visit: VisitDep, name: NamePath) -> Response:
    found = await visit.tally(pools.profile_status, name)
    document = as_yaml(found.value.spec) if found.value else ""
    return visit.show("profile", name=name, found=found, document=document)


@router.get("/shards")
async def shard_list(visit: VisitDep, after: str | None = None) -> Response:
    found = await visit.read(shards.list_shards, after=after, limit=PAGE_SIZE)
    return visit.show("shards", shards=found)
