"""What a host is and where it stands."""

from typing import Literal

from pydantic import Field

from .base import Message
from .units import Name, Text

# real: runs `tw agent`. simulated: speaks the agent's protocol but starts no process.
# inventory: has no agent; it takes placements, which never start.
HostKind = Literal["real", "simulated", "inventory"]


class HostFacts(Message):
    """One row of a fleet file, or what an agent reports. None means "not said"."""

    name: Name
    kind: HostKind = "real"
    address: Text | None = None
    region: Text | None = None
    datacenter: Text | None = None
    power_domain: Text | None = None
    rack: Text | None = None
    type: Text | None = None
    cpu_milli: int | None = Field(default=None, ge=0, lt=2**31)
    memory: int | None = Field(default=None, ge=0, le=2**60)
    disk: int | None = Field(default=None, ge=0, le=2**60)
    gpus: int | None = Field(default=None, ge=0, le=16)
    gpu_model: Text | None = None
    idle_watts: float | None = Field(default=None, ge=0)
    peak_watts: float | None = Field(default=None, ge=0)
    labels: dict[Text, Text] = Field(default_factory=dict)
