"""A task's `health` and `liveness` checks."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from .base import Spec, added
from .mistakes import refuse
from .text_fields import Argument, HeaderName, Line, UrlPath
from .units import Duration, Text, Timeout, format_duration, within


class Check(Spec):
    http: UrlPath | None = None
    https: UrlPath | None = added()
    headers: dict[HeaderName, Line] = added({}, max_length=64)
    port: Text | None = None
    tcp: Text | None = None
    command: list[Argument] | None = Field(default=None, min_length=1)
    interval: Annotated[Duration, within(0.01, 86400, format_duration)] = 2.0
    timeout: Timeout = 1.0
    # Failed checks are ignored for this long after a start. A passed check counts at once.
    grace: Duration = 10.0
    # How many checks in a row must fail for the failure to count.
    failures: int = Field(default=2, ge=1, le=100)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = [k for k in ("http", "https", "tcp", "command") if getattr(self, k) is not None]
        if len(kinds) != 1:
            given = f", not {' and '.join(kinds)}" if kinds else ""
            raise ValueError(f"a check needs exactly one of http, https, tcp and command{given}")
        if self.port is not None and not self.path:
            cause = "goes with http and https only; a TCP check is written {tcp: PORT}"
            refuse([(("port",), cause)])
        if self.headers and not self.path:
            refuse([(("headers",), "goes with http and https only")])
        return self

    @property
    def path(self) -> str | None:
        return self.http or self.https

    @property
    def port_field(self) -> str:
        """The field that names the port. A command check has no port."""
        return "port" if self.path else "tcp"


class Health(Check):
    # A task that stays unhealthy this long is restarted by its agent. Default: never.
    restart_after: Duration | None = None
