"""Builds mappings, lists and text from YAML or JSON, within limits, and remembers their lines."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ..schemas.mistakes import Location, describe
from .problems import Problems
from .syntax import MAX_DEPTH, TOO_DEEP, Event, read_events

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


class Blank(str):
    """An unquoted `null`, `~` or empty value. It is text in a text field, and unset elsewhere."""


class JsonNull(Blank):
    """JSON's `null`. It usually means "no value", so it is text only inside a list or a mapping."""


class Bare(str):
    """A scalar without quotes, for a format in which `True` and `"True"` differ."""


@dataclass(frozen=True)
class Tagged:
    """A value with a YAML tag, such as Compose's `!override`."""

    tag: str
    value: Any


class _Map(dict[str, Any]):
    # `lines` has only the keys that are not on the mapping's first line.
    __slots__ = ("lines",)
    lines: dict[str | int, int]


class _List(list[Any]):
    __slots__ = ("lines",)
    lines: dict[str | int, int]


@dataclass(frozen=True)
class Limits:
    """Limits for a whole file, with aliases expanded."""

    values: int
    characters: int


@dataclass(frozen=True, slots=True)
class Tree:
    value: Any
    line: int

    def child(self, key: str | int) -> "Tree":
        return Tree(self.value[key], self.value.lines.get(key, self.line))

    def items(self) -> Iterator["Tree"]:
        return (self.child(position) for position in range(len(self.value)))

    def line_of(self, location: Location) -> int:
        """The line of the value at `location`, or of its nearest parent if it is missing."""
        tree = self
        for key in location:
            in_map = isinstance(tree.value, _Map) and key in tree.value
            in_list = isinstance(tree.value, _List) and key in range(len(tree.value))
            if not (in_map or in_list):
                break
            tree = tree.child(key)
        return tree.line


def read_trees(
    data: bytes,
    problems: Problems,
    limits: Limits,
    tags: Collection[str] = (),
    mark_bare: bool = False,
) -> list[Tree]:
    """One tree for each document that is not empty."""
    events = _expanded(read_events(data, problems, tags), problems, limits)
    builder = _Builder(events, problems, mark_bare)
    trees = [Tree(builder.build(event, event[1], ()), event[1]) for event in events]
    return [tree for tree in trees if not isinstance(tree.value, Blank)]


def _expanded(events: Iterator[Event], problems: Problems, limits: Limits) -> Iterator[Event]:
    """Replaces each alias with its anchor's events, so that the limits count them in full."""
    recorded: list[Event] = []
    anchors: dict[str, slice] = {}
    recording: list[tuple[str, int, int]] = []
    depth = values = characters = 0
    for source in events:
        kind, line, text, anchor = source
        if kind == "alias" and text not in anchors:
            problems.stop(line, f"*{text[:80]} has no &anchor before it: put text in quotes")
        if anchor:
            recording.append((anchor, len(recorded), depth))
        for event in recorded[anchors[text]] if kind == "alias" else (source,):
            if event[0] == "end":
                depth -= 1
            else:
                depth += event[0] in ("map", "list")
                values += 1
                characters += len(event[2])
            if depth > MAX_DEPTH:
                problems.stop(line, TOO_DEEP)
            if values > limits.values or characters > limits.characters:
                problems.stop(
                    line,
                    f"with any aliases expanded, the file passes the limit of {limits.values:,} "
                    f"values or {limits.characters:,} characters",
                )
            if recording:
                recorded.append(event)
            yield event
        if recording and recording[-1][2] == depth:
            name, start, _ = recording.pop()
            anchors[name] = slice(start, len(recorded))


class _Builder:
    def __init__(self, events: Iterator[Event], problems: Problems, mark_bare: bool) -> None:
        self._mark_bare = mark_bare
        self._events = events
        self._problems = problems
        # Equal strings share one object: a fleet file repeats the same few a million times.
        self._words: dict[str, str] = {}

    def build(self, event: Event, line: int, location: Location) -> Any:
        kind, _, text, _ = event
        if kind == "map":
            return self._map(line, location)
        if kind == "list":
            return self._list(line, location)
        if kind == "tag":
            return Tagged(text, self.build(next(self._events), line, location))
        if kind == "null":
            return JsonNull(text)
        if kind == "bare" and text in _NULLS:
            return Blank(text)
        if kind == "bare" and self._mark_bare:
            return Bare(text)
        return self._words.setdefault(text, text)

    def _list(self, start: int, location: Location) -> _List:
        items = _List()
        items.lines = {}
        while (event := next(self._events))[0] != "end":
            if event[1] != start:
                items.lines[len(items)] = event[1]
            items.append(self.build(event, event[1], (*location, len(items))))
        return items

    def _map(self, start: int, location: Location) -> _Map:
        fields = _Map()
        fields.lines = {}
        merged: list[tuple[Any, int]] = []
        while (event := next(self._events))[0] != "end":
            kind, line, key, _ = event
            if kind in ("map", "list", "tag"):
                cause = "a key must be text: put a value such as {{ x }} in quotes"
                self._problems.stop(line, describe((location, cause)))
            value = self.build(next(self._events), line, (*location, key))
            if key == "<<" and kind == "bare":
                merged += [(item, line) for item in (value if isinstance(value, list) else [value])]
            elif key in fields:
                cause = f"is already set on line {fields.lines.get(key, start)}: keep one"
                self._problems.add(line, describe(((*location, key), cause)))
            else:
                fields[self._words.setdefault(key, key)] = value
                if line != start:
                    fields.lines[key] = line
        for source, line in merged:
            if not isinstance(source, _Map):
                self._problems.stop(line, "<< needs a mapping to merge, as in <<: *defaults")
            for key in source:
                if key not in fields:
                    fields[key] = source[key]
                    fields.lines[key] = source.lines.get(key, line)
        return fields
