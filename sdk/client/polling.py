"""The pace of waiting: quick at first, so that short waits end promptly."""

import time
from collections.abc import Iterator

_QUICKEST, _SLOWEST = 0.03, 1.0


def polls(timeout: float | None = None) -> Iterator[None]:
    """Yields whenever it is time to look again, and a last time as the timeout passes."""
    started = time.monotonic()
    while True:
        before = time.monotonic()
        yield
        now = time.monotonic()
        # A slow answer means a large job or a busy server: leave it at least as long again.
        pause = min(max((now - started) / 20, now - before, _QUICKEST), _SLOWEST)
        if timeout is not None:
            if before >= started + timeout:
                return
            pause = max(0, min(pause, started + timeout - now))
        time.sleep(pause)
