"""The status pages. To add one, write a module with a `router` and list it here."""

from fastapi import FastAPI

from ..context import Services
from . import (
    assets,
    events,
    fleet_actions,
    hosts,
    job_actions,
    job_details,
    jobs,
    maintenance,
    overview,
    pools,
    sign_in,
    single_sign_on,
    volumes,
)
from .sessions import Sessions
from .tallies import Tallies
from .visit import show_missing_pages

_MODULES = (
    assets,
    sign_in,
    single_sign_on,
    overview,
    jobs,
    job_details,
    job_actions,
    hosts,
    volumes,
    pools,
    maintenance,
    fleet_actions,
    events,
)


def add_pages(app: FastAPI, services: Services) -> None:
    app.state.sessions = Sessions(services.signing_keys)
    app.state.identity_provider = None
    if services.settings.oidc_issuer:
        # Imported here, so that only a server with single sign-on spends time and memory on it.
        from ..identity_provider import IdentityProvider

        app.state.identity_provider = IdentityProvider(services.settings)
    app.state.sums = Tallies(quick=0.1, timeout=1)
    app.state.lists = Tallies(quick=0.75, timeout=5)
    for module in _MODULES:
        app.include_router(module.router, include_in_schema=False)
    app.include_router(single_sign_on.api_router, include_in_schema=False)
    show_missing_pages(app)
