"""Every activity of the control plane, by the queue that it runs on."""

from collections.abc import Callable
from typing import Any

from . import job_control, rollouts
from .builtin_controllers import BuiltinControllers
from .context import Control
from .scheduled import Scheduled
from .steps import ALL_STEPS


def shard_activities(control: Control) -> list[Callable[..., Any]]:
    return [*job_control.activities(control), BuiltinControllers(control).task_control]


def main_activities(control: Control) -> list[Callable[..., Any]]:
    """Includes the steps of every workflow that has been imported."""
    steps = [each.as_activity(control) for each in ALL_STEPS]
    return [*steps, *rollouts.activities(control), *Scheduled(control).activities()]
