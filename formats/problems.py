"""Collects what is wrong with a file, so that one run reports all of it."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from ..schemas.errors import BadInput
from ..schemas.mistakes import MAX_MISTAKES, quoted, suggest

# Keyed by a prefix of pydantic's error type.
_CAUSES = {
    "missing": "is required",
    "string_type": "must be text, not {given}",
    "string_too_short": "must not be empty",
    "int_": "must be a whole number, not {given}",
    "float_": "must be a number, not {given}",
    "finite_number": "must be a number, not {given}",
    "bool_": "must be true or false, not {given}",
    "list_type": "must be a list such as [a, b], not {given}",
    "dict_type": "must be a mapping such as {{key: value}}, not {given}",
    "model_type": "must be a mapping of fields such as {{key: value}}, not {given}",
    "greater_than_equal": "must be at least {ge:,}",
    "less_than_equal": "must be at most {le:,}",
    "less_than": "must be less than {lt:,}",
    "too_short": "must not be empty",
    "too_long": "may have at most {max_length:,} entries",
}


class Problems:
    def __init__(self, filename: str) -> None:
        self.filename = filename
        self._found: list[tuple[int, str]] = []

    def add(self, line: int, cause: str) -> None:
        """Raises BadInput once there are too many to list."""
        if len(self._found) == MAX_MISTAKES:
            raise BadInput(f"{self._report()}\n{self.filename}: there are more problems than these")
        self._found.append((line, cause))

    def stop(self, line: int, cause: str) -> NoReturn:
        """For a problem that makes the rest of the file unreadable."""
        self._found.append((line, cause))
        raise BadInput(self._report()) from None

    def check(self) -> None:
        if self._found:
            raise BadInput(self._report())

    def _report(self) -> str:
        found = sorted(dict.fromkeys(self._found), key=lambda problem: problem[0])
        return "\n".join(f"{self.filename}:{line}: {cause}" for line, cause in found)


def cause_of(error: Mapping[str, Any]) -> str:
    """Rewords one error of a pydantic ValidationError for the user."""
    context, value = error.get("ctx", {}), error["input"]
    if isinstance(value, dict | list):
        given = "a mapping" if isinstance(value, dict) else "a list"
    else:
        given = quoted(value) if isinstance(value, str) else "null" if value is None else "that"
    if error["type"] == "value_error":
        return str(context["error"])
    if error["type"] == "literal_error":
        choices = re.findall("'([^']*)'", context["expected"])
        return f"cannot be {given}: {suggest(value if isinstance(value, str) else '', choices)}"
    for start, cause in _CAUSES.items():
        if error["type"].startswith(start):
            return cause.format(given=given, **context)
    return str(error["msg"])
