"""The syntax of a batch job's `schedule`. Temporal works out when it is due."""

from typing import NamedTuple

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
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_DAYS_IN_MONTH = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


class _Field(NamedTuple):
    title: str
    low: int
    high: int
    names: tuple[str, ...] = ()

    def number(self, word: str) -> int:
        if word.lower() in self.names:
            return self.low + self.names.index(word.lower())
        if word.isascii() and word.isdigit() and self.low <= int(word) <= self.high:
            return int(word)
        raise ValueError(f"the {self.title} {quoted(word)} is not from {self.low} to {self.high}")

    def values(self, text: str) -> set[int]:
        found: set[int] = set()
        for term in text.split(","):
            span, slash, step = term.partition("/")
            first, dash, last = span.partition("-")
            if span == "*":
                start, end = self.low, self.high
            else:
                start = self.number(first)
                end = self.number(last) if dash else self.high if slash else start
            if start > end:
                raise ValueError(f"the {self.title} range {span} runs backwards: use two ranges")
            stride = _Field(f"{self.title} step", 1, self.high).number(step) if slash else 1
            found.update(range(start, end + 1, stride))
        return found


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _Field("weekday", 0, 7, _WEEKDAYS),
)


class Calendar(NamedTuple):
    """Matches the times at which all five do. Sunday is 0."""

    minutes: set[int]
    hours: set[int]
    days: set[int]
    months: set[int]
    weekdays: set[int]


def calendars(text: str) -> list[Calendar]:
    """A checked schedule is due whenever one of these matches."""
    words = _SHORTHANDS.get(text, text).split()
    whole = Calendar(*(field.values(w) for field, w in zip(_FIELDS, words, strict=True)))
    whole = whole._replace(weekdays={day % 7 for day in whole.weekdays})
    if words[2].startswith("*") or words[4].startswith("*"):
        return [whole]
    # As in cron: where both a day and a weekday are given, either will do.
    return [whole._replace(weekdays=set(range(7))), whole._replace(days=set(range(1, 32)))]


def check_cron(text: str) -> str:
    """The schedule, with single spaces between its fields."""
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
    _, _, days, months, _ = (field.values(w) for field, w in zip(_FIELDS, words, strict=True))
    if all(min(days) > _DAYS_IN_MONTH[month - 1] for month in months):
        raise ValueError(f"{quoted(text)} never comes: no such month has a day {min(days)}")
    return " ".join(words)
