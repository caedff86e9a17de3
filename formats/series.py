"""A table of demand over time, with the columns `timestamp` and `value`."""

from datetime import UTC, datetime

from .problems import Problems
from .tabular import read_table

TIME_COLUMNS = ("timestamp", "time", "datetime", "date")
NO_VALUE = ("", "nan", "null", "na", "n/a", "#n/a")


def read_samples(data: bytes, filename: str) -> list[tuple[float, float]]:
    """Returns (seconds since the epoch, demand) pairs in order. A time without a zone is in UTC.

    A row without a value is a gap.
    """
    problems = Problems(filename)
    table = read_table(data, problems, TIME_COLUMNS, known={"value"})
    clock = next(table.columns.index(name) for name in TIME_COLUMNS if name in table.columns)
    others = [at for at, name in enumerate(table.columns) if name and at != clock]
    if "value" not in table.columns and len(others) != 1:
        problems.stop(table.header_line, "name the column that holds the demand `value`")
    column = table.columns.index("value") if "value" in table.columns else others[0]
    samples: dict[float, float] = {}
    for line, cells in table.rows():
        if cells[column].lower() in NO_VALUE:
            continue
        try:
            at, value = _seconds(cells[clock]), float(table.number(cells[column], column))
            if value < 0:
                raise ValueError(f"demand cannot be {cells[column]}")
            samples[at] = max(value, samples.get(at, 0.0))
        except ValueError as error:
            problems.add(line, str(error))
    problems.check()
    return sorted(samples.items())


def _seconds(stamp: str) -> float:
    # A smaller number is probably a spreadsheet's count of days, not seconds since 1970.
    if stamp.replace(".", "", 1).isdecimal() and 1e8 < float(stamp) < 1e14:
        # Above 1e11 it must be milliseconds: as seconds it would be thousands of years away.
        return float(stamp) / (1000 if float(stamp) > 1e11 else 1)
    try:
        moment = datetime.fromisoformat(stamp.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"write the time {stamp[:40]!r} like 2024-07-31 13:30:00") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
