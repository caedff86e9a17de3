"""Improves a placement in the background: `rebalance` proposes moves and says what they gain."""

from .model import HostLoad, JobRules, Move, Plan, PowerLimit, Score, Settings, Swap, TaskLoad
from .search import rebalance

__all__ = [
    "HostLoad",
    "JobRules",
    "Move",
    "Plan",
    "PowerLimit",
    "Score",
    "Settings",
    "Swap",
    "TaskLoad",
    "rebalance",
]
