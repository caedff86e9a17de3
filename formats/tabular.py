"""CSV as spreadsheets save it.

problems = Problems("load.csv")
table = read_table(data, problems, required={"time"}, known={"load"})
load = table.columns.index("load")
values = [table.number(cells[load], load) for line, cells in table.rows()]
problems.check()
"""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice

from ..schemas.mistakes import quoted
from .encoding import decode
from .problems import Problems

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 50
_MAX_COLUMNS = 1000

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_TOTAL = re.compile("(?=[A-Z])(?i:(grand |sub)?totals?|sum):?")
_LEADING_NUMBER = re.compile("[0-9.,]+")
# By decimal mark. Thousands are grouped by the other mark, a space or an apostrophe.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}\s'\u2019][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
        rf"|[{mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?"
    )
    for mark, other in (".,", ",.")
}


def column_name(title: str) -> str:
    """`Memory (GiB)`, `memory-gib` and `memoryGib` are all `memory_gib`."""
    spaced = re.sub("(?<=[a-z]{2})(?=[A-Z])(?!B)", "_", title)
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def parse_number(text: str) -> Decimal:
    """Raises ValueError if the text is not a number, or is ambiguous like `1,024`."""
    return _one_reading(text, _readings(text))


def _readings(text: str) -> dict[str, Decimal]:
    """Maps each decimal mark (point or comma) to the value that the text has with that mark."""
    return {
        mark: Decimal(re.sub(f"[^0-9eE+{mark}-]", "", text).replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if len(text) <= 50 and pattern.fullmatch(text)
    }


def _one_reading(text: str, readings: dict[str, Decimal]) -> Decimal:
    values = sorted(set(readings.values()))
    if not values:
        raise ValueError(f"{quoted(text)} is not a number")
    if len(values) > 1:
        raise ValueError(
            f"{text} could be {values[0]} or {values[1]}: write it without a thousands "
            "separator, or with more or fewer than three decimals"
        )
    return values[0]


class Table:
    """`titles` are the header's cells as typed; `columns` are the same after `column_name`."""

    def __init__(self, text: str, separator: str, header: "_Row", problems: Problems) -> None:
        self._text = text
        self._separator = separator
        self._problems = problems
        self._marks: dict[int, str | None] = {}
        self.header_line, self._header_end, self.titles = header
        self.columns = [column_name(title) for title in self.titles]

    def rows(self, min_cells: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's line number and trimmed cells, one per column. Reports bad rows.

        Spreadsheets may leave out a row's last cells when they are empty, so a short row is bad
        only below `min_cells`.
        """
        width = len(self.columns)
        for line, cells in self._body():
            if any(cells[width:]) or len(cells) < min_cells:
                advice = f"put a value that holds {self._separator!r} in double quotes"
                self._problems.add(
                    line,
                    f"the row has {len(cells)} cells but the header has {width}: "
                    + (advice if len(cells) > width else "fill it in, or remove it"),
                )
            else:
                yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    def number(self, text: str, column: int) -> Decimal:
        """Like `parse_number`, but the rest of the column may settle what `1,024` means."""
        readings = _readings(text)
        if len(set(readings.values())) > 1:
            if column not in self._marks:
                self._marks[column] = self._decimal_mark(column)
            mark = self._marks[column]
            if mark is None and "." in text and self._separator != ";":
                mark = "."
            if mark is not None:
                return readings[mark]
        return _one_reading(text, readings)

    def _decimal_mark(self, column: int) -> str | None:
        texts = {cells[column] for _, cells in self._body() if len(cells) > column}
        numbers = (match[0] for text in texts if (match := _LEADING_NUMBER.match(text)))
        marks = {next(iter(found)) for found in map(_readings, numbers) if len(found) == 1}
        return marks.pop() if len(marks) == 1 else None

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        line = self._header_end
        try:
            for start, end, cells in _rows(self._text, self._separator, skip=self._header_end):
                line = end
                # Files that were joined together repeat their header.
                if any(cells) and cells != self.titles and not _is_comment_or_total(cells):
                    yield start, cells
        except csv.Error as error:
            self._problems.stop(line + 1, f"not valid CSV ({error}): check the row's quotes")


def _is_comment_or_total(cells: list[str]) -> bool:
    """True for a comment or a row of totals."""
    if cells[0].startswith("#"):
        return not any(cells[1:])
    return bool(_TOTAL.fullmatch(cells[0])) and all(_readings(c) for c in cells[1:] if c)


# The first line, the last line and the cells.
_Row = tuple[int, int, list[str]]


def read_table(
    data: bytes, problems: Problems, required: Collection[str], known: Collection[str] = ()
) -> Table:
    """Finds the separator and the header, and raises BadInput if there is none.

    The header has at least one of the `required` column names. If several rows do, the one with the
    most `required` and `known` names wins, so a title row is not taken for the header.
    """
    text = decode(data, problems.filename, errors="windows-1252").text
    declared = re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE)
    if declared and declared[1] == '"':
        problems.stop(1, "a double quote cannot be the separator")
    best: tuple[int, str, _Row] | None = None
    for separator in declared[1] if declared else _SEPARATORS:
        for row in _first_rows(text, separator):
            names = {column_name(cell[:200]) for cell in row[2][:_MAX_COLUMNS]}
            score = sum(name in required or name in known for name in names)
            if not names.isdisjoint(required) and (best is None or score > best[0]):
                best = score, separator, row
    if best is None:
        problems.stop(
            1, f"there is no header: the first row needs a column {' or '.join(sorted(required))}"
        )
    _, separator, header = best
    if len(header[2]) > _MAX_COLUMNS:
        problems.stop(header[0], f"more than the limit of {_MAX_COLUMNS:,} columns")
    table = Table(text, separator, header, problems)
    for position, name in enumerate(table.columns):
        if name and name in table.columns[:position]:
            problems.stop(header[0], f"the column {quoted(table.titles[position])} is there twice")
    return table


def _first_rows(text: str, separator: str) -> Iterator[_Row]:
    # Quotes may be unbalanced in a title row, or when the separator is the wrong one.
    with suppress(csv.Error):
        yield from islice(_rows(text[:1_000_000], separator, strict=False), _MAX_TITLE_ROWS + 1)


def _rows(text: str, separator: str, skip: int = 0, strict: bool = True) -> Iterator[_Row]:
    lines = (match[0] for match in islice(_LINE.finditer(text), skip, None))
    # People pad their columns, but the csv module allows nothing after a closing quote.
    padding = re.compile(f'" +(?=[{re.escape(separator)}]|$)')
    unpadded = (_unpad(line, padding) if '" ' in line else line for line in lines)
    reader = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=strict)
    end = skip
    for cells in reader:
        start, end = end + 1, skip + reader.line_num
        yield start, end, [_unwrap(cell) if '="' in cell else cell.strip() for cell in cells]


def _unpad(line: str, padding: re.Pattern[str]) -> str:
    quotes = position = 0

    def trim(match: re.Match[str]) -> str:
        nonlocal quotes, position
        quotes += line.count('"', position, match.end())
        position = match.end()
        return match[0] if quotes % 2 else '"'

    return padding.sub(trim, line)


def _unwrap(cell: str) -> str:
    """`="007"` is how a spreadsheet is told to keep leading zeros."""
    match = re.fullmatch('="([^"]*)"', cell.strip())
    return (match[1] if match else cell).strip()
