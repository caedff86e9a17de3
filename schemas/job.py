"""`kind: job`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from .base import Spec, added
from .controller import Controller
from .cron import check_cron
from .job_rules import job_mistakes
from .mistakes import quoted, refuse, repeats
from .task import TaskSpec
from .text_fields import Alias, Labels
from .units import Duration, Name, Share, Text, Timeout, share_of

MAX_COUNT = 100_000
_DECIMAL = r"([0-9]{1,20}(\.[0-9]{1,20})?|\.[0-9]{1,20})"

Domain = Literal["datacenter", "power_domain", "rack", "host"]
DEFAULT_SPREAD: tuple[Domain, ...] = ("datacenter", "power_domain", "rack")


class Update(Spec):
    max_unavailable: Share = "10%"
    max_surge: Share = 0
    canary: Share = 0
    min_healthy: Duration = 3.0
    progress_deadline: Timeout = 600.0
    auto_revert: bool = False

    @model_validator(mode="after")
    def _can_make_progress(self) -> Self:
        if not share_of(self.max_unavailable, 1) and not self.surges:
            cause = "with 0, no task could ever be updated: raise it, or set max_surge"
            refuse([(("max_unavailable",), cause)])
        return self

    @property
    def surges(self) -> bool:
        return share_of(self.max_surge, 1) > 0


class Placement(Spec):
    require: Labels = Field(default_factory=dict)
    prefer: Labels = Field(default_factory=dict)
    spread: list[Domain] = Field(default_factory=lambda: list(DEFAULT_SPREAD))
    max_per_host: int | None = Field(default=None, ge=1, le=MAX_COUNT)
    max_per_rack: int | None = Field(default=None, ge=1, le=MAX_COUNT)
    # For admins' system jobs: every host of the region, whoever owns it.
    whole_fleet: bool = False

    @model_validator(mode="after")
    def _spreads_over_each_domain_once(self) -> Self:
        refuse((("spread", at), "is listed twice") for at, _ in repeats(enumerate(self.spread)))
        return self


class PrometheusMetric(Spec):
    prometheus: Name
    query: Text = Field(min_length=1)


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

    @field_validator("metric", mode="before")
    @classmethod
    def _choose_metric(cls, value: Any) -> Any:
        """Picks one form, or pydantic would report errors for all three forms of the union."""
        if value == "cpu" or isinstance(value, PrometheusMetric | PushedMetric):
            return value
        if not isinstance(value, dict):
            raise ValueError("use cpu, {prometheus: NAME, query: QUERY} or {pushed: NAME}")
        return (PushedMetric if "pushed" in value else PrometheusMetric).model_validate(value)

    @model_validator(mode="after")
    def _has_a_range_and_a_target(self) -> Self:
        if self.min > self.max:
            refuse([(("min",), f"{self.min} is more than max, {self.max}")])
        if self.metric == "cpu":
            valid = re.fullmatch(_DECIMAL + " ?%", self.target) and 0 < self.target_value <= 1
            form = "a share of the task's cpu: write it like 60%, above 0% and up to 100%"
        else:
            number = re.fullmatch(_DECIMAL + "([eE][+-]?[0-9]{1,2})?", self.target)
            valid = number and self.target_value > 0
            form = "a number above 0: give the metric's value for one task, like 200"
        if not valid:
            refuse([(("target",), f"{quoted(self.target)} is not {form}")])
        return self

    @property
    def target_value(self) -> float:
        """For `cpu` a fraction of the task's request, such as 0.6; else the number."""
        if self.metric == "cpu":
            return float(self.target.removesuffix("%")) / 100
        return float(self.target)


class Region(Spec):
    name: Name
    count: int | None = Field(default=None, ge=0, le=MAX_COUNT)
    bake: Duration = 0.0


class JobSpec(TaskSpec):
    kind: Literal["job"] = "job"
    name: Name
    aliases: list[Alias] = added([], max_length=32)
    labels: Labels = added({}, max_length=64)
    after: list[Name] = added([], max_length=64)
    count: int = Field(default=1, ge=0, le=MAX_COUNT)
    update: Update = Field(default_factory=Update)
    placement: Placement = Field(default_factory=Placement)
    controller: Controller | None = None
    autoscale: Autoscale | None = None
    regions: list[Region] = Field(default_factory=list)
    gang: bool = False
    retries: int = Field(default=0, ge=0, le=1000)
    schedule: Annotated[Text, AfterValidator(check_cron)] | None = None

    @model_validator(mode="after")
    def _job_fields_agree(self) -> Self:
        refuse(job_mistakes(self))
        return self
