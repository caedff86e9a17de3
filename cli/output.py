"""Printing. Control characters in what users or tasks wrote are escaped, never sent raw."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

Item = TypeVar("Item")
Columns = Mapping[str, Callable[[Item], object]]

# Rows that a table shows unless it is asked for more.
TABLE_ROWS = 1000
# Control characters other than tab and newline, and those that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, *, lines: bool = False) -> str:
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return text if lines else text.replace("\n", "\\n").replace("\t", " ")


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Prints to standard error, for anything that is not the command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def _encode(value: Any, indent: int | None) -> str:
    return json.dumps(value, indent=indent, default=lambda model: model.model_dump(mode="json"))


def print_json(value: Any, *, one_line: bool = False) -> None:
    print(_encode(value, None if one_line else 2), flush=True)


def print_json_list(items: Iterable[Any]) -> None:
    """One array with an entry on each line, written as the entries arrive."""
    opening = "[\n"
    for item in items:
        sys.stdout.write(f"{opening}  {_encode(item, None)}")
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]", flush=True)


def report(as_json: bool, value: Any, sentence: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(sentence)


def fields(*names: str) -> dict[str, Callable[[Any], object]]:
    """Columns that show these attributes."""
    return {name.removesuffix("_at"): attrgetter(name) for name in names}


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, dict):
        value = ",".join(f"{key}={each}" for key, each in value.items())
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return "-" if value is None or value == "" else printable(str(value))


def _print_rows(rows: Sequence[Sequence[str]], *, heading: bool) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if heading and sys.stdout.isatty():
        lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    print("\n".join(lines), flush=True)


def print_table(items: Iterable[Item], columns: Columns[Item]) -> None:
    rows = [[cell(value(item)) for value in columns.values()] for item in items]
    _print_rows([[name.upper() for name in columns], *rows], heading=True)


def print_section(items: Sequence[Item], columns: Columns[Item]) -> None:
    """A table below others, unless it would be empty."""
    if items:
        say()
        print_table(items, columns)


def print_fields(values: Mapping[str, object]) -> None:
    """Prints names and values, leaving out empty values."""
    shown = {name: value for name, value in values.items() if value not in (None, "", [], {})}
    _print_rows([[name, cell(value)] for name, value in shown.items()], heading=False)


def print_list(
    as_json: bool,
    items: Iterable[Item],
    columns: Columns[Item],
    empty: str,
    most: int | None = None,
) -> None:
    """JSON has every item. A table stops after `most`, and says so."""
    if as_json:
        print_json_list(items)
        return
    shown = list(islice(items, most and most + 1))
    if not shown:
        note(empty)
        return
    print_table(shown[:most], columns)
    if most and len(shown) > most:
        note(f"These are the first {most:,}. For more use --limit, a filter or --json.")


def rows_wanted(as_json: bool, limit: int | None) -> tuple[int | None, int | None]:
    """How many items to fetch, and the `most` for `print_list`."""
    return (limit, None) if as_json or limit else (TABLE_ROWS + 1, TABLE_ROWS)


def age(moment: datetime) -> str:
    seconds = max(0, (datetime.now(UTC) - moment).total_seconds())
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


def size(count: int) -> str:
    for unit, power in (("Pi", 50), ("Ti", 40), ("Gi", 30), ("Mi", 20), ("Ki", 10)):
        if count >= 2**power:
            return f"{round(count / 2**power, 1):g}{unit}"
    return str(count)


def cores(thousandths: int) -> str:
    return f"{thousandths / 1000:.10g}"


def plural(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
