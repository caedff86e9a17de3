"""Lets a route read a request's body only after the token is checked, and only as much as fits it.

FastAPI reads and parses a body before it runs a route's dependencies, so this cannot be one.
"""

import asyncio
from collections.abc import AsyncIterator
from functools import cache
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..formats.json_size import ValueCounter
from ..schemas.errors import Refusal, Unauthenticated
from ..schemas.messages.agent_api import JOIN_PATH
from ..schemas.units import KIB, MIB, format_bytes
from ..store.directory import tokens
from .context import NO_TOKEN, Services, needs_caller
from .errors import first_problem

# For every route that is not named below.
SMALL = 64 * KIB
# One document or secret with room for JSON's escapes, or one job's samples, operations or input.
MEDIUM = 4 * MIB
MEDIUM_ROUTES = {
    "add_region",
    "apply_entitlement",
    "apply_job",
    "apply_maintenance",
    "apply_notification",
    "apply_profile",
    "approve_operations",
    "push_metric",
    "push_power",
    "run_command",
    "set_secret",
    "start_global_rollout",
    "take_order",
    # Agents' routes.
    "endpoints",
    "enrol",
    "launch",
    "volume_usage",
}
# These take many documents, secrets, hosts or tasks at once, up to TW_MAX_REQUEST_SIZE.
LARGE_ROUTES = {
    "check_documents",
    "drain_hosts",
    "hand_back_hosts",
    "import_hosts",
    "plan_documents",
    "set_secrets",
    "try_drain",
    "undrain_hosts",
    # Agents' routes.
    "answer",
    "heartbeat",
}


class Bodies:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app, self._services = app, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if not (int(headers.get("content-length", 0)) or "transfer-encoding" in headers):
            return await self._app(scope, receive, send)
        # It starts at the first read. By then the router has put the route in the scope.
        pieces = self._pieces(scope, headers, receive)

        async def guarded() -> Message:
            try:
                return await anext(pieces, None) or await receive()
            except Refusal as refusal:
                # FastAPI would turn any other exception into a bare 400.
                raise HTTPException(refusal.status, str(refusal)) from refusal

        return await self._app(scope, guarded, send)

    async def _pieces(
        self, scope: Scope, headers: Headers, receive: Receive
    ) -> AsyncIterator[Message]:
        route: APIRoute = scope["route"]
        await self._check_token(route, headers.get("authorization", ""))
        self._check_size(route, int(headers.get("content-length", 0)))
        size, counter, more = 0, ValueCounter(), True
        while more:
            message = await receive()
            piece, more = message.get("body", b""), message.get("more_body", False)
            size += len(piece)
            self._check_size(route, size)
            counter.add(piece)
            yield message

    async def _check_token(self, route: APIRoute, authorization: str) -> None:
        scheme, _, bearer = authorization.partition(" ")
        if route.path == JOIN_PATH:
            await self._services.run(tokens.authenticate, bearer, joining=True)
        elif needs_caller(route.dependant):
            if scheme.lower() != "bearer" or not bearer.strip():
                raise Unauthenticated(NO_TOKEN)
            await self._services.authenticate(bearer.strip())

    def _check_size(self, route: APIRoute, size: int) -> None:
        most, whose = self._services.settings.max_request_size, "TW_MAX_REQUEST_SIZE"
        own = MEDIUM if route.name in MEDIUM_ROUTES else SMALL
        if route.name not in LARGE_ROUTES and own < most:
            most, whose = own, "the limit of this route"
        if size > most:
            message = f"the request is larger than {format_bytes(most)} ({whose})"
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


async def validate_in_thread(request: Request) -> None:
    """A dependency of the JSON routes. FastAPI would validate a large body in the event loop."""
    field = request.scope["route"].body_field
    if field is None or len(await request.body()) <= SMALL:
        return
    try:
        given = await request.json()
    except (ValueError, RecursionError):
        # It was not sent as JSON, or FastAPI would have refused it already. It will now.
        return
    validate = _adapter(field.field_info.annotation).validate_python
    try:
        body = await asyncio.to_thread(validate, given)
    except ValidationError as error:
        raise first_problem(error, "body") from None
    # FastAPI validates `given` next, and passes over the parts that are models already.
    for name, value in body if isinstance(body, BaseModel) else ():
        if value and isinstance(value, list) and isinstance(value[0], BaseModel):
            given[name] = value


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
