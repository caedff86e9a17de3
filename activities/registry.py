"""Every control activity, by the queue that it runs on."""

from collections.abc import Callable
from typing import Any

from .builtin_controllers import BuiltinControllers
from .context import Control
from .gate import Gate
from .maintenance import Maintenances
from .pools import Pools
from .regions import Regions
from .rollouts import Rollouts
from .scheduled import Scheduled
from .shards import Migrations


def shard_activities(control: Control) -> list[Callable[..., Any]]:
    gate = Gate(control)
    return [gate.run_round, gate.allocate, BuiltinControllers(control).task_control]


def main_activities(control: Control) -> list[Callable[..., Any]]:
    rollouts = Rollouts(control)
    return [
        rollouts.submit,
        rollouts.check,
        rollouts.steer,
        Migrations(control).hand_over,
        Regions(control).advance,
        Pools(control).review_profiles,
        Pools(control).review_loans,
        *Scheduled(control).activities(),
        Maintenances(control).advance,
    ]
