"""HTTP calls to whichever server answers."""

import asyncio
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from ..schemas.errors import Refusal, Unavailable

Reply = TypeVar("Reply", bound=BaseModel)

RETRY_PAUSE = 0.4
# The server holds a long poll for up to 30 s.
LONG_POLL_TIMEOUT = 45.0


def http_client(urls: Sequence[str], ca_file: Path | None = None) -> httpx.AsyncClient:
    # Loading the system's certificates takes longer than the rest of the agent's start.
    secure = any(url.startswith("https:") for url in urls)
    trust = (
        ssl.create_default_context(cafile=ca_file)
        if secure
        else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    # Idle connections are dropped before a server would drop them, which can race with a request.
    limits = httpx.Limits(max_connections=None, keepalive_expiry=4)
    return httpx.AsyncClient(verify=trust, trust_env=False, limits=limits)


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{response.url} answered {response.status_code} {response.reason_phrase}"


class ServerLink:
    def __init__(
        self,
        http: httpx.AsyncClient,
        urls: Sequence[str],
        token: str,
        turns: asyncio.Semaphore | None = None,
    ) -> None:
        """`turns` bounds the calls in flight, for links that share a client."""
        self._http = http
        self._urls = list(urls)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._turns = turns or asyncio.Semaphore(1000)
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
        """Tries each server once. Raises `Unavailable`, or `Refusal` if a server says no."""
        body = request.model_dump_json()
        faults = []
        for url in self.urls:
            try:
                async with self._turns:
                    response = await self._http.post(
                        url + path,
                        content=body,
                        headers=self._headers,
                        timeout=httpx.Timeout(timeout, connect=min(timeout, 2.0)),
                    )
                if response.status_code >= 500 or response.status_code in (408, 429):
                    faults.append(_message(response))
                    continue
                if not response.is_success:
                    raise Refusal(_message(response))
                answer = reply.model_validate_json(response.content)
            except httpx.HTTPError as error:
                faults.append(f"{url}: {str(error) or type(error).__name__}")
            except ValidationError:
                faults.append(f"{url}: the answer is not that of an OpenTwine server")
            else:
                if faults:
                    self.url = url
                return answer
        raise Unavailable(f"no server answers ({'; '.join(faults)})")
