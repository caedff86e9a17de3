"""The values of a Compose project. Each knows where it was written, and whether it was read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

from ...schemas.errors import BadInput
from ...schemas.mistakes import Location, describe, quoted

_TRUE, _FALSE = ("true", "yes", "y", "on"), ("false", "no", "n", "off", "")
_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS = {
    "w": 604800,
    "d": 86400,
    "h": 3600,
    "m": 60,
    "s": 1,
    "ms": 1e-3,
    "us": 1e-6,
    "\u00b5s": 1e-6,
    "ns": 1e-9,
}
_DURATION_PART = re.compile(f"{_NUMBER}(w|d|h|ms|m|s|us|\u00b5s|ns)")


@dataclass(frozen=True)
class Origin:
    filename: str
    # Where the file's relative paths start.
    folder: Path
    variables: Mapping[str, str]


@dataclass(eq=False)
class Node:
    # None for `null`, and for a key that is absent.
    value: "str | dict[str, Node] | list[Node] | None"
    origin: Origin
    line: int
    location: Location = ()
    # `!reset` or `!override`.
    tag: str = ""
    # It was written without quotes.
    bare: bool = False
    # All of it has been carried over or reported.
    read: bool = False
    # Some of its keys or items have been looked up.
    entered: bool = False

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Node":
        absent = Node(None, self.origin, self.line, (*self.location, key))
        return self.entries().get(key, absent)

    def entries(self) -> dict[str, "Node"]:
        if not isinstance(self.value, dict | None):
            self.fail("must be a mapping such as {key: value}")
        self.entered = True
        return self.value or {}

    def items(self) -> list["Node"]:
        if not isinstance(self.value, list | None):
            self.fail("must be a list such as [a, b]")
        self.entered = True
        return self.value or []

    def text(self, default: str = "") -> str:
        if not isinstance(self.value, str | None):
            self.fail("must be text or a number")
        self.read = True
        return self.value or default

    def flag(self, default: bool = False) -> bool:
        text = self.text(str(default)).lower()
        if text not in _TRUE + _FALSE:
            self.fail(f"must be true or false, not {quoted(text)}")
        return text in _TRUE

    def integer(self, default: int = 0) -> int:
        if not re.fullmatch("-?[0-9]{1,18}", text := self.text(str(default))):
            self.fail(f"must be a whole number, not {quoted(text)}")
        return int(text)

    def number(self) -> float:
        if not re.fullmatch(_NUMBER, text := self.text("0")):
            self.fail(f"must be a number, not {quoted(text)}")
        return float(text)

    def seconds(self) -> float:
        if (text := self.text("0")) != "0" and _DURATION_PART.sub("", text):
            self.fail(f"{quoted(text)} is not a duration: write it like 500ms, 10s or 1m30s")
        return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(text))

    def size(self) -> int:
        """In Compose every unit is a power of 1,024. A size of -1 means no limit, as 0 does."""
        text = self.text("0").strip()
        match = re.fullmatch(
            f"{_NUMBER} ?(?:([kmgtp])i?)?b?", "0" if text == "-1" else text.lower()
        )
        if not match:
            self.fail(f"{quoted(text)} is not a size: write it like 512m or 2gb")
        return int(Decimal(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))

    def path(self, text: str | None = None) -> Path:
        if "\0" in (text := self.text() if text is None else text):
            self.fail("a path cannot hold a NUL character")
        return self.origin.folder / text

    def describe(self, cause: str) -> str:
        return f"{self.origin.filename}:{self.line}: {describe((self.location, cause))}"

    def fail(self, cause: str) -> NoReturn:
        raise BadInput(self.describe(cause))

    def copy_at(self, location: Location) -> "Node":
        """A deep copy that nothing has read."""
        value = self.value
        if isinstance(value, dict):
            value = {key: each.copy_at((*location, key)) for key, each in value.items()}
        elif isinstance(value, list):
            value = [each.copy_at((*location, at)) for at, each in enumerate(value)]
        return replace(self, value=value, location=location, read=False, entered=False)

    def unread(self) -> Iterator["Node"]:
        """The outermost values that were neither carried over nor reported."""
        if self.read:
            return
        if not self.entered:
            yield self
        elif isinstance(self.value, dict | list):
            for child in self.value.values() if isinstance(self.value, dict) else self.value:
                yield from child.unread()


class Notes:
    """What the user must know about the conversion."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, int]] = {}

    def at(self, filename: str, line: int, text: str) -> None:
        self._found[f"{filename}:{line}: {text}"] = (filename, line)

    def add(self, node: Node, text: str) -> None:
        self.at(node.origin.filename, node.line, describe((node.location, text)))

    def drop(self, node: Node, advice: str) -> None:
        node.read = True
        self.add(node, f"is not carried over: {advice}")

    def sorted(self) -> list[str]:
        return sorted(self._found, key=self._found.__getitem__)
