"""The fields of a job that define its tasks. Changing any of them restarts the tasks."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from .base import Spec
from .mistakes import quoted, refuse
from .references import template_paths
from .task_rules import port_name, task_mistakes
from .text_fields import (
    Argument,
    EnvName,
    FileMode,
    FilePath,
    HostPath,
    Image,
    Line,
    MountPath,
    Signal,
    UrlPath,
    User,
)
from .units import (
    KIB,
    MIB,
    PIB,
    TIB,
    Bytes,
    Cores,
    Duration,
    Name,
    Text,
    Timeout,
    format_bytes,
    format_duration,
    within,
)


def _parse_port(value: Any) -> int | str:
    text = str(value)
    if text == "auto":
        return text
    if not re.fullmatch("[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{quoted(text)} is not a port: use auto, or a number from 1 to 65535")
    return int(text)


Port = Annotated[int, Field(ge=1, le=65535)]
_PortChoice = Annotated[Literal["auto"] | Port, BeforeValidator(_parse_port)]
# Small enough that a task's disk and volumes add up within a 64-bit column.
_Size = Annotated[Bytes, within(0, PIB, format_bytes)]


class Resources(Spec):
    cpu: Cores = 0.1
    memory: _Size = 128 * MIB
    disk: _Size = 0
    gpu: float = Field(default=0, ge=0, le=64)
    gpu_models: list[Line] = Field(default_factory=list, max_length=64)
    pids: int = Field(default=4096, ge=1, le=4_194_304)

    @field_validator("gpu")
    @classmethod
    def _whole_gpus_or_part_of_one(cls, gpu: float) -> float:
        if gpu > 1 and gpu != int(gpu):
            raise ValueError(f"{gpu} is neither whole GPUs nor a fraction of one, such as 0.5")
        if round(gpu, 3) != gpu:
            raise ValueError(f"{gpu} is finer than a thousandth of a GPU")
        return gpu

    @model_validator(mode="after")
    def _models_need_gpus(self) -> Self:
        if self.gpu_models and not self.gpu:
            refuse([(("gpu_models",), "no GPU is asked for: add gpu: 1")])
        return self

    @property
    def cpu_milli(self) -> int:
        return round(self.cpu * 1000)

    @property
    def gpu_milli(self) -> int:
        return round(self.gpu * 1000)


class File(Spec):
    text: Text
    template: bool = False
    mode: FileMode = "0644"

    @model_validator(mode="after")
    def _template_parses(self) -> Self:
        if self.template:
            try:
                template_paths(self.text)
            except ValueError as error:
                refuse([(("text",), str(error))])
        return self


class SecretUse(Spec):
    env: EnvName | None = None
    file: FilePath | None = None

    @model_validator(mode="after")
    def _goes_somewhere(self) -> Self:
        if self.env is None and self.file is None:
            raise ValueError("say where the secret goes: {env: NAME} or {file: PATH}")
        return self


class Volume(Spec):
    path: MountPath
    size: _Size = 0
    owner: User | None = None
    movable: bool = False


class Health(Spec):
    http: UrlPath | None = None
    port: Text | None = None
    tcp: Text | None = None
    command: list[Argument] | None = Field(default=None, min_length=1)
    interval: Annotated[Duration, within(0.01, 86400, format_duration)] = 2.0
    timeout: Timeout = 1.0
    # Failed checks are ignored for this long after a start. A passed check counts at once.
    grace: Duration = 10.0
    # Failed checks in a row that make a healthy task unhealthy.
    failures: int = Field(default=2, ge=1, le=100)
    # A task that stays unhealthy this long is restarted by its agent. Default: never.
    restart_after: Duration | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = [kind for kind in ("http", "tcp", "command") if getattr(self, kind) is not None]
        if len(kinds) != 1:
            given = f", not {' and '.join(kinds)}" if kinds else ""
            raise ValueError(f"a check needs exactly one of http, tcp and command{given}")
        if self.port is not None and self.http is None:
            refuse([(("port",), "goes with http only; a TCP check is written {tcp: PORT}")])
        return self


class Stop(Spec):
    signal: Signal = "TERM"
    timeout: Duration = 30.0
    delay: Duration = 0.0


class Logs(Spec):
    max_size: Annotated[Bytes, within(KIB, TIB, format_bytes)] = 10 * MIB
    max_files: int = Field(default=3, ge=1, le=100)


class TaskSpec(Spec):
    entitlement: Name = "default"
    type: Literal["service", "batch", "system"] = "service"
    image: Image | None = None
    command: list[Argument] = Field(default_factory=list)
    args: list[Argument] = Field(default_factory=list)
    user: User | None = None
    env: dict[EnvName, Argument] = Field(default_factory=dict)
    files: dict[FilePath, File] = Field(default_factory=dict)
    secrets: dict[Name, SecretUse] = Field(default_factory=dict)
    resources: Resources = Field(default_factory=Resources)
    ports: dict[Name, _PortChoice] = Field(default_factory=dict, max_length=256)
    volumes: dict[Name, Volume] = Field(default_factory=dict, max_length=64)
    # Path in the container to path on the host, read-only. For admins' system jobs only.
    host_mounts: dict[MountPath, HostPath] = Field(default_factory=dict)
    # Jobs whose healthy endpoints are kept in the file $TW_ENDPOINTS_FILE, besides referenced ones.
    discover: list[Name] = Field(default_factory=list)
    health: Health | None = None
    stop: Stop = Field(default_factory=Stop)
    logs: Logs = Field(default_factory=Logs)
    on_host_lost: Literal["replace", "wait"] | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        refuse(task_mistakes(self))
        if self.health and self.health.command is None:
            field = "port" if self.health.http else "tcp"
            name = port_name(self.ports, getattr(self.health, field))
            # The model is frozen, but it is safe to change while it is still being built.
            self.__dict__["health"] = self.health.model_copy(update={field: name})
        return self

    @property
    def waits_for_fence(self) -> bool:
        return self.on_host_lost == "wait" if self.on_host_lost else bool(self.volumes)

    @property
    def driver(self) -> str:
        return "container" if self.image else "process"

    @property
    def movable(self) -> bool:
        return all(volume.movable for volume in self.volumes.values())

    @property
    def disk(self) -> int:
        return self.resources.disk + sum(volume.size for volume in self.volumes.values())

    def task_part(self) -> "TaskSpec":
        """Returns only the TaskSpec fields, to check whether two revisions run the same tasks."""
        fields = {name: getattr(self, name) for name in TaskSpec.model_fields}
        fields["on_host_lost"] = "wait" if self.waits_for_fence else "replace"
        return TaskSpec.model_construct(**fields)
