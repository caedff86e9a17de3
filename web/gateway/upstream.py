"""The gateway's connection to Temporal itself."""

import json
from collections.abc import Sequence
from pathlib import Path

import grpc
from temporalio.service import TLSConfig

from ...activities.temporals import tls_towards_temporal
from ...formats.certificates import system_authorities
from ...schemas.settings import Settings
from ...schemas.units import MIB

_OPTIONS = (
    # The default backs off for up to two minutes, long after Temporal has come back.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # If the name resolves to several front ends, spread the open polls over them.
    ("grpc.lb_policy_name", "round_robin"),
    # Temporal hangs up on a client that pings more often than every 10 s.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 128 * MIB),
    ("grpc.enable_http_proxy", 0),
    # A proxy limits the calls on one connection, nginx to 128. Further polls need another one.
    (
        "grpc.service_config",
        json.dumps({"connectionScaling": {"maxConnectionsPerSubchannel": 500}}),
    ),
    ("grpc.max_connections_per_subchannel_cap", 500),
)


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self.namespace = settings.temporal_namespace
        self._address, self._tls = settings.temporal_server, tls_towards_temporal(settings)
        self._tls_in_use = self._tls.current()
        self._channel = _open_channel(self._address, self._tls_in_use)
        self._metadata = [("temporal-namespace", settings.temporal_namespace)]
        if key := settings.temporal_api_key:
            self._metadata.append(("authorization", f"Bearer {key.get_secret_value()}"))

    async def call(
        self, path: str, body: bytes, timeout: float, metadata: Sequence[tuple[str, str]]
    ) -> bytes:
        """Cancelling this cancels the call, so that no task goes to a poll whose worker left."""
        if (tls := self._tls.current()) is not self._tls_in_use:
            # Calls on the previous channel go on. gRPC disconnects it once it has been idle.
            self._tls_in_use, self._channel = tls, _open_channel(self._address, tls)
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(path)
        return await method(body, timeout=timeout, metadata=(*self._metadata, *metadata))


def _open_channel(address: str, tls: TLSConfig | bool) -> grpc.aio.Channel:
    if not isinstance(tls, TLSConfig):
        return grpc.aio.insecure_channel(address, _OPTIONS)
    authority = tls.server_root_ca_cert
    if authority is None and (system := system_authorities()):
        authority = Path(system).read_bytes()
    return grpc.aio.secure_channel(
        address,
        grpc.ssl_channel_credentials(authority, tls.client_private_key, tls.client_cert),
        [*_OPTIONS, *([("grpc.ssl_target_name_override", tls.domain)] if tls.domain else [])],
    )
