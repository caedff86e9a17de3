"""The gateway's connection to Temporal itself."""

from collections.abc import Sequence
from pathlib import Path

import grpc

from ...schemas.errors import BadInput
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
)


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self.namespace = settings.temporal_namespace
        self._channel = _open_channel(settings)
        self._metadata = [("temporal-namespace", settings.temporal_namespace)]
        if key := settings.temporal_api_key:
            self._metadata.append(("authorization", f"Bearer {key.get_secret_value()}"))

    async def call(
        self, path: str, body: bytes, timeout: float, metadata: Sequence[tuple[str, str]]
    ) -> bytes:
        """Cancelling this cancels the call, so that no task goes to a poll whose worker left."""
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(path)
        return await method(body, timeout=timeout, metadata=(*self._metadata, *metadata))


def _open_channel(settings: Settings) -> grpc.aio.Channel:
    authority = read_pem("TW_TEMPORAL_TLS_CA", settings.temporal_tls_ca)
    certificate = read_pem("TW_TEMPORAL_TLS_CERT", settings.temporal_tls_cert)
    key = read_pem("TW_TEMPORAL_TLS_KEY", settings.temporal_tls_key)
    name = settings.temporal_tls_server_name
    if bool(certificate) != bool(key):
        raise BadInput("set both TW_TEMPORAL_TLS_CERT and TW_TEMPORAL_TLS_KEY, or neither")
    if not (settings.temporal_tls or authority or certificate or name):
        return grpc.aio.insecure_channel(settings.temporal_server, _OPTIONS)
    return grpc.aio.secure_channel(
        settings.temporal_server,
        grpc.ssl_channel_credentials(authority, key, certificate),
        [*_OPTIONS, *([("grpc.ssl_target_name_override", name)] if name else [])],
    )


def read_pem(setting: str, path: Path | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{setting}: cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise BadInput(f"{setting}: {path} is not a PEM file")
    return content
