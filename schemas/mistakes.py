"""Validation errors that name the wrong field and suggest what was meant."""

from collections.abc import Hashable, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import TypeVar

# Nobody reads more errors than this, and it limits the work that one bad file causes.
MAX_MISTAKES = 20

# The keys and list positions that lead to a value.
Location = tuple[str | int, ...]
Mistake = tuple[Location, str]

_Key = TypeVar("_Key")


class Mistakes(ValueError):
    """Raised by a model's validator. Each location is relative to that model."""

    def __init__(self, found: list[Mistake]) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return "; ".join(describe(mistake) for mistake in self.found)


def refuse(mistakes: Iterable[Mistake]) -> None:
    found = list(islice(mistakes, MAX_MISTAKES + 1))
    if found:
        raise Mistakes(found)


def describe(mistake: Mistake) -> str:
    """Such as `regions[0].count: must be at least 0`."""
    location, cause = mistake
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{_key(key)}" for key in location)
    return f"{field.removeprefix('.')}: {cause}" if field else cause


def _key(key: str) -> str:
    return key if key.isprintable() and key == key.strip() and 0 < len(key) <= 80 else quoted(key)


def quoted(text: str) -> str:
    """Quotes text for a message: shortened, on one line, with invisible characters escaped."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def closest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    lowered = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:80].lower(), lowered, n=1, cutoff=cutoff)
    return lowered[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if guess := closest(word, choices):
        return f"did you mean {guess}?"
    return "use one of " + ", ".join(choices[:40])


def repeats(pairs: Iterable[tuple[_Key, Hashable]]) -> Iterator[tuple[_Key, _Key]]:
    """For each repeated value, yields its key and the key of its first occurrence."""
    first: dict[Hashable, _Key] = {}
    for key, value in pairs:
        if value in first:
            yield key, first[value]
        else:
            first[value] = key
