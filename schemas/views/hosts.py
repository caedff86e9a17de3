"""Hosts."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from ..base import Message, Spec
from ..inventory import HostFacts
from .recovery import StrayView

MAX_IMPORT = 10_000

HostState = Literal[
    "expected", "healthy", "suspect", "lost", "draining", "drained", "maintenance", "retired"
]
HostHealth = Literal["healthy", "suspect", "lost", "expected", "retired"]
HostDrain = Literal["draining", "drained", "maintenance", "quarantined"]
HostGroup = Literal["free", "lent", "cordoned", "over_committed"]


class HostView(Message):
    """`cpu` is in thousandths of a core, `memory` and `disk` in bytes."""

    name: str
    datacenter: str
    power_domain: str
    rack: str
    # One word for `health` and `drain`, which are two facts. `drain` is empty if it has none.
    state: str
    health: str = ""
    drain: str = ""
    # Its owner. None: the free pool.
    entitlement: str | None
    profile: str | None
    lent_to: str | None
    # Why the host is cordoned (takes no new tasks). Empty if it is not.
    closed: str
    fenced: bool
    kind: str
    address: str
    type: str
    cpu: int
    cpu_used: int
    memory: int
    memory_used: int
    # What its profile takes for huge pages. It is not part of `memory`.
    huge_pages: int = 0
    disk: int
    disk_used: int
    gpus: int
    # The number of tasks placed here, not counting system jobs.
    tenants: int
    # It has less than its tasks reserve.
    over_committed: bool = False


class HostTask(Message):
    job: str
    index: int
    entitlement: str
    # A task's state, or `reserved` if it has not started here yet, or `volume` if only its data is
    # here.
    state: str
    healthy: bool
    condition: str = ""
    cpu: int
    memory: int
    disk: int
    ports: dict[str, int]
    # Its job was deleted, and has kept this volume.
    deleted: bool = False


class HostHold(Message):
    owner: str
    cause: str
    impact: str
    phase: str
    starts_at: datetime
    ends_at: datetime | None
    deadline: datetime | None
    note: str = ""


class HostUsage(Message):
    cpu_milli: int = 0
    memory: int = 0
    network_bytes_per_second: int = 0


class HostStatus(HostView):
    region: str
    labels: dict[str, str]
    gpu_model: str
    drivers: list[str]
    features: list[str] = Field(default_factory=list)
    actions: list[str]
    agent_version: str
    state_since: datetime
    health_since: datetime | None = None
    drain_since: datetime | None = None
    # What its drain waits for, or why it is quarantined.
    drain_reason: str = ""
    # What its agent reports, where an import overrules that.
    conflicts: list[str] = Field(default_factory=list)
    seen_at: datetime | None
    usage: HostUsage | None
    profile_fault: str
    # The profile was applied to a private copy of /proc/sys and /sys, as on a dev host.
    profile_private: bool = False
    # The switch that is under way, or why the last one failed.
    switching: str = ""
    holds: list[HostHold]
    # Only those that the caller may see.
    tasks: list[HostTask]
    strays: list[StrayView] = Field(default_factory=list)


class ImportHosts(Spec):
    hosts: list[HostFacts] = Field(min_length=1, max_length=MAX_IMPORT)
    replace: bool = Field(
        default=False, description="Drop the labels and places of earlier imports that this lacks."
    )


class Imported(Message):
    added: int
    updated: int


class Failover(Message):
    # Why silent hosts are not being declared lost. Empty while the brake is off.
    brake: str
    suspect: int
    lost: int
