"""A task's parts: the init steps that run before its main process, and the sidecars beside it."""

from typing import Annotated, Literal

from pydantic import Field

from .base import Message, Spec
from .text_fields import Argument, EnvName, HostPath, Image, Signal, User
from .units import MIB, PIB, Bytes, Cores, Duration, Name, Text, format_bytes, within

MOST_PARTS_OF_A_KIND = 16

PartKind = Literal["init", "sidecar"]
# backoff: it crashed or could not start, and the agent will try again.
# succeeded and failed are for init steps, and only a batch task's step fails for good.
PartState = Literal["waiting", "running", "backoff", "succeeded", "failed", "stopped"]


class PartResources(Spec):
    cpu: Annotated[Cores, Field(ge=0.001)] = 0.1
    memory: Annotated[Bytes, within(MIB, PIB, format_bytes)] = 128 * MIB

    @property
    def cpu_milli(self) -> int:
        return round(self.cpu * 1000)


class PartStop(Spec):
    # Default: the image's STOPSIGNAL, else TERM.
    signal: Signal | None = None
    timeout: Duration = 10.0


class Part(Spec):
    name: Name
    # Default: the job's image, and then also its user and workdir.
    image: Image | None = None
    command: list[Argument] = Field(default_factory=list)
    args: list[Argument] = Field(default_factory=list)
    # Added to the job's.
    env: dict[EnvName, Argument] = Field(default_factory=dict)
    user: User | None = None
    workdir: HostPath | None = None
    # Default: the job's.
    read_only: bool | None = None
    stop: PartStop = Field(default_factory=PartStop)


class InitStep(Part):
    # Default: the job's, which nothing else uses at that time.
    resources: PartResources | None = None


class Sidecar(Part):
    resources: PartResources = Field(default_factory=PartResources)


class PartStatus(Message):
    """How a part is, as its agent reports it and as the API shows it."""

    name: Name
    kind: PartKind
    state: PartState = "waiting"
    pid: int | None = Field(default=None, ge=0, lt=2**31)
    restarts: int = Field(default=0, ge=0, lt=2**31)
    # Of the last exit; 128 + N for signal N.
    exit_code: int | None = Field(default=None, ge=-(2**31), lt=2**31)
    # Why its last run ended, or why it cannot start.
    reason: Text = Field(default="", max_length=2000)
