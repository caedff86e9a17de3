"""A host's hardware and location."""

from typing import Literal

from pydantic import Field

from .base import Message
from .text_fields import Address, Labels, Line
from .units import Name

# real: runs `tw agent`. simulated: speaks the agent's protocol but starts no process.
# inventory: has no agent; it takes placements, which never start.
HostKind = Literal["real", "simulated", "inventory"]


class HostFacts(Message):
    """One row of a fleet file, or what an agent reports. None means unknown."""

    name: Name
    kind: HostKind = "real"
    address: Address | None = None
    region: Line | None = None
    datacenter: Line | None = None
    power_domain: Line | None = None
    rack: Line | None = None
    type: Line | None = None
    cpu_milli: int | None = Field(default=None, ge=0, lt=2**31)
    memory: int | None = Field(default=None, ge=0, le=2**60)
    disk: int | None = Field(default=None, ge=0, le=2**60)
    gpus: int | None = Field(default=None, ge=0, le=16)
    gpu_model: Line | None = None
    idle_watts: float | None = Field(default=None, ge=0, le=1_000_000)
    peak_watts: float | None = Field(default=None, ge=0, le=1_000_000)
    labels: Labels = Field(default_factory=dict, max_length=1000)
