"""What goes into the autoscaler and what comes out.

Times are seconds since the epoch. *Demand* is the job's total, never a mean per task, so that it
does not depend on the count: thousandths of a core for `cpu`, else the metric's own unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...schemas.errors import BadInput
from ...schemas.job import Autoscale

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Policy:
    min: int
    max: int
    # The demand that one task should carry.
    target: float
    forecast: bool = True
    scale_in_after: float = 1800.0
    survive_power_domain: bool = False
    # A reading older than this is ignored.
    stale_after: float = 300.0

    def __post_init__(self) -> None:
        if not 0 < self.target < math.inf:
            raise BadInput(f"the autoscale target must be above 0, not {self.target:g}")
        if not 0 <= self.min <= self.max:
            raise BadInput(f"autoscale min ({self.min}) must lie between 0 and max ({self.max})")

    @classmethod
    def from_spec(cls, spec: Autoscale, cpu_request: int) -> "Policy":
        """`cpu_request` is one task's request in thousandths of a core."""
        return cls(
            min=spec.min,
            max=spec.max,
            target=spec.target_value * (cpu_request if spec.metric == "cpu" else 1),
            forecast=spec.forecast,
            scale_in_after=spec.scale_in_after,
            survive_power_domain=spec.buffer == "power_domain",
        )


@dataclass(frozen=True)
class History:
    """Past demand, at any step, in any order, with gaps. Leave out readings that were skewed."""

    times: Sequence[float] | Floats = ()
    values: Sequence[float] | Floats = ()

    def __post_init__(self) -> None:
        if len(self.times) != len(self.values):
            raise ValueError(f"{len(self.times)} times for {len(self.values)} values")


@dataclass(frozen=True)
class Reading:
    """Live demand, measured `age` seconds ago."""

    value: float
    age: float = 0.0


@dataclass(frozen=True)
class State:
    """Store it with the count that it came with. `State(**json)` undoes `dataclasses.asdict`."""

    decided_at: float | None = None
    scaled_out_at: float | None = None
    # (time, count) of each recent need that is larger than all later ones, oldest first.
    needs: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Forecast:
    """Demand one step of the history ahead."""

    at: float
    expected: float
    # `expected` plus the headroom that past errors call for.
    upper: float


@dataclass(frozen=True)
class Decision:
    count: int
    reason: str
    forecast: Forecast | None
    state: State
    # The live reading was used, and belongs in the history.
    trusted: bool = True


@dataclass(frozen=True)
class Curve:
    """Demand over a span ahead. Empty until the job has a day of history."""

    times: tuple[float, ...] = ()
    expected: tuple[float, ...] = ()
    upper: tuple[float, ...] = ()
