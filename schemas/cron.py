"""Parses a cron `schedule`, for Temporal and for a job's status."""

import re
from datetime import datetime
from typing import NamedTuple, cast

from cronsim import CronSim, CronSimError

from .mistakes import quoted, suggest

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = (("minute", 0, 59), ("hour", 0, 23), ("day", 1, 31), ("month", 1, 12), ("weekday", 0, 7))
# cronsim also reads "last day" and "nth weekday", which a Temporal Schedule cannot express.
_UNSUPPORTED = re.compile("#|(?<!ju)l", re.IGNORECASE)


class Calendar(NamedTuple):
    """Matches a time if all five fields do. Sunday is 0."""

    minutes: set[int]
    hours: set[int]
    days: set[int]
    months: set[int]
    weekdays: set[int]


def calendars(text: str) -> list[Calendar]:
    """A schedule that passed `check_cron` is due whenever one of these matches."""
    cron = CronSim(_SHORTHANDS.get(text, text), datetime.min)
    weekdays = {day % 7 for day in cast(set[int], cron.weekdays)}
    whole = Calendar(cron.minutes, cron.hours, cron.days, cron.months, weekdays)
    if cron.day_and:
        return [whole]
    # As in cron: if both a day and a weekday are given, a match of either is enough.
    return [whole._replace(weekdays=set(range(7))), whole._replace(days=set(range(1, 32)))]


def next_run(text: str, after: datetime) -> datetime | None:
    """The first time after this one at which the schedule is due."""
    return next(CronSim(_SHORTHANDS.get(text, text), after), None)


def check_cron(text: str) -> str:
    """Returns the schedule with single spaces between its fields, or raises ValueError."""
    words = text.split()
    if len(words) == 1 and words[0].startswith("@"):
        if words[0] not in _SHORTHANDS:
            raise ValueError(f"{quoted(text)} is not a schedule: {suggest(words[0], _SHORTHANDS)}")
        return words[0]
    if len(words) != len(_FIELDS) or len(text) > 500:
        raise ValueError(
            f"{quoted(text)} is not a schedule: write minute, hour, day, month and weekday, "
            'like "0 2 * * *"'
        )
    # Each field is parsed alone, so that the error can name it.
    for at, (word, (title, low, high)) in enumerate(zip(words, _FIELDS, strict=True)):
        # cronsim would run `*/90` every 60 minutes, which is not what it seems to say.
        long_step = any(int(step) > high for step in re.findall("/([0-9]+)", word))
        alone = ["*"] * at + [word] + ["*"] * (4 - at)
        if long_step or _UNSUPPORTED.search(word) or not _parses(alone):
            raise ValueError(
                f"the {title} {quoted(word)} is not valid: use values from {low} to {high}, "
                f"ranges from low to high, and steps from 1 to {high}"
            )
    if not _parses(words):
        raise ValueError(f"{quoted(text)} never runs: none of its months has a day {words[2]}")
    return " ".join(words)


def _parses(words: list[str]) -> bool:
    try:
        CronSim(" ".join(words), datetime.min)
    except CronSimError:
        return False
    return True
