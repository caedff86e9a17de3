"""The HTTP application."""

from fastapi import Depends, FastAPI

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
    # The interactive documentation pages would load scripts from outside.
    app = FastAPI(title="OpenTwine", version=__version__, docs_url=None, redoc_url=None)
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
    add_pages(app, services)
    return app


async def healthz(services: ServicesDep) -> dict[str, str]:
    await services.run(lambda tx: tx.now)
    # With the port, `tw doctor` can try the gateway from a host.
    port = services.settings.gateway_listen.rpartition(":")[2]
    return {"status": "ok", "version": __version__, "gateway_port": port}
