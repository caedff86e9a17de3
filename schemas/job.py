"""`kind: job`."""

from typing import Literal

from pydantic import Field

from .base import Spec
from .controller import Controller
from .task import TaskSpec
from .units import Duration, Name, Share, Text

MAX_COUNT = 100_000

Domain = Literal["datacenter", "power_domain", "rack", "host"]
DEFAULT_SPREAD: tuple[Domain, ...] = ("datacenter", "power_domain", "rack")


class Update(Spec):
    max_unavailable: Share = "10%"
    max_surge: Share = 0
    canary: Share = 0
    min_healthy: Duration = 3.0
    progress_deadline: Duration = 600.0
    auto_revert: bool = False


class Placement(Spec):
    require: dict[Text, Text] = Field(default_factory=dict)
    prefer: dict[Text, Text] = Field(default_factory=dict)
    spread: list[Domain] = Field(default_factory=lambda: list(DEFAULT_SPREAD))
    max_per_host: int | None = Field(default=None, ge=1)
    max_per_rack: int | None = Field(default=None, ge=1)
    # For admins' system jobs: every host of the region, whoever owns it.
    whole_fleet: bool = False


class PrometheusMetric(Spec):
    prometheus: Name
    query: Text


class PushedMetric(Spec):
    pushed: Name


class Autoscale(Spec):
    min: int = Field(ge=0, le=MAX_COUNT)
    max: int = Field(ge=1, le=MAX_COUNT)
    metric: Literal["cpu"] | PrometheusMetric | PushedMetric = "cpu"
    # Per task: for `cpu` a percentage of the task's request, else a number in the metric's unit.
    target: Text
    forecast: bool = True
    scale_in_after: Duration = 1800.0
    buffer: Literal["none", "power_domain"] = "none"


class Region(Spec):
    name: Name
    count: int | None = Field(default=None, ge=0, le=MAX_COUNT)
    bake: Duration = 0.0


class JobSpec(TaskSpec):
    kind: Literal["job"] = "job"
    name: Name
    count: int = Field(default=1, ge=0, le=MAX_COUNT)
    update: Update = Field(default_factory=Update)
    placement: Placement = Field(default_factory=Placement)
    controller: Controller | None = None
    autoscale: Autoscale | None = None
    regions: list[Region] = Field(default_factory=list)
    gang: bool = False
    retries: int = Field(default=0, ge=0, le=1000)
    schedule: Text | None = None
