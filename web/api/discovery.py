"""Where jobs' healthy tasks are: for programs, for Prometheus and for Traefik."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from ...schemas.addresses import authority
from ...schemas.base import Message
from ...schemas.messages.agent_api import Endpoints
from ...store.shard.jobs import require_job
from ...store.views.discovery import Service, list_services
from ..discovery import watch_endpoints
from .common import NamePath, SessionDep

router = APIRouter(tags=["discovery"])

_Jobs = Annotated[list[str] | None, Query(description="Only these jobs. May be repeated.")]


class TargetGroup(Message):
    targets: list[str]
    labels: dict[str, str]


@router.get("/jobs/{job}/endpoints")
async def job_endpoints(
    session: SessionDep,
    job: NamePath,
    version: Annotated[str, Query(description="The version that the caller has.")] = "",
    wait: Annotated[
        float, Query(ge=0, le=300, description="Seconds to wait for another version.")
    ] = 0,
) -> Endpoints:
    await session.read(require_job, job)
    if wait and version:
        await watch_endpoints(session.services, {job: version}, wait)
        # The name may have passed to another team meanwhile.
        await session.read(require_job, job)
    return (await watch_endpoints(session.services, {job: ""}, 0))[0]


@router.get("/discovery/prometheus")
async def prometheus_targets(
    session: SessionDep,
    job: _Jobs = None,
    entitlement: str | None = None,
    port: Annotated[str | None, Query(description="Only ports of this name.")] = None,
) -> list[TargetGroup]:
    """For `http_sd_configs`: one target for each port of each healthy task."""
    services = await session.read(list_services, jobs=job or (), entitlement=entitlement)
    return [
        TargetGroup(
            targets=[authority(peer.address, peer.ports[name])],
            labels={
                "tw_job": service.job,
                "tw_task": str(peer.index),
                "__meta_opentwine_entitlement": service.entitlement,
                "__meta_opentwine_host": peer.host,
                "__meta_opentwine_port": name,
            },
        )
        for service in services
        for peer in service.endpoints
        for name in peer.ports
        if port in (None, name)
    ]


@router.get("/discovery/traefik")
async def traefik_configuration(
    session: SessionDep,
    job: _Jobs = None,
    entitlement: str | None = None,
    domain: Annotated[
        str | None,
        Query(pattern="^[a-z0-9.-]{1,200}$", description="Route JOB.DOMAIN to its port `http`."),
    ] = None,
) -> dict[str, Any]:
    """For Traefik's HTTP provider: an HTTP and a TCP service `JOB_PORT` for each port."""
    services = await session.read(list_services, jobs=job or (), entitlement=entitlement)
    http, tcp, routers = {}, {}, {}
    for service in services:
        for port in service.ports:
            # No name has an underscore, so one job cannot pose as another's port.
            name, places = f"{service.job}_{port}", _places(service, port)
            http[name] = {"loadBalancer": {"servers": [{"url": f"http://{p}"} for p in places]}}
            tcp[name] = {"loadBalancer": {"servers": [{"address": p} for p in places]}}
            if domain and port == "http":
                routers[name] = {"rule": f"Host(`{service.job}.{domain}`)", "service": name}
    # Traefik refuses a configuration with an empty section.
    if not services:
        return {}
    routes = {"routers": routers} if routers else {}
    return {"http": {"services": http, **routes}, "tcp": {"services": tcp}}


def _places(service: Service, port: str) -> list[str]:
    peers = (peer for peer in service.endpoints if port in peer.ports)
    return [authority(peer.address, peer.ports[port]) for peer in peers]
