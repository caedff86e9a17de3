"""The agent's HTTP calls to the servers, with failover from one server to the next."""

import asyncio
import functools
import json
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from ..schemas.errors import Refusal, Unavailable

Reply = TypeVar("Reply", bound=BaseModel)

RETRY_PAUSE = 0.4
_CONNECT_TIMEOUT = 2.0
# Close an idle connection before the server does, or its close could race with our next request.
_IDLE_SECONDS = 4.0


class HttpClient:
    """A connection pool, which many simulated hosts can share. It ignores proxy variables."""

    def __init__(self, urls: Sequence[str], ca_file: Path | None, max_calls: int = 1024) -> None:
        uses_tls = any(url.startswith("https:") for url in urls)
        self.tls = ssl.create_default_context(cafile=ca_file) if uses_tls else None
        # Unlike the connector's own limit, waiting here does not count towards a call's timeout.
        self.turn = asyncio.Semaphore(max_calls)

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Created on first use, because it needs a running event loop."""
        connector = aiohttp.TCPConnector(
            ssl=self.tls or True, limit=0, keepalive_timeout=_IDLE_SECONDS, use_dns_cache=False
        )
        return aiohttp.ClientSession(connector=connector)

    async def post(
        self, url: str, body: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, bytes]:
        limits = aiohttp.ClientTimeout(timeout, connect=_CONNECT_TIMEOUT)
        async with (
            self.turn,
            self._session.post(
                url, data=body, headers=headers, timeout=limits, allow_redirects=False
            ) as response,
        ):
            return response.status, await response.read()

    async def aclose(self) -> None:
        await self._session.close()


def _message(url: str, status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{url} answered with status {status}"


class ServerLink:
    def __init__(self, http: HttpClient, urls: Sequence[str], token: str) -> None:
        self.http = http
        self._urls = list(urls)
        self.authorization = {"Authorization": f"Bearer {token}"}
        # The server that answered last.
        self.url = self._urls[0]

    @property
    def urls(self) -> list[str]:
        """Every server, the preferred one first."""
        first = self._urls.index(self.url)
        return self._urls[first:] + self._urls[:first]

    async def call(
        self, path: str, request: BaseModel, reply: type[Reply], timeout: float = 10.0
    ) -> Reply:
        """Tries each server once. Raises `Refusal` if one refuses, `Unavailable` if all fail."""
        payload = request.model_dump_json().encode()
        headers = self.authorization | {"Content-Type": "application/json"}
        errors = []
        for url in self.urls:
            try:
                status, body = await self.http.post(url + path, payload, headers, timeout)
                if status >= 500 or status in (408, 429):
                    errors.append(_message(url + path, status, body))
                    continue
                if status >= 300:
                    raise Refusal(_message(url + path, status, body))
                answer = reply.model_validate_json(body)
            except (aiohttp.ClientError, OSError) as error:
                errors.append(f"{url}: {str(error) or type(error).__name__}")
            except ValidationError as error:
                field = ".".join(map(str, error.errors()[0]["loc"])) or "its body"
                errors.append(f"{url}: this release cannot read {field} in the answer")
            else:
                if errors:
                    self.url = url
                return answer
        raise Unavailable(f"no server answers ({'; '.join(errors)})")
