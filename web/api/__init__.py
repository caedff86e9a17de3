"""The JSON API. To add to it, write a module with a `router` and list it here."""

from fastapi import APIRouter, Depends

from ...schemas.views.common import API_ROOT, Error
from ..bodies import validate_in_thread
from . import (
    capacity,
    discovery,
    documents,
    dry_runs,
    events,
    hosts,
    job_commands,
    jobs,
    maintenance,
    metrics,
    notifications,
    output,
    pools,
    recovery,
    regions,
    rollouts,
    secrets,
    shards,
    sign_in,
    tokens,
    usage,
    volumes,
)
from .common import admit

_MODULES = (
    documents,
    jobs,
    job_commands,
    dry_runs,
    rollouts,
    output,
    usage,
    discovery,
    events,
    hosts,
    volumes,
    maintenance,
    pools,
    recovery,
    secrets,
    sign_in,
    tokens,
    metrics,
    notifications,
    capacity,
    shards,
    regions,
)

router = APIRouter(
    prefix=API_ROOT,
    dependencies=[Depends(admit), Depends(validate_in_thread)],
    responses={
        "4XX": {"model": Error, "description": "Refused. Nothing was changed."},
        503: {"model": Error, "description": "A part is down. Trying again may work."},
    },
    generate_unique_id_function=lambda route: route.name,
)
for _module in _MODULES:
    router.include_router(_module.router)
