"""Settings of the control plane's processes, each read from the variable `TW_<NAME>`."""

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from .addresses import is_loopback
from .keys import ChangingKey
from .people import Grants
from .units import MIB, Bytes, Duration, Name

# The default of release 0.1.0. With less, settings that were valid then could be refused.
_LEAST_DEFAULT_SUSPECT_AFTER = 20.0


class ShardTemporal(BaseModel):
    """The `temporal_` settings of one shard. Each that is left out is the region's."""

    model_config = ConfigDict(extra="forbid")

    server: str = Field(default="", min_length=1)
    namespace: str = Field(default="", min_length=1)
    api_key: SecretStr | None = None
    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_server_name: str | None = None
    ui_url: str | None = None


_NO_OVERRIDES = ShardTemporal()


class DatabaseSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TW_", env_ignore_empty=True, extra="ignore", validate_default=False
    )

    database_url: str
    # JSON: the URL of each shard that has a database of its own. The rest use the region's.
    shard_databases: dict[Name, str] = {}


class Settings(DatabaseSettings):
    database_connections: int = Field(default=16, ge=2)
    region: Name = "local"
    # Encrypts secrets and signs task tokens and sessions. The same on every server.
    secret_key: SecretStr | None = None
    # The key that `secret_key` replaces. See `tw secret rekey`.
    old_secret_key: SecretStr | None = None

    # Temporal's own front end. (`TW_TEMPORAL_ADDRESS` is the gateway, which is for clients.)
    temporal_server: str = "127.0.0.1:7233"
    temporal_namespace: str = "default"
    temporal_api_key: SecretStr | None = None
    temporal_tls: bool = False
    temporal_tls_ca: Path | None = None
    temporal_tls_cert: Path | None = None
    temporal_tls_key: Path | None = None
    temporal_tls_server_name: str | None = None
    temporal_ui_url: str | None = None
    shard_temporals: dict[Name, ShardTemporal] = {}

    listen: str = "127.0.0.1:7700"
    gateway_listen: str = "127.0.0.1:7701"
    # Leads to this server alone. Agents try it first to open a stream for one of its clients.
    server_url: str = ""
    # For `tw broker` alone. Agents are told its URL, which by default follows from its address.
    broker_listen: str = "127.0.0.1:7702"
    broker_url: str = ""
    broker_datacenter: str = ""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plaintext: bool = False
    max_request_size: Bytes = Field(default=16 * MIB, gt=0)
    # A connection is closed if a request takes this long to arrive, or if it has none for so long.
    request_timeout: Duration = Field(default=20.0, gt=0, le=86_400)
    idle_timeout: Duration = Field(default=75.0, ge=5, le=86_400)
    # For each token on each server. 0: no limit.
    requests_per_second: int = Field(default=1000, ge=0)

    # Where browsers reach the pages. By default, the address in each request.
    public_url: str = Field(default="", pattern=r"^(https?://[^/?#@\s]+/?)?$")
    oidc_issuer: str = ""
    oidc_client_id: str = ""
    oidc_client_secret: SecretStr | None = None
    # JSON: the roles of each group, such as {"sre": "admin", "shop": "operator:shop"}.
    oidc_roles: dict[str, Grants] = {}
    oidc_scopes: str = "openid profile email"
    oidc_name_claim: str = "email"
    oidc_groups_claim: str = "groups"
    oidc_lifetime: Duration = Field(default=12 * 3600.0, gt=0)
    oidc_ca_file: Path | None = None

    keep_events: Duration = 90 * 86_400.0
    # Applies to exited attempts, submissions, ended drain requests, rollouts and revisions.
    keep_history: Duration = 7 * 86_400.0
    # A job keeps this many revisions at any age, and as many that were rolled out successfully.
    keep_revisions: int = Field(default=20, ge=2)

    # A job or a maintenance that makes no progress for this long gets an event.
    long_wait: Duration = 900.0

    heartbeat_interval: Duration = Field(default=15.0, gt=0)
    suspect_after: Duration = 45.0
    lost_after: Duration = 60.0
    # No host is declared lost while more than this share of them, and at least three, are silent.
    brake_share: float = Field(default=0.4, ge=0.001, le=1)
    # By default it grows with the fleet.
    hosts_lost_per_minute: int | None = Field(default=None, ge=0)
    # A host's Temporal worker stops after this long without an activity.
    worker_idle_timeout: Duration = Field(default=30.0, gt=0)

    # How long an unused host keeps its last profile, in case that profile is needed again.
    keep_profile_for: Duration = 600.0
    # After a host is recalled for a waiting job, it is not lent again for this long.
    owners_turn: Duration = 60.0

    # For each volume that is copied while its task runs, in bytes a second. 0: no limit.
    volume_copy_rate: Bytes = 100 * MIB
    # What a move or a restore has replaced is kept this long after the task has turned healthy.
    keep_old_volumes_for: Duration = 3600.0
    # For the dev stack: an entitlement without `backups` has a repository in this folder.
    dev_backups: Path | None = None

    autoscale_interval: Duration = Field(default=30.0, gt=0)
    # The autoscaler ignores a task's CPU use for this long after the task starts.
    autoscale_warm_up: Duration = 30.0
    # 0 turns background rebalancing off.
    rebalance_interval: Duration = 300.0
    rebalance_moves_per_hour: int = Field(default=60, ge=0)
    # The bandwidth (sent plus received) of a host that has no `network_gbps` label.
    network_gbps: float = Field(default=10.0, gt=0, allow_inf_nan=False)

    # Continue as new after this many history events, sooner than Temporal suggests.
    history_limit: int | None = Field(default=None, ge=1)

    @property
    def broker_lease(self) -> float:
        """A broker or server that has not reached the database for this long counts as down."""
        return self.suspect_after / 2

    def for_shard(self, shard: str | None) -> Self:
        """These settings, with the shard's Temporal in place of the region's."""
        own = self.shard_temporals.get(shard or "")
        given = own.model_dump(exclude_unset=True) if own else {}
        return self.model_copy(update={f"temporal_{key}": value for key, value in given.items()})

    def temporal_of(self, shard: str | None) -> str:
        """Names the shard's Temporal: "" for the region's, or else the first shard that uses it."""

        def identity(name: str) -> tuple[str, str]:
            own = self.shard_temporals.get(name, _NO_OVERRIDES)
            return own.server or self.temporal_server, own.namespace or self.temporal_namespace

        wanted = identity(shard or "")
        return next(
            name for name in ["", *sorted(self.shard_temporals)] if identity(name) == wanted
        )

    @property
    def temporals(self) -> list[str]:
        """The name of each distinct Temporal, the region's first."""
        return sorted({"", *map(self.temporal_of, self.shard_temporals)})

    def route(self, shard: str = "") -> str:
        """The namespace that leads through the gateway to a shard's Temporal, or the region's."""
        if not self.shard_temporals:
            return self.temporal_namespace
        return f"{self.temporal_namespace}@{self.temporal_of(shard)}"

    @model_validator(mode="after")
    def _joins_the_keys(self) -> Self:
        new, old = self.secret_key, self.old_secret_key
        if old:
            if not new or new.get_secret_value() == old.get_secret_value():
                raise ValueError("TW_OLD_SECRET_KEY needs a new, different key in TW_SECRET_KEY")
            self.secret_key = ChangingKey(new, old)
        return self

    @model_validator(mode="after")
    def _has_a_usable_provider(self) -> Self:
        needed = (self.oidc_issuer, self.oidc_client_id, self.oidc_roles)
        if not any(needed):
            return self
        if not all(needed):
            raise ValueError("set all of TW_OIDC_ISSUER, TW_OIDC_CLIENT_ID and TW_OIDC_ROLES")
        issuer = urlsplit(self.oidc_issuer)
        plain_is_safe = self.allow_plaintext or is_loopback(issuer.hostname or "")
        if not issuer.hostname or issuer.scheme not in ["https", *["http"] * plain_is_safe]:
            raise ValueError("TW_OIDC_ISSUER must be an address like https://id.example.com")
        return self

    @model_validator(mode="after")
    def _allows_a_missed_heartbeat(self) -> Self:
        """Shortens the defaults of `suspect_after` and the interval to fit the times given."""
        if "suspect_after" not in self.model_fields_set:
            shorter = max(_LEAST_DEFAULT_SUSPECT_AFTER, self.lost_after * 3 / 4)
            self.suspect_after = min(self.suspect_after, shorter)
        if "heartbeat_interval" not in self.model_fields_set:
            self.heartbeat_interval = min(self.heartbeat_interval, self.suspect_after / 3)
        if self.suspect_after < 2 * self.heartbeat_interval:
            raise ValueError(
                "TW_SUSPECT_AFTER must be at least twice TW_HEARTBEAT_INTERVAL, "
                "or healthy hosts would be suspected"
            )
        return self
