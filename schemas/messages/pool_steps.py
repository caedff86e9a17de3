"""What `HostProfileSwitch` and `ElasticHandoff` say to their activities.

Each runs once per pool, and is woken by the pool's name.
"""

from pydantic import Field

from ..base import Message
from .host_steps import ApplyProfile, ProfileOutcome

SWITCH_WAKE = "profile"
HANDOFF_WAKE = "handoff"
# Stands for the hosts that nobody owns. No entitlement can have this name.
FREE_POOL = "free_pool"

REVIEW_PROFILES = "ReviewProfiles"  # SwitchInput -> SwitchResult
REVIEW_LOANS = "ReviewLoans"  # the pool's name -> HandoffResult


class SwitchOrder(Message):
    host: str
    request: ApplyProfile


class SwitchReport(Message):
    host: str
    generation: int
    outcome: ProfileOutcome | None = None
    # Why there is no outcome, as the end of a sentence about the agent.
    silence: str = ""


class SwitchInput(Message):
    pool: str
    reports: list[SwitchReport] = Field(default_factory=list)
    # Hosts with a call in flight.
    busy: list[str] = Field(default_factory=list)


class SwitchResult(Message):
    orders: list[SwitchOrder] = Field(default_factory=list)
    # Seconds until the next review, if nothing happens sooner. None: nothing is left to do.
    again: float | None = None
    history_limit: int | None = None


class HandoffResult(Message):
    again: float | None = None
    history_limit: int | None = None
