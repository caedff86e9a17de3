"""The rebalancer's plans, and power limits and readings."""

from typing import Annotated, Literal

from pydantic import Field

from ..base import Message, Spec
from ..text_fields import Line
from ..units import Name

Level = Literal["rack", "power_domain"]


class RebalanceNow(Spec):
    dry_run: bool = False


class MoveView(Message):
    job: str
    task: int
    source: str
    destination: str
    # power, heat, spread or fragmentation.
    cause: str
    reason: str
    # Its two hosts trade owners.
    swap: bool = False
    # The move was requested. False in a dry run, or if the job changed in the meantime.
    requested: bool = False


class ScoreView(Message):
    watts_over: float
    hot_hosts: int
    # Total use above the hosts' limits, measured in hosts.
    heat: float
    # Pairs of one job's tasks that share a failure domain.
    crowding: int
    hosts_in_use: int


class Rebalanced(Message):
    dry_run: bool
    moves: list[MoveView]
    gain: str
    before: ScoreView
    after: ScoreView
    unresolved: list[str]
    # What the hourly move budget has left.
    budget_left: int


class SetPowerLimit(Spec):
    level: Level
    name: Annotated[Line, Field(min_length=1, max_length=200)]
    datacenter: Annotated[Line, Field(max_length=200)] = Field(
        default="", description="Default: wherever that name is used."
    )
    watts: float | None = Field(gt=0, le=1e12, description="null removes the limit.")


class PowerLimitView(Message):
    level: Level
    name: str
    datacenter: str
    watts: float
    # Watts drawn. If several racks or power domains have this name, the highest of them.
    drawn: float


class PushPower(Spec):
    watts: dict[Name, Annotated[float, Field(ge=0, le=1_000_000)]] = Field(
        min_length=1, max_length=10_000, description="By host."
    )


class PowerPushed(Message):
    recorded: int
