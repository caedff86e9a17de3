"""HTTP calls to whichever server answers."""

import json
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from ..schemas.errors import Refusal, Unavailable

Reply = TypeVar("Reply", bound=BaseModel)
# From an address, a body, headers and a time-out to a status and a body.
Post = Callable[[str, bytes, Mapping[str, str], float], Awaitable[tuple[int, bytes]]]

RETRY_PAUSE = 0.4
# The server holds a long poll for up to 30 s.
LONG_POLL_TIMEOUT = 45.0
# Idle connections are dropped before a server would drop them, which can race with a request.
IDLE_SECONDS = 4.0


def trust_for(urls: Sequence[str], ca_file: Path | None) -> ssl.SSLContext:
    if any(url.startswith("https:") for url in urls):
        return ssl.create_default_context(cafile=ca_file)
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's authorities is slow.


def http_client(urls: Sequence[str], ca_file: Path | None = None) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS)
    return httpx.AsyncClient(verify=trust_for(urls, ca_file), trust_env=False, limits=limits)


def posting_with(http: httpx.AsyncClient) -> Post:
    async def post(
        url: str, body: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, bytes]:
        limits = httpx.Timeout(timeout, connect=min(timeout, 2.0))
        response = await http.post(url, content=body, headers=headers, timeout=limits)
        return response.status_code, response.content

    return post


def _message(url: str, status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{url} answered with status {status}"


class ServerLink:
    def __init__(self, post: Post, urls: Sequence[str], token: str) -> None:
        self._post = post
        self._urls = list(urls)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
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
        question = request.model_dump_json().encode()
        faults = []
        for url in self.urls:
            try:
                status, body = await self._post(url + path, question, self._headers, timeout)
                if status >= 500 or status in (408, 429):
                    faults.append(_message(url + path, status, body))
                    continue
                if status >= 300:
                    raise Refusal(_message(url + path, status, body))
                answer = reply.model_validate_json(body)
            except (httpx.HTTPError, OSError) as error:
                faults.append(f"{url}: {str(error) or type(error).__name__}")
            except ValidationError as error:
                field = ".".join(map(str, error.errors()[0]["loc"])) or "its body"
                faults.append(f"{url}: this release cannot read {field} in the answer")
            else:
                if faults:
                    self.url = url
                return answer
        raise Unavailable(f"no server answers ({'; '.join(faults)})")
