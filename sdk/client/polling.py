"""Polling that starts fast and slows down, so that short waits end promptly."""

import time
from collections.abc import Iterator

_QUICKEST, _SLOWEST = 0.03, 1.0


def polls(timeout: float | None = None) -> Iterator[None]:
    """Yields each time a poll is due, and one last time at the timeout."""
    started = time.monotonic()
    while True:
        before = time.monotonic()
        yield
        now = time.monotonic()
        # A slow answer means a large job or a busy server, so pause for at least as long as it
        # took.
        pause = min(max((now - started) / 20, now - before, _QUICKEST), _SLOWEST)
        if timeout is not None:
            if before >= started + timeout:
                return
            pause = max(0, min(pause, started + timeout - now))
        time.sleep(pause)
