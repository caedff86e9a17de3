"""Requests to one of a job's tasks, limited in time and size."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx

from ...schemas.taskcontrol import Task

MAX_REPLY_BYTES = 256 * 1024
MAX_PORTS_TRIED = 8

Reply = TypeVar("Reply")


class NoAnswer(Exception):
    """The task could not be reached, or did not say what was expected."""


def http_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(
        trust_env=False,
        follow_redirects=False,
        # Only plain HTTP is used, and loading the trust store would take longer than the call.
        verify=False,
        timeout=None,
        headers={"Accept-Encoding": "identity"},
    )


async def post(
    client: httpx.AsyncClient, task: Task, port: str, path: str, body: Any, timeout: float
) -> tuple[int, bytes]:
    reply = b""
    try:
        url = httpx.URL(scheme="http", host=task.address, port=task.ports[port], path=path)
        async with asyncio.timeout(timeout), client.stream("POST", url, json=body) as response:
            async for chunk in response.aiter_raw():
                reply = _within_limit(reply + chunk)
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise NoAnswer(str(error) or "no answer in time") from error
    return response.status_code, reply


async def exchange(task: Task, port: str, message: bytes, timeout: float) -> str:
    """Send `message` over TCP and read until the task hangs up."""
    reply = b""
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(task.address, task.ports[port])
            try:
                writer.write(message)
                while chunk := await reader.read(65536):
                    reply = _within_limit(reply + chunk)
            finally:
                writer.close()
    except OSError as error:
        raise NoAnswer(str(error) or "no answer in time") from error
    return reply.decode(errors="replace")


async def ask_client_port(
    task: Task, port: str | None, ask: Callable[[str], Awaitable[Reply]]
) -> tuple[str, Reply] | None:
    """Asks `port` if given, else the port named client, else each port until one answers."""
    port = port or ("client" if "client" in task.ports else None)
    names = [name for name in task.ports if port in (None, name)]
    for name in sorted(names, key=lambda name: "client" not in name)[:MAX_PORTS_TRIED]:
        try:
            return name, await ask(name)
        except NoAnswer:
            continue
    return None


def _within_limit(reply: bytes) -> bytes:
    if len(reply) > MAX_REPLY_BYTES:
        raise NoAnswer("the reply is too long")
    return reply
