"""Requests to a job's tasks, limited in time and size. A failure says what caused it."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import httpx

from ...schemas.taskcontrol import Task
from ..access import Method, TaskAccess
from .credentials import BadSecret, Credentials

MAX_REPLY_BYTES = 256 * 1024
# A shard map can be far longer than a member's status.
MAX_HOOK_REPLY_BYTES = 8 * 1024 * 1024
MAX_PORTS_TRIED = 8
PLAIN = Credentials()

Reply = TypeVar("Reply")


class NoAnswer(Exception):
    """The task could not be reached, or did not say what was expected."""


class TimedOut(NoAnswer):
    """The task may still act on the request, so it must not be sent again at once."""


@dataclass(frozen=True)
class Wire:
    """The credentials with which to reach each task."""

    newest: Credentials = PLAIN
    # Those of the revisions that tasks run. They let a rollout turn TLS on or change a password.
    by_revision: Mapping[int, Credentials] = field(default_factory=dict)

    @property
    def has_credentials(self) -> bool:
        return any(each != PLAIN for each in (self.newest, *self.by_revision.values()))

    async def with_credentials(
        self, task: Task, ask: Callable[[Credentials], Awaitable[Reply]]
    ) -> Reply:
        """Asks with the credentials of the task's own revision, and if that fails, the newest."""
        own = self.by_revision.get(task.revision, self.newest)
        try:
            return await ask(own)
        except NoAnswer as error:
            if own == self.newest or isinstance(error, TimedOut):
                raise
        return await ask(self.newest)

    async def http(
        self,
        task: Task,
        port: str,
        method: Method,
        path: str,
        body: object,
        timeout: float,
        limit: int = MAX_REPLY_BYTES,
    ) -> tuple[int, bytes]:
        """A request that logs in with the header `Authorization`."""

        async def ask(using: Credentials) -> tuple[int, bytes]:
            try:
                header = using.authorization()
            except BadSecret as error:
                raise NoAnswer(str(error)) from None
            status, reply = await send(
                using, task, port, method, path, body, timeout, header, limit
            )
            if status == 401:
                cause = "it refuses the login in" if header else "it wants a login: set"
                raise NoAnswer(f"{cause} controller.auth (status 401)")
            return status, reply

        return await self.with_credentials(task, ask)


class DirectHttp:
    """A `TaskAccess` that sends HTTP requests itself, so that no agent needs the credentials."""

    def __init__(self, wire: Wire, tasks: Iterable[Task], agents: TaskAccess) -> None:
        self._wire, self._agents = wire, agents
        self._tasks = {task.index: task for task in tasks}

    async def http(
        self, index: int, port: str, path: str, method: Method, body: str, timeout: float
    ) -> tuple[int, str]:
        status, reply = await self._wire.http(
            self._tasks[index], port, method, path, body, timeout, MAX_HOOK_REPLY_BYTES
        )
        return status, reply.decode(errors="replace")

    async def run(self, index: int, command: list[str], timeout: float) -> tuple[int, str]:
        return await self._agents.run(index, command, timeout)


async def send(
    using: Credentials,
    task: Task,
    port: str,
    method: Method,
    path: str,
    body: object,
    timeout: float,
    authorization: str | None = None,
    limit: int = MAX_REPLY_BYTES,
) -> tuple[int, bytes]:
    """One HTTP request on a new connection. A `body` that is not text is sent as JSON."""
    headers = {"Accept-Encoding": "identity"}
    headers |= {"Authorization": authorization} if authorization else {}
    reply = bytearray()
    async with _explained(using, task, port, timeout):
        url = httpx.URL(
            scheme="https" if using.tls else "http",
            host=task.address,
            port=task.ports[port],
            raw_path=path.encode(),
        )
        async with (
            httpx.AsyncClient(trust_env=False, verify=using.context, timeout=None) as client,
            client.stream(
                method,
                url,
                headers=headers,
                content=body if isinstance(body, str) else None,
                json=None if isinstance(body, str) else body,
                extensions={"sni_hostname": _server_name(using, task)},
            ) as response,
        ):
            async for chunk in response.aiter_raw():
                _append(reply, chunk, limit)
    if response.status_code == 400 and not using.tls and b"HTTPS" in reply:
        raise NoAnswer("it takes only TLS: set controller.tls")
    return response.status_code, bytes(reply)


