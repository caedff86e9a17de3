"""The gateway's gRPC listener: authenticate, ask the policy, pass on."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import grpc
import temporalio.api.workflowservice.v1 as api
from grpc import StatusCode

from ...formats.certificates import Renewed, check_gateway_certificate, check_pair
from ...schemas.access import Caller
from ...schemas.addresses import is_loopback
from ...schemas.errors import BadInput, Conflict, Forbidden, Refusal, Unauthenticated, Unavailable
from ...schemas.settings import Settings
from ...schemas.units import KIB, MIB
from ...store.db import Database
from ..signing import SigningKeys
from .policy import Forward, Policy
from .routing import Router
from .seals import Seals

log = logging.getLogger(__name__)

Authenticate = Callable[[str], Awaitable[Caller]]
# When the job's present owner took its name. None if the caller may read no job of that name.
OwnedSince = Callable[[Caller, str | None], Awaitable[float | None]]
Context = grpc.aio.ServicerContext[bytes, bytes]

# Temporal's own limit on a payload, and room for the rest of a request.
MAX_REQUEST_BYTES = 2 * MIB + 64 * KIB
# Open calls of one token on one server. A host needs a few; a team may run many controllers.
MAX_HOST_CALLS = 100
MAX_CALLS = 2000
# Temporal refuses a long poll that has no deadline, and ends each within about a minute.
_MAX_CALL_SECONDS = 120.0
_CLIENT_HEADERS = ("client-name", "client-version")
_ERROR_DETAILS = "grpc-status-details-bin"
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second server could bind the same port without an error.
    ("grpc.so_reuseport", 0),
    # Keepalives end the polls of a host that is cut off, so that no activity is sent to it.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Temporal's clients ping too, also while idle.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # After a restart every host polls at once. gRPC would start to cancel calls at 1,000.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
)


class TooManyCalls(Refusal):
    pass


_STATUS: dict[type[Refusal], StatusCode] = {
    BadInput: StatusCode.INVALID_ARGUMENT,
    Forbidden: StatusCode.PERMISSION_DENIED,
    TooManyCalls: StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: StatusCode.UNAUTHENTICATED,
    Unavailable: StatusCode.UNAVAILABLE,
}


async def start_gateway(
    settings: Settings,
    authenticate: Authenticate,
    owned_since: OwnedSince,
    database: Database,
    keys: SigningKeys,
) -> grpc.aio.Server:
    """Listens on `settings.gateway_listen`. Temporal need not be up yet."""
    credentials = _credentials(settings)
    if not settings.secret_key:
        log.warning("without TW_SECRET_KEY, only this process can take its activities' results")
    routes = {
        f"{settings.temporal_namespace}@{shard}": settings.temporal_of(shard)
        for shard in ["", *settings.shard_temporals]
    }
    policy = Policy(settings.temporal_namespace, Seals(keys), routes)
    router = Router(settings, database)
    gateway = _Gateway(authenticate, owned_since, policy, router, settings.request_timeout)
    timeouts = (
        ("grpc.server_handshake_timeout_ms", int(settings.request_timeout * 1000)),
        ("grpc.max_connection_idle_ms", int(settings.idle_timeout * 1000)),
    )
    server = grpc.aio.server(handlers=[gateway], options=(*_OPTIONS, *timeouts))
    try:
        if credentials:
            server.add_secure_port(settings.gateway_listen, credentials)
        else:
            server.add_insecure_port(settings.gateway_listen)
    except RuntimeError:
        raise Conflict(
            f"the gateway cannot listen on {settings.gateway_listen}: the address is in use or "
            "not this machine's"
        ) from None
    await server.start()
    return server


class _Gateway(grpc.GenericRpcHandler):
    def __init__(
        self,
        authenticate: Authenticate,
        owned_since: OwnedSince,
        policy: Policy,
        router: Router,
        request_timeout: float,
    ) -> None:
        self._authenticate = authenticate
        self._owned_since = owned_since
        self._policy = policy
        self._router = router
        self._request_timeout = request_timeout
        self._open_calls: Counter[str] = Counter()

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        # Each call has one request. As a stream, it is not read until its token has been checked.
        return grpc.stream_unary_rpc_method_handler(
            partial(self._answer, handler_call_details.method)
        )

    async def _answer(self, path: str, _: object, context: Context) -> bytes:
        details: list[tuple[str, str | bytes]] = []
        try:
            return await self._pass_on(path, context)
        except Refusal as refusal:
            known = (code for kind, code in _STATUS.items() if isinstance(refusal, kind))
            status, message = next(known, StatusCode.FAILED_PRECONDITION), str(refusal)
        except grpc.aio.AioRpcError as error:
            status, message = _as_told_to_caller(error)
            if status == error.code():
                # Clients need these details to recognize errors such as "already started".
                details = [pair for pair in error.trailing_metadata() if pair[0] == _ERROR_DETAILS]
        except Exception:
            log.exception("the gateway failed on %r", path[:200])
            status, message = StatusCode.INTERNAL, "the gateway failed: see the server's log"
        return await context.abort(status, message[:1000], tuple(details))

    async def _pass_on(self, path: str, context: Context) -> bytes:
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip():
            raise Unauthenticated("give an OpenTwine token as the Temporal client's API key")
        caller = await self._authenticate(token.strip())
        with self._counted(caller):
            forward = self._policy.admit(caller, path, await self._read(context))
            if forward is None:
                return b""
            if forward.job or (forward.reads_run and caller.entitlement):
                return await self._read_run(caller, forward, context)
            return await self._send(forward, context)

    async def _read(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(self._request_timeout):
                body = await context.read()
        except TimeoutError:
            raise Unavailable("the request did not arrive within TW_REQUEST_TIMEOUT") from None
        if not isinstance(body, bytes):
            raise BadInput("the call has no request")
        return body

    async def _read_run(self, caller: Caller, read: Forward, context: Context) -> bytes:
        """Sends a read of a job's or a rollout's run, unless the name's earlier owner began it."""
        job = read.job
        # The same refusal for another team's job as for none, so it does not show which exist.
        not_yours = Forbidden(f"this {caller.role} token may not read a job named {job}")
        since = await self._owned_since(caller, job)
        if since is None:
            raise not_yours
        request: Any = read.request
        describe = api.DescribeWorkflowExecutionRequest(
            namespace=request.namespace, execution=request.execution
        )
        described = await self._send(Forward(describe), context)
        run = api.DescribeWorkflowExecutionResponse.FromString(described).workflow_execution_info
        if run.start_time.ToNanoseconds() / 1e9 < since:
            owner = f"job {job}" if job else f"entitlement {caller.entitlement}"
            raise Forbidden(f"this run began before the present {owner} was created")
        # Read the run that was checked. A page token already names one that was.
        if not getattr(request, "next_page_token", None):
            request.execution.run_id = run.execution.run_id
        reply = await self._send(read, context)
        # The name may have changed hands during a long poll.
        if job and await self._owned_since(caller, job) != since:
            raise not_yours
        return reply

    async def _send(self, forward: Forward, context: Context) -> bytes:
        headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
        remaining = context.time_remaining()
        reply = await self._router.send(
            forward,
            _MAX_CALL_SECONDS if remaining is None else min(remaining, _MAX_CALL_SECONDS),
            [(key, headers[key]) for key in _CLIENT_HEADERS if _is_plain(headers.get(key))],
        )
        return forward.edit_reply(reply)

    @contextlib.contextmanager
    def _counted(self, caller: Caller) -> Iterator[None]:
        limit = MAX_HOST_CALLS if caller.role == "host" else MAX_CALLS
        if self._open_calls[caller.token_id] >= limit:
            raise TooManyCalls(f"this token has {limit} calls open, which is the limit")
        self._open_calls[caller.token_id] += 1
        try:
            yield
        finally:
            self._open_calls[caller.token_id] -= 1
            if not self._open_calls[caller.token_id]:
                del self._open_calls[caller.token_id]


