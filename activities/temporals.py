"""Clients of the region's Temporal, and of those that shards have of their own."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, RegisterNamespaceRequest
from temporalio.client import Client, TLSConfig
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import Runtime
from temporalio.service import ConnectConfig, RPCError, RPCStatusCode, ServiceClient
from temporalio.worker import Worker

from ..formats.certificates import Renewed, check_authority, check_pair
from ..schemas.errors import Conflict, Unavailable
from ..schemas.settings import Settings

_TIMEOUT = timedelta(seconds=5)


class Temporals:
    def __init__(self, settings: Settings, region: Client) -> None:
        self._settings, self._clients = settings, {"": region}

    async def of_shard(self, shard: str) -> Client:
        """Connects when it is first needed. Raises `Unavailable` if that fails."""
        name = self._settings.temporal_of(shard)
        if name not in self._clients:
            runtime = self._clients[""].service_client.config.runtime
            self._clients[name] = await connect(self._settings.for_shard(name), runtime=runtime)
        return self._clients[name]

    @property
    def clients(self) -> list[Client]:
        return list(self._clients.values())


class RenewingClient(Client):
    """A client that can change its connection for one with renewed certificates."""

    tls: Renewed[TLSConfig | bool]

    async def renew(self) -> None:
        config, tls = self.service_client.config, self.tls.current()
        if tls != config.tls:
            self._config["service_client"] = await _open(replace(config, tls=tls))


async def renew(clients: Iterable[Client], workers: Iterable[Worker] = ()) -> None:
    """Connects anew where the certificates have changed. Calls that are under way go on."""
    for client in clients:
        before = client.service_client
        if isinstance(client, RenewingClient):
            await client.renew()
        if client.service_client is not before:
            for worker in (each for each in workers if each.client is client):
                worker.client = client


async def connect(
    settings: Settings, *, lazy: bool = False, runtime: Runtime | None = None
) -> Client:
    api_key, tls = settings.temporal_api_key, tls_towards_temporal(settings)
    config = ConnectConfig(
        settings.temporal_server,
        api_key=api_key.get_secret_value() if api_key else None,
        tls=tls.current(),
        lazy=lazy,
        runtime=runtime,
    )
    client = RenewingClient(
        await _open(config),
        namespace=settings.temporal_namespace,
        data_converter=pydantic_data_converter,
    )
    client.tls = tls
    return client


async def _open(config: ConnectConfig) -> ServiceClient:
    try:
        async with asyncio.timeout(2 * _TIMEOUT.total_seconds()):
            return await ServiceClient.connect(config)
    except (RuntimeError, TimeoutError) as error:
        raise _unavailable(config.target_host, error) from None


async def check_namespace(temporal: Client) -> None:
    """Raises `Unavailable` if Temporal does not answer, and `Conflict` if waiting cannot help."""
    name, address = temporal.namespace, temporal.service_client.config.target_host
    try:
        await temporal.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=name), timeout=_TIMEOUT
        )
    except (RPCError, RuntimeError) as error:
        status = getattr(error, "status", None)
        if status == RPCStatusCode.NOT_FOUND:
            raise Conflict(
                f"Temporal at {address} has no namespace {name}: set TW_TEMPORAL_NAMESPACE "
                "(for a shard, TW_SHARD_TEMPORALS), "
                f"or run `temporal operator namespace create --namespace {name}`"
            ) from None
        if status in (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED):
            raise Conflict(
                f"Temporal at {address} refuses access to the namespace {name} ({error}): "
                "check TW_TEMPORAL_API_KEY and TW_TEMPORAL_TLS_CERT "
                "(for a shard, TW_SHARD_TEMPORALS)"
            ) from None
        raise _unavailable(address, error) from None


async def ensure_namespace(temporal: Client) -> None:
    """Creates it if it is missing. If that is not allowed, the check says what to do."""
    request = RegisterNamespaceRequest(namespace=temporal.namespace)
    request.workflow_execution_retention_period.FromTimedelta(timedelta(days=3))
    with contextlib.suppress(RPCError):
        await temporal.workflow_service.register_namespace(request, timeout=_TIMEOUT)
    await check_namespace(temporal)


def _unavailable(address: str, error: Exception) -> Unavailable:
    return Unavailable(f"Temporal at {address} does not answer: {str(error) or 'timed out'}")


def tls_towards_temporal(settings: Settings) -> Renewed[TLSConfig | bool]:
    """Gives False if the settings ask for no TLS."""
    name = settings.temporal_tls_server_name

    def build(authority: bytes | None, chain: bytes | None, key: bytes | None) -> TLSConfig | bool:
        check_pair("TW_TEMPORAL_TLS", chain, key)
        if authority:
            host = name or settings.temporal_server.rpartition(":")[0]
            check_authority("TW_TEMPORAL_TLS_CA", authority, [host])
        if not (settings.temporal_tls or name or authority or chain):
            return False
        return TLSConfig(
            server_root_ca_cert=authority, client_cert=chain, client_private_key=key, domain=name
        )

    files = {
        "TW_TEMPORAL_TLS_CA": settings.temporal_tls_ca,
        "TW_TEMPORAL_TLS_CERT": settings.temporal_tls_cert,
        "TW_TEMPORAL_TLS_KEY": settings.temporal_tls_key,
    }
    return Renewed(files, build)
