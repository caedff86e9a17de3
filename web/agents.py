"""The routes that agents call. A host's token works for that host alone.

Agents of release 0.1.0 have no connection to a broker. They use the last four routes instead.
"""

import time

from fastapi import APIRouter, Request

from ..activities import volume_commands
from ..schemas.messages import agent_api as api
from ..schemas.messages import relay as messages
from ..schemas.messages import volumes
from ..store.broker import brokers, hosts, relay
from ..store.shard import discovery, launches
from .broker.broker import Broker
from .context import CallerDep, ServicesDep
from .discovery import watch_endpoints

router = APIRouter(include_in_schema=False)

_LONG_POLL = 25.0


@router.post(api.ENROL_PATH)
async def enrol(services: ServicesDep, caller: CallerDep, body: api.Enrolment) -> api.Enrolled:
    caller.require_host(body.facts.name)
    settings = services.settings
    host = await services.run(hosts.enrol, body, settings.region, caller.token_id)
    return api.Enrolled(
        heartbeat_interval=settings.heartbeat_interval,
        gateway_port=int(settings.gateway_listen.rpartition(":")[2]),
        temporal_namespace=settings.temporal_namespace,
        datacenter=host.datacenter,
        brokers=await services.run(brokers.advertised, settings),
    )


@router.post(api.LAUNCHES_PATH)
async def launch(services: ServicesDep, caller: CallerDep, body: api.LaunchRequest) -> api.Launches:
    caller.require_host(body.host)
    found = await services.run(launches.launches_for, services.settings.secret_key, body)
    return api.Launches(launches=found)


@router.post(volumes.INSTRUCTIONS_PATH)
async def volume_work(
    services: ServicesDep, caller: CallerDep, body: volumes.InstructionsRequest
) -> volumes.Instructions:
    caller.require_host(body.host)
    return await services.run(volume_commands.instructions, services.settings, body)


@router.post(volumes.USAGE_PATH)
async def volume_usage(
    services: ServicesDep, caller: CallerDep, body: volumes.UsageReport
) -> volumes.Noted:
    caller.require_host(body.host)
    await services.run(volume_commands.note_usage, body)
    return volumes.Noted()


@router.post(api.HEARTBEAT_PATH)
async def heartbeat(request: Request, caller: CallerDep, body: api.Heartbeat) -> api.HeartbeatReply:
    caller.require_host(body.host)
    broker: Broker = request.app.state.broker
    return await broker.take(body)


@router.post(api.ENDPOINTS_PATH)
async def endpoints(
    services: ServicesDep, caller: CallerDep, body: api.EndpointsWatch
) -> api.EndpointsUpdate:
    caller.require_host(body.host)
    askers = (await services.run(discovery.discoverable, [body.host]))[body.host]
    known = {job: version for job, version in body.known.items() if job in askers}
    return api.EndpointsUpdate(changed=await watch_endpoints(services, known, _LONG_POLL, askers))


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
            if found := await services.run(relay.collect, [body.host]):
                questions = [messages.Question.model_validate_json(text) for _, text in found]
                return messages.Questions(questions=questions)
            if not await watch.wait(deadline - time.monotonic()):
                break
    return messages.Questions(questions=[])


@router.post(messages.ANSWER_PATH)
async def answer(services: ServicesDep, caller: CallerDep, body: messages.Answer) -> messages.Heard:
    caller.require_host(body.host)
    return messages.Heard(wanted=await relay.pass_on(services.database, body))
