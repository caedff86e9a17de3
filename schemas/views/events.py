"""The event log."""

from datetime import datetime
from typing import Any

from ..base import Message


class EventView(Message):
    id: int
    at: datetime
    kind: str
    message: str
    author: str
    entitlement: str | None
    job: str | None
    host: str | None
    data: dict[str, Any]
