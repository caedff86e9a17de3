"""`kind: notification`, and the destinations that it can name."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from .base import Message, Spec
from .mistakes import quoted, suggest
from .units import Name, Text

# The kinds of event that can be sent, with the titles of their messages. To add one, add a row.
EVENTS = {
    "rollout.failed": "rollout failed",
    "job.crash_loop": "crash loop",
    "job.held": "held up",
    "maintenance.blocked": "maintenance blocked",
    "backup.failed": "backup failed",
    "backup.overdue": "backup overdue",
}


def _check_event(kind: str) -> str:
    if kind not in EVENTS:
        raise ValueError(f"{quoted(kind)} is not an event to notify of: {suggest(kind, EVENTS)}")
    return kind


class NotificationSpec(Spec):
    kind: Literal["notification"] = "notification"
    name: Name
    # Default: every entitlement.
    entitlement: Name | None = None
    events: list[Annotated[Text, AfterValidator(_check_event)]] = Field(min_length=1, max_length=64)
    to: Name


class NotificationView(Message):
    name: str
    entitlement: str | None
    events: list[str]
    to: str
    author: str


class SetDestination(Spec):
    url: SecretStr = Field(min_length=1, max_length=8192)


class DestinationView(Message):
    """No reply contains a destination's URL."""

    name: str
    # Such as `Slack`.
    service: str
    author: str
    updated_at: datetime
    # Messages that it has not accepted yet, and why the last try failed, if it did.
    waiting: int
    error: str
