"""Autoscaling: metrics, their sources, and what was decided from them."""

from datetime import datetime
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, AwareDatetime, Field, model_validator

from ..base import Message, Spec
from ..units import Text

MAX_SAMPLES = 20_000

Demand = Annotated[float, Field(ge=0, le=1e18, strict=True)]


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isascii() or not url.isprintable() or set(url) & set(" ?#"):
        raise ValueError("write the address like http://prometheus.example.com:9090")
    return url.rstrip("/").removesuffix("/api/v1/query")


class AddSource(Spec):
    url: Annotated[Text, Field(max_length=2000), AfterValidator(_check_url)]


class SourceView(Message):
    name: str
    # Without its user and password.
    url: str
    author: str
    created_at: datetime


class Sample(Spec):
    at: AwareDatetime
    value: Demand


class Push(Spec):
    value: Demand | None = Field(default=None, description="The job's total demand now.")
    samples: list[Sample] = Field(
        default_factory=list, max_length=MAX_SAMPLES, description="Past demand, to forecast from."
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.value is None and not self.samples:
            raise ValueError("give a value, or samples")
        return self


class Pushed(Message):
    recorded: int
    # Samples older than the five weeks that a forecast uses.
    too_old: int


class AutoscaleStatus(Message):
    min: int
    max: int
    reason: str
    demand: float | None
    decided_at: datetime | None


class ChartPoint(Message):
    at: datetime
    demand: float | None = None
    # Includes headroom.
    forecast: float | None = None
    count: int | None = None


class ScalingChart(Message):
    """Demand is the job's total: thousandths of a core for `cpu`, else the metric's own unit."""

    metric: str
    # The demand that one task should carry.
    target: float
    status: AutoscaleStatus
    past: list[ChartPoint]
    # The forecast, and the count that it calls for. Empty until there is a day of history.
    ahead: list[ChartPoint]
