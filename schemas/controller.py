"""A job's `controller` field: a team's own, by name, or a built-in one with its settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .base import Spec, added
from .units import Bytes, Duration, Name, Share, Text

_SETTINGS = {
    None: (),
    "etcd": ("port", "tls", "auth"),
    "zookeeper": ("port", "tls", "reconfig"),
    "patroni": ("port", "tls", "auth", "max_lag"),
    "probe": ("port", "tls", "auth", "http", "command", "drain"),
    "shards": ("port", "tls", "auth", "http", "shards", "max_down", "max_down_per_shard"),
}
_FOR_ALL = ("name", "builtin", "timeout")


def _check_path(path: str) -> str:
    if not re.fullmatch("/[!-~]*", path):
        raise ValueError(
            f"{path[:80]!r} is not a path on the task: write it like /safe-to-stop, with no spaces"
        )
    return path


UrlPath = Annotated[Text, AfterValidator(_check_path)]
Command = Annotated[list[Text], Field(min_length=1)]


class Drain(Spec):
    """A hook that the `probe` controller calls on a task. The task may stop once it succeeds."""

    http: UrlPath | None = None
    # Default: the controller's port.
    port: Text | None = None
    command: Command | None = None

    @model_validator(mode="after")
    def _one_way_to_call(self) -> Self:
        if (self.http is None) == (self.command is None):
            raise ValueError("a drain hook needs exactly one of http and command")
        if self.command and self.port is not None:
            raise ValueError("port goes with http, not with command")
        return self


def _check_secret_name(value: object) -> object:
    # The usual message would repeat the value.
    if isinstance(value, str) and not re.fullmatch("[a-z0-9][a-z0-9-]{0,62}", value):
        raise ValueError(
            "must be the name of a secret, not a path or the value: store that with `tw secret set`"
        )
    return value


SecretName = Annotated[Name, BeforeValidator(_check_secret_name)]


class Tls(Spec):
    """How a built-in controller checks the tasks' certificates, and which one it shows them."""

    # Default: the authorities that the scheduler's system trusts.
    ca: SecretName | None = None
    cert: SecretName | None = None
    key: SecretName | None = None
    # The name that a task's certificate must have. Default: its host's address.
    server_name: Text | None = None

    def name_of(self, index: int, host: str) -> str | None:
        name = (self.server_name or "").replace("${task.index}", str(index))
        return name.replace("${host.name}", host) or None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both cert and key")
        name = self.name_of(0, "host") or ""
        if self.server_name is not None and not re.fullmatch(
            r"[\w-]{1,63}(\.[\w-]{1,63})*", name, re.A
        ):
            raise ValueError(
                "server_name must be a host name, which may use ${task.index} and ${host.name}"
            )
        return self


class Auth(Spec):
    """Who a built-in controller logs in as."""

    user: Annotated[Text, Field(min_length=1)] | None = None
    password: SecretName | None = None
    # Sent as a bearer token.
    token: SecretName | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if not (self.user is None) == (self.password is None) != (self.token is None):
            raise ValueError("auth needs either user and password, or token")
        return self


class Controller(Spec):
    name: Name | None = None
    builtin: Literal["etcd", "zookeeper", "patroni", "probe", "shards"] | None = None
    # How long one call may take.
    timeout: Duration = 30.0
    port: Text | None = None
    http: UrlPath | None = None
    command: Command | None = None
    drain: Drain | None = None
    # Run inside a healthy member's task, followed by the arguments of ZooKeeper's `reconfig`.
    reconfig: Command | None = None
    # The shards that each task holds, by the task's index.
    shards: dict[Annotated[int, Field(ge=0)], list[Text]] | None = None
    # Default: the job's max_unavailable alone.
    max_down: Share | None = None
    # Default: 1.
    max_down_per_shard: int | None = Field(default=None, ge=1)
    tls: Tls | None = added()
    auth: Auth | None = added()
    # How much of the primary's log a replica may have yet to replay. Default: none.
    max_lag: Bytes | None = added()

    def secrets_needed(self) -> set[str]:
        tls, auth = self.tls or Tls(), self.auth
        named = (tls.ca, tls.cert, tls.key, *((auth.password, auth.token) if auth else ()))
        return {name for name in named if name}

    def ports_needed(self) -> list[str]:
        """The names that the job must declare under `ports`."""
        named = (self.port, self.drain.port if self.drain else None)
        return list(dict.fromkeys(name for name in named if name is not None))

    @model_validator(mode="after")
    def _settings_fit(self) -> Self:
        if (self.name is None) == (self.builtin is None):
            raise ValueError("a controller needs exactly one of name and builtin")
        if not 1 <= self.timeout <= 3600:
            raise ValueError("a controller's timeout must be between 1s and 1h")
        allowed = (*_FOR_ALL, *_SETTINGS[self.builtin])
        for setting in type(self).model_fields:
            if setting not in allowed and getattr(self, setting) is not None:
                owner = f"the {self.builtin} controller" if self.builtin else "a named controller"
                takes = ", ".join(allowed[2:])
                raise ValueError(f"{setting} is not a setting of {owner}, which takes {takes}")
        if self.builtin == "probe" and (self.http is None) == (self.command is None):
            raise ValueError("the probe controller needs exactly one of http and command")
        if self.builtin == "shards" and (self.http is None) == (self.shards is None):
            raise ValueError("the shards controller needs exactly one of shards and http")
        if self.max_down in (0, "0%"):
            raise ValueError("max_down must let at least one task go down")
        if self.builtin in ("etcd", "patroni") and self.auth and self.auth.token:
            raise ValueError(f"{self.builtin} takes a user and a password, not a token")
        calls_http = self.http or (self.drain and self.drain.http)
        if self.builtin in ("probe", "shards") and (self.tls or self.auth) and not calls_http:
            raise ValueError("tls and auth go with http, which is not set")
        drain_shares_port = bool(self.drain and self.drain.http and self.drain.port is None)
        if self.http or drain_shares_port:
            if self.port is None:
                raise ValueError("http needs port: the name of one of the job's ports")
        elif self.port is not None and self.builtin in ("probe", "shards"):
            raise ValueError("port goes with http, which is not set")
        return self
