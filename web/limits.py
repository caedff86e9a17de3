"""Refuses requests that are too many, before any work is done on them."""

import math
import time
from collections import Counter
from collections.abc import Hashable
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..schemas.settings import Settings
from .errors import error_response

# The burst size: an idle caller may send this many seconds' worth of requests at once.
BURST_SECONDS = 5.0


class Allowances:
    """A token bucket for each caller, kept as the time at which it is full again."""

    def __init__(self, per_second: int) -> None:
        self._cost = 1 / per_second if per_second else 0
        self._recent: dict[Hashable, float] = {}
        self._older: dict[Hashable, float] = {}
        self._rotate_at = 0.0

    def __contains__(self, caller: Hashable) -> bool:
        return caller in self._recent or caller in self._older

    def _full_at(self, caller: Hashable, now: float) -> float:
        return max(self._recent.get(caller) or self._older.get(caller, now), now)

    def wait(self, caller: Hashable, now: float) -> float:
        """Seconds until it may send a request."""
        return max(0, self._full_at(caller, now) + self._cost - now - BURST_SECONDS)

    def charge(self, caller: Hashable, now: float) -> None:
        if now > self._rotate_at:
            # Drop the callers that sent nothing since the last rotation, to bound memory.
            self._recent, self._older, self._rotate_at = {}, self._recent, now + 12 * BURST_SECONDS
        self._recent[caller] = self._full_at(caller, now) + self._cost

    def forget(self, caller: Hashable) -> None:
        self._recent.pop(caller, None)
        self._older.pop(caller, None)


class Limits:
    """Rate limits are per token. Requests without a valid token are limited per address."""

    def __init__(self, app: ASGIApp, settings: Settings, responses: Counter[int]) -> None:
        self._app, self._responses = app, responses
        self._rate = settings.requests_per_second
        self._allowances = Allowances(self._rate)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        address = (scope.get("client") or ("",))[0]
        token = headers.get(b"authorization", b" ").split()[-1:]
        caller = hash(token[0]) if token else address
        status = HTTPStatus.INTERNAL_SERVER_ERROR.value

        async def noting_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        app = self._refusal(caller, address) or self._app
        try:
            await app(scope, receive, noting_status)
        finally:
            self._responses[status] += 1
            if token and status == HTTPStatus.UNAUTHORIZED:
                self._allowances.forget(caller)
                self._allowances.charge(address, time.monotonic())

    def _refusal(self, caller: Hashable, address: str) -> ASGIApp | None:
        now, allowances = time.monotonic(), self._allowances
        if wait := allowances.wait(caller if caller in allowances else address, now):
            limit = f"the limit is {self._rate} a second (TW_REQUESTS_PER_SECOND)"
            response = error_response(429, "too_many_requests", f"too many requests: {limit}")
            response.headers["Retry-After"] = str(math.ceil(wait))
            return response
        allowances.charge(caller, now)
        return None
