"""Clients of the region's Temporal, and of those that shards have of their own."""

import asyncio
from datetime import timedelta
from pathlib import Path

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, TLSConfig
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import Runtime
from temporalio.service import RPCError, RPCStatusCode

from ..schemas.errors import BadInput, Conflict, Unavailable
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


async def connect(
    settings: Settings, *, lazy: bool = False, runtime: Runtime | None = None
) -> Client:
    api_key = settings.temporal_api_key
    try:
        async with asyncio.timeout(2 * _TIMEOUT.total_seconds()):
            return await Client.connect(
                settings.temporal_server,
                namespace=settings.temporal_namespace,
                api_key=api_key.get_secret_value() if api_key else None,
                tls=_tls(settings),
                data_converter=pydantic_data_converter,
                lazy=lazy,
                runtime=runtime,
            )
    except (RuntimeError, TimeoutError) as error:
        raise _unavailable(settings.temporal_server, error) from None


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


def _unavailable(address: str, error: Exception) -> Unavailable:
    return Unavailable(f"Temporal at {address} does not answer: {str(error) or 'timed out'}")


def _tls(settings: Settings) -> TLSConfig | bool:
    files = (settings.temporal_tls_ca, settings.temporal_tls_cert, settings.temporal_tls_key)
    if not (settings.temporal_tls or settings.temporal_tls_server_name or any(files)):
        return False
    if bool(settings.temporal_tls_cert) != bool(settings.temporal_tls_key):
        raise BadInput("set both TW_TEMPORAL_TLS_CERT and TW_TEMPORAL_TLS_KEY, or neither")
    authority, certificate, key = map(_read, files)
    return TLSConfig(
        server_root_ca_cert=authority,
        client_cert=certificate,
        client_private_key=key,
        domain=settings.temporal_tls_server_name,
    )


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
