"""Files of settings, in the form that systemd and a shell both read."""

import io
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dotenv.parser import parse_stream

from ...schemas.errors import BadInput
from .steps import read


def values_in(path: Path) -> dict[str, str]:
    values = {}
    for line in parse_stream(io.StringIO(read(path) or "")):
        if line.error:
            # The parser counts the blank lines before a statement as part of it.
            text, first = line.original
            number = first + text[: -len(text.lstrip())].count("\n")
            raise BadInput(f"{path}:{number}: write this line as NAME=VALUE")
        if line.key:
            values[line.key] = line.value or ""
    return {name: value for name, value in values.items() if value}


def rewritten(path: Path, values: Mapping[str, str]) -> str:
    """The file's text with exactly these values. Comments and unchanged lines stay as they are."""
    before, text = values_in(path), read(path) or ""
    changed = {name for name in {*before, *values} if before.get(name) != values.get(name)}
    lines = [each for each in parse_stream(io.StringIO(text)) if each.key not in changed]
    kept = "".join(each.original.string for each in lines)
    added = [
        f"{name}={_quoted(name, value)}\n" for name, value in values.items() if name in changed
    ]
    return kept + "\n" * bool(added and kept and not kept.endswith("\n")) + "".join(added)


def with_changes(values: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """An empty value removes a setting."""
    return {name: value for name, value in {**values, **changes}.items() if value}


def changed_names(path: Path, values: Mapping[str, str]) -> str:
    """Only the names are shown, since values may be secret."""
    before = values_in(path)
    return ", ".join(name for name in {**before, **values} if before.get(name) != values.get(name))


def _quoted(name: str, value: str) -> str:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise BadInput(f"{name!r} is not a setting's name, such as TW_REGION")
    if not value.isprintable():
        raise BadInput(f"{name} must be one line of printable characters")
    if "'" in value or "\\" in value:
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return shlex.quote(value)


@contextmanager
def as_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Gives this process a service's settings, in place of those of the caller's shell."""
    saved = dict(os.environ)
    others = {name: value for name, value in saved.items() if not name.startswith(("TW_", "PG"))}
    os.environ.clear()
    os.environ.update({**others, **values})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)
