"""Reads a list of hosts from CSV, YAML or JSON. One bad row makes the whole file invalid."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..schemas.inventory import HostFacts
from ..schemas.mistakes import describe, quoted
from ..schemas.units import MIB
from .encoding import check_size, decode
from .fleet_columns import KNOWN, NAME_COLUMNS, Column, ReadNumber, Value, column_for
from .inputs import read_input
from .problems import Problems, cause_of
from .tabular import parse_number, read_table
from .trees import Blank, Limits, Tree, read_trees

MAX_FLEET_BYTES = 256 * MIB
MAX_HOSTS = 2_000_000

_MAX_COLUMNS = 1000
# Two spellings of one place would count as two failure domains.
_PLACES = ("datacenter", "power_domain", "rack")
# YAML aliases may expand a file to this many times its size.
_MAX_EXPANSION = 20

# A host's line number, and its fields under the names that HostFacts uses.
_Row = tuple[int, dict[str, Any]]


def read_fleet(path: str | Path) -> list[HostFacts]:
    return parse_fleet(read_input(str(path), MAX_FLEET_BYTES), str(path))


def parse_fleet(data: bytes, filename: str) -> list[HostFacts]:
    return list(iter_fleet(data, filename))


def iter_fleet(data: bytes, filename: str) -> Iterator[HostFacts]:
    """Yields hosts one at a time, to save memory. It may raise at the end, so commit only then."""
    check_size(len(data), MAX_FLEET_BYTES, filename)
    problems = Problems(filename)
    rows = _table_rows if _is_table(data, filename) else _tree_rows
    first_lines: dict[str, int] = {}
    spellings: dict[tuple[str, str], str] = {}
    for line, fields in rows(data, problems):
        for field in _PLACES:
            place = fields.get(field, "")
            if (first := spellings.setdefault((field, place.lower()), place)) != place:
                problems.add(line, f"{field}: {quoted(place)} is spelt {quoted(first)} above")
        try:
            host = HostFacts.model_validate(fields)
        except ValidationError as error:
            for details in error.errors(include_url=False):
                problems.add(line, describe((details["loc"][:2], cause_of(details))))
            continue
        if host.name in first_lines:
            problems.add(line, f"name: {host.name} is already on line {first_lines[host.name]}")
            continue
        if len(first_lines) == MAX_HOSTS:
            problems.stop(line, f"more than the limit of {MAX_HOSTS:,} hosts")
        first_lines[host.name] = line
        yield host
    problems.check()
    if not first_lines:
        problems.stop(1, "there is no host in the file")


def _is_table(data: bytes, filename: str) -> bool:
    suffix = Path(filename).suffix.lower()
    if suffix in (".csv", ".tsv", ".yaml", ".yml", ".json"):
        return suffix in (".csv", ".tsv")
    start = decode(data, filename).text[:10_000]
    return not re.match(r"(?:\s|#.*+)*+(?:[\[{]|-\s|---|%YAML|hosts:)", start)


def _put(fields: dict[str, Any], column: Column, value: Value) -> None:
    if isinstance(value, dict):
        labels = fields.setdefault("labels", {})
        for key, text in value.items():
            if labels.setdefault(key, text) != text:
                raise ValueError(f"the label {quoted(key)} is given two values")
    elif value is not None:
        if column.field in fields:
            raise ValueError(f"gives {column.field} a second time: keep one")
        fields[column.field] = value


def _table_rows(data: bytes, problems: Problems) -> Iterator[_Row]:
    table = read_table(data, problems, required=NAME_COLUMNS, known=KNOWN)
    columns: dict[int, Column] = {}
    for position, title in enumerate(table.titles):
        try:
            if table.columns[position]:
                columns[position] = column_for(title)
        except ValueError as error:
            problems.add(table.header_line, describe(((title,), str(error))))
    problems.check()
    # Most cells of a column repeat, so each is read once and its value shared.
    readers = [
        (at, column, lru_cache(4096)(partial(_read, column, partial(table.number, column=at))))
        for at, column in columns.items()
    ]
    # An untitled first column is the row number that some tools add.
    untitled = [at for at in range(1, len(table.titles)) if at not in columns]
    essential = (at for at, c in columns.items() if c.field in ("name", "cpu_milli", "memory"))
    for line, cells in table.rows(min_cells=max(essential, default=0) + 1):
        fields: dict[str, Any] = {}
        for at, column, read in readers:
            try:
                if cells[at]:
                    _put(fields, column, read(cells[at]))
            except ValueError as error:
                problems.add(line, describe(((table.titles[at],), str(error))))
        for at in untitled:
            if cells[at]:
                problems.add(line, f"{quoted(cells[at])} is in column {at + 1}, which has no title")
        yield line, fields


def _read(column: Column, number: ReadNumber, cell: str) -> Value:
    return column.read(cell, number)


def _tree_rows(data: bytes, problems: Problems) -> Iterator[_Row]:
    limits = Limits(values=100_000 + len(data), characters=MIB + _MAX_EXPANSION * len(data))
    columns: dict[str, Column] = {}
    for host in _host_trees(read_trees(data, problems, limits), problems):
        fields: dict[str, Any] = {}
        for key, value in host.value.items():
            try:
                if key not in columns:
                    if len(columns) == _MAX_COLUMNS:
                        problems.stop(host.line, f"more than {_MAX_COLUMNS:,} different keys")
                    columns[key] = column_for(key)
                _put(fields, columns[key], _tree_value(columns[key], value))
            except ValueError as error:
                problems.add(host.line_of((key,)), describe(((key,), str(error))))
        yield host.line, fields


def _host_trees(trees: list[Tree], problems: Problems) -> Iterator[Tree]:
    for tree in trees:
        if isinstance(tree.value, dict) and "hosts" in tree.value:
            for key in tree.value.keys() - {"hosts"}:
                problems.add(tree.line_of((key,)), describe(((key,), "only hosts is allowed here")))
            tree = tree.child("hosts")
        for host in tree.items() if isinstance(tree.value, list) else [tree]:
            if isinstance(host.value, dict):
                yield host
            else:
                problems.add(host.line, "write a list of hosts, each like {name: host-1, cpu: 16}")


def _tree_value(column: Column, value: Any) -> Value:
    if isinstance(value, Blank) or value == "":
        return None
    if isinstance(value, str):
        return column.read(value.strip(), _plain_number)
    if column is KNOWN["labels"]:
        if isinstance(value, dict) and all(isinstance(text, str) for text in value.values()):
            return {key: str(text) for key, text in value.items()}
        if isinstance(value, list) and all(isinstance(text, str) for text in value):
            return column.read(";".join(value), _plain_number)
        raise ValueError("write them like {disk: ssd} or [disk=ssd]")
    raise ValueError("must be one value, not a list or a mapping")


def _plain_number(text: str) -> Decimal:
    """In YAML and JSON a point is a decimal point, in any country."""
    return Decimal(text) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else parse_number(text)
