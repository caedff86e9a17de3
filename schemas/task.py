"""The part of a job that its tasks run with. A change to any of it restarts them."""

from typing import Annotated, Literal

from pydantic import Field

from .base import Spec
from .units import MIB, Bytes, Cores, Duration, Name, Text

Port = Annotated[int, Field(ge=1, le=65535)]


class Resources(Spec):
    cpu: Cores = 0.1
    memory: Bytes = 128 * MIB
    disk: Bytes = 0
    gpu: float = Field(default=0, ge=0, le=64)
    gpu_models: list[Text] = Field(default_factory=list)
    pids: int = Field(default=4096, ge=1, le=4_194_304)

    @property
    def cpu_milli(self) -> int:
        return round(self.cpu * 1000)

    @property
    def gpu_milli(self) -> int:
        return round(self.gpu * 1000)


class File(Spec):
    text: Text
    template: bool = False
    mode: Text = "0644"


class SecretUse(Spec):
    env: Text | None = None
    file: Text | None = None


class Volume(Spec):
    path: Text
    size: Bytes = 0
    owner: Text | None = None
    movable: bool = False


class Health(Spec):
    http: Text | None = None
    port: Text | None = None
    tcp: Text | None = None
    command: list[Text] | None = None
    interval: Duration = 2.0
    timeout: Duration = 1.0
    # How long after a start failed checks go unremarked. A passed check counts at once.
    grace: Duration = 10.0
    # Failed checks in a row that make a healthy task unhealthy.
    failures: int = Field(default=2, ge=1, le=100)
    # A task that stays unhealthy this long is restarted by its agent. Default: never.
    restart_after: Duration | None = None


class Stop(Spec):
    signal: Text = "TERM"
    timeout: Duration = 30.0
    delay: Duration = 0.0


class Logs(Spec):
    max_size: Bytes = 10 * MIB
    max_files: int = Field(default=3, ge=1, le=100)


class TaskSpec(Spec):
    entitlement: Name = "default"
    type: Literal["service", "batch", "system"] = "service"
    image: Text | None = None
    command: list[Text] = Field(default_factory=list)
    args: list[Text] = Field(default_factory=list)
    user: Text | None = None
    env: dict[Text, Text] = Field(default_factory=dict)
    files: dict[Text, File] = Field(default_factory=dict)
    secrets: dict[Name, SecretUse] = Field(default_factory=dict)
    resources: Resources = Field(default_factory=Resources)
    ports: dict[Name, Literal["auto"] | Port] = Field(default_factory=dict)
    volumes: dict[Name, Volume] = Field(default_factory=dict)
    # Path in the container to path on the host, read-only. For admins' system jobs only.
    host_mounts: dict[Text, Text] = Field(default_factory=dict)
    # Jobs whose healthy endpoints are kept in the file $TW_ENDPOINTS_FILE, besides referenced ones.
    discover: list[Name] = Field(default_factory=list)
    health: Health | None = None
    stop: Stop = Field(default_factory=Stop)
    logs: Logs = Field(default_factory=Logs)
    on_host_lost: Literal["replace", "wait"] | None = None

    @property
    def waits_for_fence(self) -> bool:
        return self.on_host_lost == "wait" if self.on_host_lost else bool(self.volumes)

    @property
    def movable(self) -> bool:
        return all(volume.movable for volume in self.volumes.values())

    @property
    def disk(self) -> int:
        return self.resources.disk + sum(volume.size for volume in self.volumes.values())

    def task_part(self) -> "TaskSpec":
        """Without the fields that a job adds, so that two revisions can be compared."""
        fields = {name: getattr(self, name) for name in TaskSpec.model_fields}
        fields["on_host_lost"] = "wait" if self.waits_for_fence else "replace"
        return TaskSpec.model_construct(**fields)
