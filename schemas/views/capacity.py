"""The capacity report. CPU and GPU in thousandths, sizes in bytes."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ..base import Message, Spec
from ..units import Bytes, Cores, Text

_Watts = Annotated[float, Field(ge=0, le=1_000_000)]
_Cost = Annotated[float, Field(ge=0, le=1e12)]


class Amounts(Message):
    cpu: int = 0
    memory: int = 0
    disk: int = 0
    gpu: int = 0


class Limits(Message):
    hosts: int | None
    cpu: int | None
    memory: int | None


class PoolCapacity(Message):
    """The hosts that an entitlement uses or keeps idle, or those of the free pool."""

    hosts: int = 0
    capacity: Amounts = Field(default_factory=Amounts)
    reserved: Amounts = Field(default_factory=Amounts)
    # Free, but unusable by its jobs' tasks because another resource on the host ran out.
    stranded: Amounts = Field(default_factory=Amounts)
    lent: int = 0


class EntitlementCapacity(PoolCapacity):
    name: str
    # The entitlement whose hosts it shares, if any. Those hosts are counted there.
    shares: str | None
    quota: Limits
    # What counts against the quota.
    used: Limits
    # As agents measure it.
    cpu_measured: int
    borrowed: int
    # Idle, and on offer to borrowers.
    offered: int
    # The unreserved capacity that its hosts would have after losing their largest power domain.
    spare_after_loss: Amounts | None


class DomainLoss(Message):
    datacenter: str
    power_domain: str
    hosts_lost: int
    hosts_left: int
    capacity_left: Amounts
    # The capacity left minus current reservations. A negative value is a shortfall.
    spare: Amounts
    tasks_displaced: int
    # Job to the number of its displaced tasks that no remaining host can take.
    unplaced: dict[str, int]


class Capacity(Message):
    entitlements: list[EntitlementCapacity]
    free: PoolCapacity
    worst_loss: DomainLoss | None


class HostType(Spec):
    cores: Annotated[Cores, Field(gt=0)]
    memory: Annotated[Bytes, Field(gt=0)]
    disk: Bytes | None = Field(default=None, description="Default: as much as is needed.")
    gpus: int = Field(default=0, ge=0, le=16)
    gpu_model: Text = ""
    idle_watts: _Watts | None = None
    peak_watts: _Watts | None = None
    cost: _Cost | None = None
    core_speed: float = Field(default=1, ge=0.01, le=100, description="Today's cores are 1.")
    cost_today: _Cost | None = Field(
        default=None, description="The cost of each current host that has no label `cost`."
    )

    @model_validator(mode="after")
    def _watts_agree(self) -> Self:
        idle, peak = self.idle_watts, self.peak_watts
        if idle is not None and (peak is None or idle > peak):
            raise ValueError("idle_watts needs a peak_watts that is at least as high")
        return self


class Footprint(Message):
    hosts: int
    # The power drawn with every reserved core busy. None if it is unknown for some host.
    watts: float | None
    cost: float | None


class WhatIf(Message):
    today: Footprint
    proposed: Footprint
    # Job to the number of its tasks that do not fit the type. `proposed` leaves them out.
    unplaced: dict[str, int]
