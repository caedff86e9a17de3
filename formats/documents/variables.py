"""`kind: variables`: replaces `${var.NAME}` in a file's values, after the file is parsed."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...schemas.mistakes import Location, closest, describe, quoted, suggest
from ..env_file import is_env_file, read_env_file
from ..problems import Problems
from ..trees import Blank, Limits, Tree, read_trees

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_USE = re.compile(r"(\$?)\$\{var\.([^${}]*)(\}?)")
_FIELDS = ("kind", "name", "defaults")


class Given(NamedTuple):
    """A value from a variables file."""

    value: str
    line: int


def is_declaration(tree: Tree) -> bool:
    return isinstance(tree.value, dict) and tree.value.get("kind") == "variables"


def read_variables_file(data: bytes, filename: str, limits: Limits) -> dict[str, Given]:
    """Reads a mapping in YAML or JSON, a `kind: variables` document, or `NAME=VALUE` lines."""
    problems = Problems(filename)
    found: list[tuple[str, str | None, int]] = []
    if is_env_file(data, filename):
        found += [entry[:3] for entry in read_env_file(data, filename)]
    else:
        for tree in read_trees(data, problems, limits):
            found += (
                _declared(tree, problems) if is_declaration(tree) else _pairs(tree, (), problems)
            )
    values: dict[str, Given] = {}
    for name, value, line in found:
        if name in values:
            problems.add(line, f"{name}: is already set on line {values[name].line}: keep one")
        elif value is None:
            problems.add(line, f'{name}: has no value: give it one, or "" for empty text')
        else:
            values[name] = Given(value, line)
    problems.check()
    return values


def _declared(tree: Tree, problems: Problems) -> list[tuple[str, str | None, int]]:
    for key in tree.value.keys() - _FIELDS:
        advice = suggest(key, _FIELDS) if closest(key, _FIELDS) else "it belongs under defaults"
        problems.add(tree.line_of((key,)), describe(((key,), f"is not a field: {advice}")))
    if isinstance(tree.value.get("defaults", Blank()), Blank):
        return []
    return _pairs(tree.child("defaults"), ("defaults",), problems)


def _pairs(tree: Tree, at: Location, problems: Problems) -> list[tuple[str, str | None, int]]:
    if not isinstance(tree.value, dict):
        problems.stop(tree.line, describe((at, "variables are a mapping such as {env: staging}")))
    pairs: list[tuple[str, str | None, int]] = []
    for name, value in tree.value.items():
        line, cause = tree.line_of((name,)), ""
        if not _NAME.fullmatch(name):
            cause = "is not a variable's name: use letters, digits, _ and -"
        elif not isinstance(value, str):
            cause = "must be text or a number: a variable cannot hold a list or a mapping"
        else:
            pairs.append((name, None if isinstance(value, Blank) else value, line))
        if cause:
            problems.add(line, describe(((*at, name), cause)))
    return pairs


class Substitution:
    """The variables of one file. A given value takes the place of a default."""

    def __init__(self, given: Mapping[str, str], problems: Problems, limits: Limits) -> None:
        self._values = dict(given)
        self._problems = problems
        self._room = limits.characters
        # Every name that the file declares or uses.
        self.names: set[str] = set()

    def declare(self, tree: Tree) -> None:
        """A default may use the variables above it."""
        for name, default, line in _declared(tree, self._problems):
            if name in self.names:
                self._problems.add(line, f"defaults.{name}: is declared twice: keep one")
            if default is not None and name not in self._values:
                self._values[name] = self._replace(default, line, ("defaults", name))
            self.names.add(name)

    def apply(self, tree: Tree, at: Location = ()) -> None:
        """Changes the tree in place, so that it keeps its line numbers."""
        value: Any = tree.value
        if isinstance(value, str):
            return
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            child = tree.child(key)
            if isinstance(key, str) and "${var." in key:
                cause = "a variable can be used in a value, but not in a key"
                self._problems.add(child.line, describe(((*at, key), cause)))
            if not isinstance(child.value, str):
                self.apply(child, (*at, key))
            elif "${var." in child.value:
                value[key] = self._replace(child.value, child.line, (*at, key))

    def _replace(self, text: str, line: int, at: Location) -> str:
        def value_of(use: re.Match[str]) -> str:
            escaped, name, closed = use.groups()
            if escaped:
                return use[0][1:]
            if not closed or name not in self._values:
                self._problems.add(line, describe((at, self._why_missing(name, closed))))
                return ""
            self.names.add(name)
            self._room -= len(self._values[name])
            if self._room < 0:
                self._problems.stop(line, "with its variables replaced, the file is too large")
            return self._values[name]

        return _USE.sub(value_of, text)

    def _why_missing(self, name: str, closed: str) -> str:
        if not closed or not _NAME.fullmatch(name):
            return f"{quoted('${var.' + name + closed)} is not a variable: write ${{var.NAME}}"
        guess = name not in self.names and closest(name, {*self.names, *self._values})
        advice = f"pass --var {name}=VALUE, or give it a default"
        return f"the variable {name} has no value: {f'did you mean {guess}?' if guess else advice}"
