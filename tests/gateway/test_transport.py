"""The gateway's connections: TLS on both sides, cancellation, and its refusals to start."""

import asyncio

import grpc
import pytest
import temporalio.api.workflowservice.v1 as api
from grpc import StatusCode
from temporalio.service import TLSConfig

from opentwine.schemas.errors import BadInput, Conflict
from support.certificates import self_signed
from support.gateway import running_gateway


def stand_in(method, handler):
    methods = {method: grpc.unary_unary_rpc_method_handler(handler)}
    service = "temporal.api.workflowservice.v1.WorkflowService"
    return grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, methods)])


async def test_a_poll_whose_worker_has_left_is_cancelled_upstream(claims):
    """Temporal does not show which polls are open, so a bare gRPC server stands in for it."""
    polling, ended = asyncio.Event(), asyncio.Event()

    async def hold(request, context):
        context.add_done_callback(lambda _: ended.set())
        polling.set()
        await asyncio.Event().wait()

    upstream = stand_in("PollActivityTaskQueue", hold)
    address = f"127.0.0.1:{claims.port()}"
    upstream.add_insecure_port(address)
    await upstream.start()
    poll = api.PollActivityTaskQueueRequest(namespace="default", task_queue={"name": "host/host-1"})
    try:
        async with running_gateway(address, claims.port()) as gateway:
            call = gateway.call("host-1", "PollActivityTaskQueue", poll, timeout=120)
            await asyncio.wait_for(polling.wait(), 30)
            call.cancel()
            await asyncio.wait_for(ended.wait(), 30)
    finally:
        await upstream.stop(None)


async def test_with_a_certificate_it_speaks_only_tls(temporal, claims, tmp_path):
    cert, key = self_signed(tmp_path, "gateway.test")
    async with running_gateway(
        temporal.address, claims.port(), tls_cert=cert, tls_key=key
    ) as gateway:
        tls = TLSConfig(server_root_ca_cert=cert.read_bytes(), domain="gateway.test")
        client = await gateway.client("admin", tls)
        assert (await client.count_workflows("WorkflowId = 'none'")).count == 0
        assert await gateway.status("admin", "GetSystemInfo", b"") == StatusCode.UNAVAILABLE


async def test_temporal_gets_the_gateways_credentials_and_not_the_callers(claims, tmp_path):
    """Temporal's dev server has no TLS, so a bare gRPC server stands in for it."""
    server_cert, server_key = self_signed(tmp_path, "temporal.test")
    cert, key = self_signed(tmp_path, "client.test")

    async def check_key(request, context):
        given = [value for name, value in context.invocation_metadata() if name == "authorization"]
        if given != ["Bearer right"]:
            await context.abort(StatusCode.UNAUTHENTICATED, "wrong key")
        return b""

    upstream = stand_in("GetSystemInfo", check_key)
    address = f"127.0.0.1:{claims.port()}"
    pair = (server_key.read_bytes(), server_cert.read_bytes())
    upstream.add_secure_port(address, grpc.ssl_server_credentials([pair], cert.read_bytes(), True))
    await upstream.start()
    right = {
        "temporal_tls_ca": server_cert,
        "temporal_tls_server_name": "temporal.test",
        "temporal_tls_cert": cert,
        "temporal_tls_key": key,
        "temporal_api_key": "right",
    }

    async def status(**changes):
        async with running_gateway(address, claims.port(), **right | changes) as gateway:
            return await gateway.status("admin", "GetSystemInfo", b"")

    try:
        assert await status() == StatusCode.OK
        assert await status(temporal_api_key="wrong") == StatusCode.UNAVAILABLE
        assert await status(temporal_tls_ca=cert) == StatusCode.UNAVAILABLE
        assert await status(temporal_tls_cert=None, temporal_tls_key=None) == StatusCode.UNAVAILABLE
    finally:
        await upstream.stop(None)


async def test_bad_settings_are_named(temporal, claims, tmp_path):
    cert, _ = self_signed(tmp_path, "gateway.test")
    (tmp_path / "empty").touch()
    for settings, cause in [
        ({"gateway_listen": f"0.0.0.0:{claims.port()}"}, "TW_ALLOW_PLAINTEXT"),
        ({"tls_cert": cert}, "both TW_TLS_CERT and TW_TLS_KEY"),
        ({"tls_cert": cert, "tls_key": tmp_path / "missing"}, "TW_TLS_KEY: cannot read"),
        ({"temporal_tls_ca": tmp_path / "empty"}, "TW_TEMPORAL_TLS_CA: .* not a PEM file"),
        ({"temporal_tls_cert": cert}, "both TW_TEMPORAL_TLS_CERT and"),
    ]:
        with pytest.raises(BadInput, match=cause):
            async with running_gateway(temporal.address, claims.port(), **settings):
                pass


async def test_two_gateways_cannot_share_a_port(temporal, claims):
    port = claims.port()
    async with running_gateway(temporal.address, port):
        with pytest.raises(Conflict, match="in use"):
            async with running_gateway(temporal.address, port):
                pass
