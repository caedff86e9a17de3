"""Names, sizes, durations and shares, as people write them in files."""

import math
import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

from .mistakes import quoted

MAX_NAME_LENGTH = 63
NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9-]*")

KIB, MIB, GIB, TIB, PIB = (1024**power for power in range(1, 6))
_BINARY = {"Pi": PIB, "Ti": TIB, "Gi": GIB, "Mi": MIB, "Ki": KIB}
_DECIMAL = {"P": 10**15, "T": 10**12, "G": 10**9, "M": 10**6, "K": 10**3, "k": 10**3, "": 1}
_SECONDS = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})"
_DURATION_PART = re.compile(_NUMBER + r" ?(ms|[smhdw]) ?")
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_MAX_BYTES = 2**60
# Thousandths of a core must fit a 32-bit column.
_MAX_CORES = 2_000_000
_MAX_SECONDS = 10 * 366 * 86400


def check_name(text: str) -> str:
    if not NAME_PATTERN.fullmatch(text) or len(text) > MAX_NAME_LENGTH:
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text[:200]))
        guess = re.sub("[^a-z0-9]+", "-", unaccented.lower()).strip("-")
        raise ValueError(
            f"{quoted(text)} is not a name: use up to {MAX_NAME_LENGTH} lower-case letters, digits "
            "and hyphens, starting with a letter or digit"
            + (f", such as {guess}" if 0 < len(guess) <= MAX_NAME_LENGTH else "")
        )
    return text


def parse_bytes(value: Any) -> int:
    text = str(value).strip()
    match = re.fullmatch(_NUMBER + r" ?([A-Za-z]{0,12})", text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a size: write it like 256Mi or 4Gi")
    number, unit = match.groups()
    factor = (_BINARY | _DECIMAL).get(unit.removesuffix("B"))
    if factor is None:
        guess = unit[0].upper() + "i" if unit[0].upper() in "KMGTP" else "Mi"
        raise ValueError(f"the unit of {text!r} is unclear: did you mean {number}{guess}?")
    size = int(Decimal(number) * factor)
    if factor == 1 and size != Decimal(number) and unit:
        raise ValueError(f"{text} is not a whole number of bytes")
    if not unit and 0 < Decimal(number) < MIB:
        raise ValueError(f"{text} has no unit: did you mean {number}Mi?")
    if size > _MAX_BYTES:
        raise ValueError(f"{text} is too large")
    return size


def format_bytes(size: int) -> str:
    """The exact size, in the largest binary unit that divides it."""
    for unit, factor in _BINARY.items():
        if size and size % factor == 0:
            return f"{size // factor}{unit}"
    return f"{size}B"


def parse_duration(value: Any) -> float:
    """Seconds. A bare number other than 0 is refused: its unit would be a guess."""
    text = str(value).strip()
    if re.fullmatch(_NUMBER, text):
        if float(text) == 0:
            return 0.0
        raise ValueError(f"{text} has no unit: did you mean {text}s?")
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{text[:40]!r} is not a duration: write it like 500ms, 30s, 10m or 1h30m")
    seconds = sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text))
    if seconds > _MAX_SECONDS:
        raise ValueError(f"{quoted(text)} is longer than ten years")
    return round(seconds, 3)


def format_duration(seconds: float) -> str:
    milliseconds = round(seconds * 1000)
    for unit in ("d", "h", "m", "s"):
        step = round(_SECONDS[unit] * 1000)
        if milliseconds and milliseconds % step == 0:
            return f"{milliseconds // step}{unit}"
    return f"{milliseconds}ms" if milliseconds else "0s"


def parse_cores(value: Any) -> float:
    text = str(value).strip()
    match = re.fullmatch(_NUMBER + "([eE][+-]?[0-9]{1,2})?(m?)", text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a number of cores: write it like 2, 0.5 or 500m")
    milli = Decimal(match[1] + (match[2] or "")) * (1 if match[3] else 1000)
    if milli != int(milli):
        raise ValueError(f"{text} is finer than a thousandth of a core")
    if milli > _MAX_CORES * 1000:
        raise ValueError(f"{text} is more than {_MAX_CORES:,} cores")
    return int(milli) / 1000


def parse_time(value: Any) -> datetime:
    """Parses an ISO 8601 time, which must have a zone, and converts it to UTC."""
    text = value.isoformat() if isinstance(value, datetime) else str(value).strip()
    try:
        time = datetime.fromisoformat(re.sub(r" ?(UTC|GMT|z)$", "Z", text[:80]))
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is not a time: write it like 2027-01-10T02:00:00Z"
        ) from None
    if time.tzinfo is None:
        raise ValueError(
            f"{quoted(text)} has no time zone: write {time.isoformat()}Z for UTC, "
            "or end it with an offset such as +01:00"
        )
    if not 1970 <= time.year < 9000:
        raise ValueError(f"the year {time.year} is out of range")
    return time.astimezone(UTC)


def parse_share(value: Any) -> int | str:
    """A number of tasks, or a percentage of the job kept as text such as `25%`."""
    text = str(value).strip()
    if re.fullmatch("[0-9]{1,9}", text):
        return int(text)
    match = re.fullmatch(_NUMBER + " ?%", text)
    if not match or float(match[1]) > 100:
        raise ValueError(f"{text[:40]!r} is neither a number of tasks nor a percentage like 25%")
    return f"{Decimal(match[1]).normalize():f}%"


def share_of(share: int | str, total: int) -> int:
    """A percentage rounds down, but to no less than 1 unless it is 0%."""
    if isinstance(share, int):
        return share
    percent = Decimal(share[:-1])
    return max(1, math.floor(total * percent / 100)) if percent else 0


def within(low: float, high: float, show: Callable[[Any], str]) -> AfterValidator:
    """A range check whose error shows the bounds in the field's own units."""

    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"must be from {show(low)} to {show(high)}")
        return value

    return AfterValidator(check)


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str) and _UNSTORABLE.search(value):
        raise ValueError("text cannot hold a NUL character or half of a surrogate pair")
    return value


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})

Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[str, BeforeValidator(_as_text), AfterValidator(check_name)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), PlainSerializer(format_bytes), _TEXT_OR_NUMBER]
Duration = Annotated[
    float, BeforeValidator(parse_duration), PlainSerializer(format_duration), _TEXT_OR_NUMBER
]
Cores = Annotated[float, BeforeValidator(parse_cores), _TEXT_OR_NUMBER]
Share = Annotated[int | str, BeforeValidator(parse_share)]

# A duration that may not be zero.
Timeout = Annotated[Duration, within(0.001, _MAX_SECONDS, format_duration)]
