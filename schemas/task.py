"""The fields of a job that define its tasks. A change to one restarts or reloads them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from .backups import Backup
from .base import Spec, added
from .checks import Check, Health
from .features import features_of
from .mistakes import quoted, refuse
from .parts import MOST_PARTS_OF_A_KIND, InitStep, Sidecar
from .references import template_paths
from .reloading import OnChange
from .task_rules import port_name, task_mistakes
from .text_fields import (
    Argument,
    Capability,
    EnvName,
    FileMode,
    FilePath,
    HostPath,
    Image,
    Line,
    MountPath,
    Signal,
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
    format_bytes,
    within,
)


def _parse_number(value: Any, advice: str = "use") -> int:
    text = str(value)
    if not re.fullmatch("[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{quoted(text)} is not a port: {advice} a number from 1 to 65535")
    return int(text)


Port = Annotated[int, Field(ge=1, le=65535)]


class PortMapping(Spec):
    to: Annotated[Port, BeforeValidator(lambda value: _parse_number(value))]
    # Default: any free port.
    host: Annotated[Port, BeforeValidator(lambda value: _parse_number(value))] | None = None


def _parse_port(value: Any) -> PortMapping | int | str:
    """Left to itself, a union would report the mistakes of all three forms."""
    if isinstance(value, dict | PortMapping):
        return PortMapping.model_validate(value)
    return "auto" if value == "auto" else _parse_number(value, "use auto, or")


_PortChoice = Annotated[Literal["auto"] | Port | PortMapping, BeforeValidator(_parse_port)]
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
    on_change: OnChange = added("restart")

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
    on_change: OnChange = added("restart")

    @model_validator(mode="after")
    def _goes_somewhere(self) -> Self:
        if self.env is None and self.file is None:
            raise ValueError("say where the secret goes: {env: NAME} or {file: PATH}")
        if self.env and self.on_change != "restart":
            cause = "cannot go with env, since a running task's variables cannot change"
            refuse([(("on_change",), cause)])
        return self


class Volume(Spec):
    path: MountPath
    size: _Size = 0
    owner: User | None = None
    movable: bool = False
    # Only the control plane reads these two, so a change to them restarts nothing.
    copy_on_move: bool = added(False)
    backup: Backup | None = added()


class Capabilities(Spec):
    add: list[Capability] = Field(default_factory=list, max_length=64)
    drop: list[Capability] = Field(default_factory=list, max_length=64)

    @model_validator(mode="after")
    def _adds_by_name(self) -> Self:
        if "ALL" in self.add:
            refuse([(("add",), "cannot hold ALL: name the capabilities that the task needs")])
        refuse((("drop",), f"{name} is added too") for name in self.drop if name in self.add)
        return self


class Stop(Spec):
    signal: Signal = "TERM"
    timeout: Duration = 30.0
    delay: Duration = 0.0

    @property
    def names_signal(self) -> bool:
        """If not, an image's STOPSIGNAL applies. Equality ignores this, as 0.1.0 stored TERM."""
        return "signal" in self.model_fields_set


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
    workdir: HostPath | None = added()
    hostname: Line | None = added()
    read_only: bool = added(False)
    capabilities: Capabilities | None = added()
    env: dict[EnvName, Argument] = Field(default_factory=dict)
    files: dict[FilePath, File] = Field(default_factory=dict)
    secrets: dict[Name, SecretUse] = Field(default_factory=dict)
    resources: Resources = Field(default_factory=Resources)
    network: Literal["host", "private"] = added("host")
    ports: dict[Name, _PortChoice] = Field(default_factory=dict, max_length=256)
    volumes: dict[Name, Volume] = Field(default_factory=dict, max_length=64)
    # Folders that last as long as an attempt, by name, with their paths in a container.
    scratch: dict[Name, MountPath] = added({}, max_length=64)
    init: list[InitStep] = added([], max_length=MOST_PARTS_OF_A_KIND)
    sidecars: list[Sidecar] = added([], max_length=MOST_PARTS_OF_A_KIND)
    # Path in the container to path on the host, read-only. For admins' system jobs only.
    host_mounts: dict[MountPath, HostPath] = Field(default_factory=dict)
    # Jobs whose healthy endpoints are kept in the file $TW_ENDPOINTS_FILE, besides referenced ones.
    discover: list[Name] = Field(default_factory=list)
    health: Health | None = None
    liveness: Check | None = added()
    stop: Stop = Field(default_factory=Stop)
    logs: Logs = Field(default_factory=Logs)
    on_host_lost: Literal["replace", "wait"] | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        refuse(task_mistakes(self))
        for field, check in self.checks.items():
            if check.command is None:
                name = port_name(self, getattr(check, check.port_field))
                # The model is frozen, but it is safe to change while it is still being built.
                self.__dict__[field] = check.model_copy(update={check.port_field: name})
        return self

    def to_apply(self) -> dict[str, Any]:
        document = self.document()
        if self.image and not self.stop.names_signal:
            del document["stop"]["signal"]
        return document

    @property
    def checks(self) -> dict[str, Check]:
        both = {"health": self.health, "liveness": self.liveness}
        return {field: check for field, check in both.items() if check}

    @property
    def host_ports(self) -> dict[str, int | Literal["auto"]]:
        """The ports that a task takes on its host."""
        return {
            name: (port.host or "auto") if isinstance(port, PortMapping) else port
            for name, port in self.ports.items()
        }

    @property
    def fixed_ports(self) -> list[int]:
        return [port for port in self.host_ports.values() if port != "auto"]

    def inner_ports(self, on_host: Mapping[str, int]) -> dict[str, int]:
        """The ports on which a task listens, given those that it has on its host."""
        mapped = {n: port.to for n, port in self.ports.items() if isinstance(port, PortMapping)}
        return {name: mapped.get(name, port) for name, port in on_host.items()}

    @property
    def features(self) -> frozenset[str]:
        return features_of(self)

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
    def parts(self) -> dict[str, InitStep | Sidecar]:
        """In the order of their starts."""
        return {step.name: step for step in self.init} | {each.name: each for each in self.sidecars}

    def of_part(self, name: str) -> "TaskSpec":
        """The spec that a driver runs an init step or a sidecar with."""
        part = self.parts[name]
        own = part.model_dump(include={"image", "user", "workdir", "read_only"}, exclude_none=True)
        # Another image may have neither the job's user nor its folder.
        is_other = part.image not in (None, self.image)
        changes: dict[str, Any] = {"user": None, "workdir": None} if is_other else {}
        limits = dict(part.resources) if part.resources else {}
        changes |= own | {
            "command": part.command,
            "args": part.args,
            "env": self.env | part.env,
            "resources": self.resources.model_copy(update=limits),
            "stop": Stop(**part.stop.model_dump(exclude_none=True)),
        }
        return self.model_copy(update=changes | {"init": [], "sidecars": []})

    @property
    def images(self) -> list[str]:
        """Each image once, the job's own first."""
        named = (self.image, *(part.image for part in self.parts.values()))
        return [image for image in dict.fromkeys(named) if image]

    @property
    def cpu_milli(self) -> int:
        return self._reserved("cpu_milli")

    @property
    def memory(self) -> int:
        return self._reserved("memory")

    def _reserved(self, resource: str) -> int:
        """Sidecars run beside the main process, and each init step runs alone."""
        amount: int = getattr(self.resources, resource)
        for sidecar in self.sidecars:
            amount += getattr(sidecar.resources, resource)
        for step in self.init:
            amount = max(amount, getattr(step.resources or self.resources, resource))
        return amount

    @property
    def longest_stop(self) -> float:
        return self.stop.delay + self.stop.timeout + sum(s.stop.timeout for s in self.sidecars)

    @property
    def copies_on_move(self) -> bool:
        return any(volume.copy_on_move for volume in self.volumes.values())

    @property
    def backups(self) -> dict[str, Backup]:
        return {name: volume.backup for name, volume in self.volumes.items() if volume.backup}

    @property
    def disk(self) -> int:
        return self.resources.disk + sum(volume.size for volume in self.volumes.values())

    def task_part(self) -> "TaskSpec":
        """Returns only the TaskSpec fields, to check whether two revisions run the same tasks."""
        fields = {name: getattr(self, name) for name in TaskSpec.model_fields}
        fields["on_host_lost"] = "wait" if self.waits_for_fence else "replace"
        unset = {"copy_on_move": False, "backup": None}
        fields["volumes"] = {n: v.model_copy(update=unset) for n, v in self.volumes.items()}
        return TaskSpec.model_construct(**fields)
