"""What the `Maintenance` workflow and its activity tell each other."""

from pydantic import Field

from ..base import Message
from .host_steps import ActionOutcome, RunAction

WORKFLOW = "Maintenance"
# The kind of its wakes, and the first part of its holds' owner.
KIND = "maintenance"
ADVANCE = "AdvanceMaintenance"  # Advance -> Advanced


class HostAction(Message):
    host: str
    request: RunAction


class ActionReport(HostAction):
    outcome: ActionOutcome


class Advance(Message):
    name: str
    reports: list[ActionReport] = Field(default_factory=list)


class Advanced(Message):
    # To start or to poll.
    actions: list[HostAction] = Field(default_factory=list)
    # Seconds until the next look. None: nothing will change without a wake.
    again: float | None = None
    history_limit: int | None = None
