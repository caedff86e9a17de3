"""What request handlers share: the database, Temporal, notifications and the caller's identity."""

import time
from hashlib import sha256
from typing import Annotated

from fastapi import Depends, Request
from fastapi.dependencies.models import Dependant
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from temporalio.client import Client

from ..activities.live import Brokers
from ..schemas.access import Caller
from ..schemas.errors import Unauthenticated
from ..schemas.settings import Settings
from ..store.db import Database
from ..store.db.notifications import Notifications
from ..store.directory import tokens
from .signing import SigningKeys

# Tokens are cached for this many seconds, because hosts call too often for a lookup each time. If
# the notification of a revocation is lost, the revoked token works for at most this long.
_HOST_TOKEN_TRUST = 60.0
_OTHER_TOKEN_TRUST = 1.0
NO_TOKEN = "send a token in the header `Authorization: Bearer TOKEN`"


class Services:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        temporal: Client,
        notifications: Notifications,
    ) -> None:
        self.settings = settings
        self.database = database
        self.temporal = temporal
        self.notifications = notifications
        self.run = database.call
        self.signing_keys = SigningKeys(settings.secret_key)
        self.brokers = Brokers(settings, database, notifications)
        self._callers: dict[bytes, tuple[Caller, float]] = {}
        notifications.on(tokens.REVOKED_CHANNEL, lambda _: self._callers.clear())

    async def authenticate(self, bearer: str) -> Caller:
        key = sha256(bearer.encode(errors="replace")).digest()
        caller, until = self._callers.get(key, (None, 0.0))
        if caller is None or until < time.monotonic():
            self._callers.pop(key, None)
            caller = await self.run(tokens.authenticate, bearer)
            trust = _HOST_TOKEN_TRUST if caller.role == "host" else _OTHER_TOKEN_TRUST
            self._callers[key] = (caller, time.monotonic() + trust)
        return caller


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


ServicesDep = Annotated[Services, Depends(_services)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _caller(services: ServicesDep, credentials: _Bearer) -> Caller:
    if credentials is None:
        raise Unauthenticated(NO_TOKEN)
    return await services.authenticate(credentials.credentials)


CallerDep = Annotated[Caller, Depends(_caller)]


def needs_caller(dependant: Dependant) -> bool:
    return dependant.call is _caller or any(map(needs_caller, dependant.dependencies))
