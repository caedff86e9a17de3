"""Reads files of `NAME=VALUE` lines, with the quoting and comments that Compose's `.env` has."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .encoding import decode
from .problems import Problems

_START = r"(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*"
_SKIPPED = re.compile(r"(?:\s+|#.*)*+")
_ENTRY = re.compile(
    _START
    + r"""(?:[=:][ \t]*+(?:
        '(?P<single>(?:\\[\s\S]|[^'])*+)'[ \t]*(?:\#.*)?
      | "(?P<double>(?:\\[\s\S]|[^"])*+)"[ \t]*(?:\#.*)?
      | (?P<bare>(?!["']).*)
    ))?$""",
    re.VERBOSE | re.MULTILINE,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"'}


class Entry(NamedTuple):
    name: str
    # None for a name without `=`.
    value: str | None
    line: int
    # The value with `$$` for each dollar sign that quoting protects, for interpolation.
    template: str = ""


def is_env_file(data: bytes, filename: str) -> bool:
    """Whether the first line that is not a comment has the form `NAME=`."""
    text = decode(data, filename).text
    return bool(re.match(f"{_SKIPPED.pattern}{_START}=", text))


def read_env_file(data: bytes, filename: str, *, raw: bool = False) -> list[Entry]:
    """With `raw`, a value is the rest of its line, including quotes and `#`."""
    problems = Problems(filename)
    text, damaged = decode(data, filename)
    entries = list(_entries(text, problems, raw))
    for entry in entries:
        if damaged and "\ufffd" in (entry.value or ""):
            problems.add(entry.line, f"{entry.name} is not UTF-8: save the file as UTF-8")
    problems.check()
    return entries


def _entries(text: str, problems: Problems, raw: bool) -> Iterator[Entry]:
    pattern = re.compile(f"{_START}(?:=(?P<bare>.*))?$", re.MULTILINE) if raw else _ENTRY
    position, counted, line = 0, 0, 1
    while (skipped := _SKIPPED.match(text, position)) and skipped.end() < len(text):
        line += text.count("\n", counted, skipped.end())
        counted = skipped.end()
        match = pattern.match(text, counted)
        if match is None:
            # The line is not quoted in the message, because it may hold a password.
            problems.stop(line, "write NAME=VALUE, and close any quote that the value opens")
        position = match.end()
        value, template = _value(match.groupdict(), raw)
        yield Entry(match["name"], value, line, template)


def _value(parts: dict[str, str | None], raw: bool) -> tuple[str | None, str]:
    if (single := parts.get("single")) is not None:
        value = single.replace("\\'", "'")
        return value, value.replace("$", "$$")
    if (double := parts.get("double")) is not None:
        return _unescape(double, "$"), _unescape(double, "$$")
    if (bare := parts["bare"]) is None:
        return None, ""
    if raw:
        return bare, bare.replace("$", "$$")
    value = bare.partition(" #")[0].rstrip()
    return value, value


def _unescape(text: str, dollar: str) -> str:
    escapes = _ESCAPES | {"$": dollar}
    return re.sub(r"\\(.)", lambda escape: escapes.get(escape[1], escape[0]), text)
