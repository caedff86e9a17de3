"""Formats numbers, times and states for the pages."""

import time
from datetime import UTC, datetime

# Each tone has a colour and a sign. A state that is not listed is `idle`.
_TONES = {
    "good": "running healthy succeeded done placed approved promoted serving",
    "busy": "deploying scaling starting stopping draining returning preparing reverting deleting "
    "cancelling started away handed_over lent",
    "held": "paused canary waiting pending held queued notice closed reserved overridden "
    "recalled not_adopted",
    "warn": "degraded suspect restarting unhealthy backoff forced vanished aborted missing "
    "unfit conflict",
    "bad": "failed lost halted fenced silent crash_loop cannot_start quarantined",
}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states.split()}
_SPANS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def tone(state: str) -> str:
    """The tone of a state, or of an event kind that ends in a state, like `rollout.failed`."""
    return "bad" if state == "brake.on" else _TONE_OF.get(state.rpartition(".")[2], "idle")


def moment(when: datetime | float) -> datetime:
    return when.astimezone(UTC) if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)


def span(seconds: float) -> str:
    """In its two largest units: `3h 20m`."""
    left = int(max(seconds, 0))
    parts: list[str] = []
    for unit, length in _SPANS:
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0s"


def age(when: datetime | float) -> str:
    return span(time.time() - moment(when).timestamp())


def relative(when: datetime | float) -> str:
    ahead = moment(when).timestamp() - time.time()
    return f"in {span(ahead)}" if ahead >= 2 else f"{span(-ahead).split()[0]} ago"


def clock(when: datetime | float) -> str:
    at = moment(when)
    return f"{at:%H:%M:%S}" if at.date() == datetime.now(UTC).date() else f"{at:%b %d %H:%M}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def compact(value: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= max(size, 10_000):
            return f"{number(value / size)}{suffix}"
    return number(value)


def cores(thousandths: float) -> str:
    return compact(thousandths / 1000)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{number(count)} {unit}"
        count /= 1024
    return f"{number(count)} PiB"


def percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 2) if whole else 0.0


def plural(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}{'' if text.endswith('.') else '.'}"
