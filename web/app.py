"""The HTTP application."""

from fastapi import FastAPI

from .. import __version__
from . import agents, api, joining
from .context import Services, ServicesDep
from .discovery import NameReader
from .errors import handle_errors
from .heartbeats import HeartbeatBatcher
from .limits import Limits
from .monitoring import Monitor
from .pages import add_pages


def make_app(services: Services, heartbeats: HeartbeatBatcher) -> FastAPI:
    # The interactive documentation pages would load scripts from outside.
    app = FastAPI(title="OpenTwine", version=__version__, docs_url=None, redoc_url=None)
    app.state.services, app.state.heartbeats = services, heartbeats
    app.state.names = NameReader(services)
    handle_errors(app)
    monitor = Monitor(services)
    app.add_middleware(Limits, services.settings, monitor.responses)
    app.add_api_route("/metrics", monitor.metrics, include_in_schema=False)
    app.include_router(agents.router)
    app.include_router(joining.router)
    app.include_router(api.router)
    app.add_api_route("/healthz", healthz, include_in_schema=False)
    add_pages(app, services)
    return app


async def healthz(services: ServicesDep) -> dict[str, str]:
    await services.run(lambda tx: tx.now)
    return {"status": "ok", "version": __version__}