async def exchange(
    task: Task, port: str, message: bytes, timeout: float, using: Credentials = PLAIN
) -> str:
    """Send `message` over TCP and read until the task hangs up."""
    reply = bytearray()
    async with _explained(using, task, port, timeout):
        reader, writer = await asyncio.open_connection(
            task.address,
            task.ports[port],
            ssl=using.context if using.tls else None,
            server_hostname=_server_name(using, task),
        )
        try:
            writer.write(message)
            while chunk := await reader.read(65536):
                _append(reply, chunk, MAX_REPLY_BYTES)
        finally:
            writer.transport.abort()
        if not reply:
            raise ConnectionResetError
    return reply.decode(errors="replace")


async def ask_each(
    tasks: Iterable[Task],
    found_ports: dict[int, str],
    port: str | None,
    usual_port: str,
    ask: Callable[[Task, str], Awaitable[Reply]],
) -> tuple[dict[int, Reply], dict[int, str]]:
    """Returns the tasks' replies, and why the other tasks gave none.

    It asks `port` if given, else the one named `usual_port`, else each port until one answers. The
    name of that port is kept in `found_ports`, for the next call.
    """
    replies, faults = {}, {}

    async def ask_one(task: Task) -> None:
        wanted = found_ports.get(task.index, port)
        wanted = wanted or (usual_port if usual_port in task.ports else None)
        names = [name for name in task.ports if wanted in (None, name)]
        causes = []
        for name in sorted(names, key=lambda name: usual_port not in name)[:MAX_PORTS_TRIED]:
            try:
                replies[task.index], found_ports[task.index] = await ask(task, name), name
                return
            except NoAnswer as error:
                causes.append(f"port {name}: {error}")
        faults[task.index] = "; ".join(causes) or f"it has no port {wanted or usual_port}"

    await asyncio.gather(*map(ask_one, tasks))
    return replies, faults


def excerpt(text: str) -> str:
    return repr(" ".join(text.split())[:160])


def unexpected(service: str, status: int, reply: bytes) -> str:
    text = excerpt(reply.decode(errors="replace"))
    return f"not the answer expected of {service}: status {status}, {text}"


def _server_name(using: Credentials, task: Task) -> str | None:
    return (using.tls.name_of(task.index, task.host) or task.address) if using.tls else None


def _append(reply: bytearray, chunk: bytes, limit: int) -> None:
    reply += chunk
    if len(reply) > limit:
        raise NoAnswer("the reply is too long")


@contextlib.asynccontextmanager
async def _explained(
    using: Credentials, task: Task, port: str, timeout: float
) -> AsyncIterator[None]:
    """Limits a request's time, and turns its failure into a `NoAnswer` that names the cause."""
    if port not in task.ports:
        raise NoAnswer(f"it has no port {port}")
    where = f"{task.address}:{task.ports[port]}"
    try:
        async with asyncio.timeout(timeout):
            yield
    except BadSecret as error:
        raise NoAnswer(str(error)) from None
    except TimeoutError as error:
        raise TimedOut(f"no answer from {where} within {timeout:g}s") from error
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise NoAnswer(_cause(error, using, where)) from error


def _cause(error: BaseException, using: Credentials, where: str) -> str:
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    for each in chain:
        if isinstance(each, ssl.SSLCertVerificationError):
            setting = "server_name" if "mismatch" in each.verify_message else "ca"
            detail = each.verify_message.rstrip(".")
            return f"its certificate is not accepted: {detail}. Check controller.tls.{setting}"
        if isinstance(each, ssl.SSLError) and (reason := getattr(each, "reason", None)):
            detail = reason.lower().replace("_", " ")
            if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return "it does not speak TLS, but controller.tls is set"
            if "CERTIFICATE" in reason or "UNKNOWN_CA" in reason:
                return f"it wants another client certificate ({detail}): check controller.tls.cert"
            if "EOF" not in reason:
                return f"TLS failed: {detail}"
    for each in chain:
        hung_up = isinstance(each, ssl.SSLError | ConnectionResetError | BrokenPipeError)
        if isinstance(each, OSError) and each.errno and not hung_up:
            return f"cannot connect to {where}: {os.strerror(each.errno)}"
    if not using.tls:
        return "it hung up, or its answer is unreadable. If it takes only TLS, set controller.tls"
    return "it hung up: it may want another client certificate (controller.tls.cert), or no TLS"
