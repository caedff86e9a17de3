"""Reads one number from Prometheus, with limits on the time and the size of the answer."""

import asyncio
import json
import ssl
from typing import Any

import httpx

from ..planning.autoscale import Reading

TIMEOUT = 5.0
_MOST_BYTES = 2**20


def new_client() -> httpx.AsyncClient:
    # The admin named this address and no other: neither a redirect nor a proxy may change it.
    return httpx.AsyncClient(
        follow_redirects=False,
        trust_env=False,
        verify=ssl.create_default_context(),
        timeout=None,
        limits=httpx.Limits(max_connections=None),
        headers={"Accept-Encoding": "identity"},
    )


async def query(http: httpx.AsyncClient, source: str, url: str, text: str) -> Reading | str:
    """A reading, or why there is none. The reason never shows `url`, which may hold a password."""
    body = bytearray()
    form = {"query": text, "timeout": f"{TIMEOUT:g}"}
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            http.stream("POST", f"{url}/api/v1/query", data=form) as response,
        ):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MOST_BYTES:
                    return f"{source}'s answer is over 1 MiB: wrap the query in sum()"
    except TimeoutError:
        return f"{source} did not answer within {TIMEOUT:g}s"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"{source} cannot be reached ({type(error).__name__})"
    try:
        return _read(source, json.loads(body))
    except (ValueError, LookupError, TypeError, RecursionError):
        return f"{source} did not answer as Prometheus does (HTTP {response.status_code})"


def _read(source: str, answer: Any) -> Reading | str:
    if answer["status"] != "success":
        error = "".join(filter(str.isprintable, str(answer["error"])[:200]))
        return f"{source} refused the query ({error})"
    kind, result = answer["data"]["resultType"], answer["data"]["result"]
    if kind == "scalar":
        return Reading(float(result[1]))
    if kind != "vector":
        return "the query must give one number, not a range or a text"
    if len(result) > 1:
        return f"the query gives {len(result)} series: wrap it in sum()"
    return Reading(float(result[0]["value"][1])) if result else "the query matches no series"
