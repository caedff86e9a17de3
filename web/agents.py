"""The routes that agents call. A host's token works for that host alone."""

import asyncio
import time

from fastapi import APIRouter, Request

from ..schemas.messages import agent_api as api
from ..schemas.messages import relay as messages
from ..store.broker import hosts, relay
from ..store.shard import job_names, launches
from .context import CallerDep, ServicesDep
from .discovery import watch_for_host
from .heartbeats import HeartbeatBatcher

router = APIRouter(include_in_schema=False)

_LONG_POLL = 25.0


@router.post(api.ENROL_PATH)
async def enrol(services: ServicesDep, caller: CallerDep, body: api.Enrolment) -> api.Enrolled:
    caller.require_host(body.facts.name)
    settings = services.settings
    await services.run(hosts.enrol, body, settings.region)
    return api.Enrolled(
        heartbeat_interval=settings.heartbeat_interval,
        gateway_port=int(settings.gateway_listen.rpartition(":")[2]),
        temporal_namespace=settings.temporal_namespace,
    )


@router.post(api.HEARTBEAT_PATH)
async def heartbeat(request: Request, caller: CallerDep, body: api.Heartbeat) -> api.HeartbeatReply:
    caller.require_host(body.host)
    batcher: HeartbeatBatcher = request.app.state.heartbeats
    return await batcher.take(body)


@router.post(api.LAUNCHES_PATH)
async def launch(services: ServicesDep, caller: CallerDep, body: api.LaunchRequest) -> api.Launches:
    caller.require_host(body.host)
    found = await services.run(launches.launches_for, services.settings.secret_key, body)
    return api.Launches(launches=found)


@router.post(api.ENDPOINTS_PATH)
async def endpoints(
    request: Request, services: ServicesDep, caller: CallerDep, body: api.EndpointsWatch
) -> api.EndpointsUpdate:
    caller.require_host(body.host)
    allowed = await services.run(launches.discoverable_from, body.host, body.known)
    known = {job: body.known[job] for job in allowed}
    teams = await services.run(job_names.entitlements_on, body.host) if body.names else set()
    names = {team: body.names[team] for team in teams if team in body.names}
    return await watch_for_host(services, request.app.state.names, known, names, _LONG_POLL)


@router.post(messages.POLL_PATH)
async def poll(
    request: Request, services: ServicesDep, caller: CallerDep, body: messages.Poll
) -> messages.Questions:
    caller.require_host(body.host)
    deadline = time.monotonic() + _LONG_POLL
    with services.notifications.watch(relay.QUESTION_CHANNEL, [body.host]) as watch:
        # Stop once the agent has disconnected, or a question would be collected and never
        # delivered.
        while not await request.is_disconnected():
            if questions := await services.run(relay.collect, body.host):
                return messages.Questions(questions=questions)
            if not await watch.wait(deadline - time.monotonic()):
                break
    return messages.Questions(questions=[])


@router.post(messages.ANSWER_PATH)
async def answer(services: ServicesDep, caller: CallerDep, body: messages.Answer) -> messages.Heard:
    caller.require_host(body.host)
    while (wanted := await services.run(relay.deliver, body)) is None:
        await asyncio.sleep(0.1)
    return messages.Heard(wanted=wanted)