def _as_told_to_caller(error: grpc.aio.AioRpcError) -> tuple[StatusCode, str]:
    if error.code() in (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED):
        # The caller's token is fine. If its worker were told otherwise, it would stop polling.
        log.error("Temporal refused the gateway's credentials: %s", error.details())
        return StatusCode.UNAVAILABLE, "Temporal refused the gateway's own credentials"
    if error.code() == StatusCode.UNAVAILABLE:
        return StatusCode.UNAVAILABLE, f"Temporal is unavailable: {error.details()}"
    return error.code(), error.details() or ""


def _is_plain(value: str | None) -> bool:
    return value is not None and len(value) <= 100 and value.isascii() and value.isprintable()


def _certificate(chain: bytes | None, key: bytes | None) -> grpc.ServerCertificateConfiguration:
    check_pair("TW_TLS", chain, key)
    assert chain and key
    check_gateway_certificate(chain)
    return grpc.ssl_server_certificate_configuration([(key, chain)])


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if settings.tls_cert or settings.tls_key:
        files = {"TW_TLS_CERT": settings.tls_cert, "TW_TLS_KEY": settings.tls_key}
        renewed = Renewed(files, _certificate)
        in_use = renewed.current()

        def if_renewed() -> Any:
            """gRPC calls this for each new connection."""
            nonlocal in_use
            before, in_use = in_use, renewed.current()
            return None if in_use is before else in_use

        return grpc.dynamic_ssl_server_credentials(in_use, if_renewed)
    host = settings.gateway_listen.rpartition(":")[0]
    if not settings.allow_plaintext and not is_loopback(host):
        raise BadInput(
            f"tokens would reach the gateway on {settings.gateway_listen} unencrypted: "
            "set TW_TLS_CERT and TW_TLS_KEY, or TW_ALLOW_PLAINTEXT=true"
        )
    return None
