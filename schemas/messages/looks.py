"""What an activity tells a workflow that only looks and waits."""

from ..base import Message


class Looked(Message):
    # Seconds until the next look. None: nothing is left to do.
    again: float | None = None
    history_limit: int | None = None
