"""The HTTP application."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import cache

from fastapi import Depends, FastAPI, Response

from .. import __version__
from . import agents, api, joining
from .bodies import Bodies, validate_in_thread
from .broker.broker import Broker
from .context import Services, ServicesDep
from .errors import handle_errors
from .limits import Limits
from .monitoring import Monitor
from .pages import add_pages


def make_app(services: Services, broker: Broker) -> FastAPI:
    # This also turns off the interactive documentation, which would load scripts from outside.
    app = FastAPI(title="OpenTwine", version=__version__, openapi_url=None)
    app.state.services, app.state.broker = services, broker
    handle_errors(app)
    monitor = Monitor(services)
    app.add_middleware(Bodies, services)
    app.add_middleware(Limits, services.settings, monitor.responses)
    app.add_api_route("/metrics", monitor.metrics, include_in_schema=False)
    app.include_router(agents.router, dependencies=[Depends(validate_in_thread)])
    app.include_router(joining.router)
    app.include_router(api.router)
    app.add_api_route("/healthz", healthz, include_in_schema=False)
    app.add_api_route("/openapi.json", describer(app), include_in_schema=False)
    add_pages(app, services)
    return app


def describer(app: FastAPI) -> Callable[[], Awaitable[Response]]:
    """Describing the API takes a second. FastAPI's own route would do it in the event loop."""

    @cache
    def description() -> asyncio.Task[str]:
        return asyncio.create_task(asyncio.to_thread(lambda: json.dumps(app.openapi())))

    async def describe() -> Response:
        return Response(await asyncio.shield(description()), media_type="application/json")

    return describe


async def healthz(services: ServicesDep) -> dict[str, str]:
    await services.run(lambda tx: tx.now)
    # With the port, `tw doctor` can try the gateway from a host.
    port = services.settings.gateway_listen.rpartition(":")[2]
    return {"status": "ok", "version": __version__, "gateway_port": port}
