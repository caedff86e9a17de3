"""A job's `controller` field: a team's own, by name, or a built-in one with its settings."""

from typing import Literal

from .base import Spec
from .units import Duration, Name, Text


class Controller(Spec):
    name: Name | None = None
    builtin: Literal["etcd", "zookeeper", "probe", "shards"] | None = None
    # How long one call may take.
    timeout: Duration = 30.0
    port: Text | None = None
    http: Text | None = None
    command: list[Text] | None = None
