"""What each column of a fleet file means, and how its cells are read."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from ..schemas.mistakes import closest, quoted
from ..schemas.units import GIB, parse_bytes
from .tabular import column_name

ReadNumber = Callable[[str], Decimal]
Value = str | int | float | dict[str, str] | None

_NO_VALUE = frozenset({"-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "none", "null", "~"})
_QUANTITY = re.compile(r"(.*[0-9.,])\s*([A-Za-z]*)")
_UNITS = {"bytes": 1} | {
    spelling.lower(): parse_bytes(f"1{spelling}")
    for prefix in "KMGT"
    for spelling in (f"{prefix}i", f"{prefix}iB", f"{prefix}B")
}


@dataclass(frozen=True)
class Column:
    """The HostFacts field that a column fills, and the function that parses a non-empty cell."""

    field: str
    read: Callable[[str, ReadNumber], Value]


def _text(cell: str, _: ReadNumber) -> Value:
    return unicodedata.normalize("NFC", cell)


def _lower(cell: str, _: ReadNumber) -> Value:
    return cell.lower()


def _quantity(field: str, scale: Callable[[Decimal, str], Decimal | float]) -> Column:
    def read(cell: str, number: ReadNumber) -> Value:
        if cell.lower() in _NO_VALUE:
            return None
        match = _QUANTITY.fullmatch(cell) if len(cell) <= 60 else None
        if not match:
            raise ValueError(
                f"{quoted(cell)} is not a number: if it is a label, name the column label:NAME"
            )
        amount = number(match[1])
        if amount < 0:
            raise ValueError(f"{cell} is negative")
        value = scale(amount, match[2])
        if isinstance(value, float):
            return value
        if value != value.to_integral_value():
            raise ValueError(f"{cell} has too many decimal places: round it")
        return int(value)

    return Column(field, read)


def _factor(unit: str, factors: dict[str, int]) -> int:
    if unit.lower() not in factors:
        raise ValueError(f"the unit {unit} does not fit this column: write the number alone")
    return factors[unit.lower()]


def _count(field: str, factors: dict[str, int]) -> Column:
    return _quantity(field, lambda amount, unit: amount * _factor(unit, factors))


def _watts(field: str) -> Column:
    factors = {"": 1, "w": 1, "kw": 1000}
    return _quantity(field, lambda amount, unit: float(amount * _factor(unit, factors)))


def _size(field: str, factor: int | None) -> Column:
    def scale(amount: Decimal, unit: str) -> Decimal:
        if unit:
            return Decimal(parse_bytes(f"{amount:f}{unit}"))
        # A number under 1 GiB is probably in kilobytes or another unit, so do not assume bytes.
        if factor is None and 0 < amount < GIB:
            raise ValueError(
                f"{amount:f} has no unit: write it like 64Gi, or name the column {field}_gib"
            )
        return Decimal(int(amount * (factor or 1)))

    return _quantity(field, scale)


def _labels(cell: str, _: ReadNumber) -> Value:
    if len(cell) > 10_000:
        raise ValueError("is longer than 10,000 characters")
    labels: dict[str, str] = {}
    tight = re.sub(" ?= ?(?![^ =]+=)", "=", " ".join(cell.split()))
    for pair in filter(None, map(str.strip, re.split(r"[,;|]| (?=[^ =,;|]+=)", tight))):
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise ValueError(f"{quoted(pair)} is not a label: write them like disk=ssd;nic=25g")
        if key in labels:
            raise ValueError(f"the label {quoted(key)} is there twice")
        labels[key] = value
    return labels


def _label(key: str) -> Column:
    return Column("labels", lambda cell, _: {key: cell})


def _known_columns() -> dict[str, Column]:
    spellings = {
        "name host hostname host_name": Column("name", _lower),
        "kind": Column("kind", _lower),
        "address ip ip_address": Column("address", _text),
        "region": Column("region", _text),
        "datacenter data_center datacentre data_centre dc": Column("datacenter", _text),
        "power_domain powerdomain pd": Column("power_domain", _text),
        "rack": Column("rack", _text),
        "type host_type hardware hardware_type": Column("type", _text),
        "cpu cpus cores cpu_cores vcpu vcpus": _count(
            "cpu_milli", {"": 1000, "cores": 1000, "m": 1}
        ),
        "cpu_milli millicores": _count("cpu_milli", {"": 1, "m": 1}),
        "gpus gpu gpu_count": _count("gpus", {"": 1}),
        "gpu_model gpu_type": Column("gpu_model", _text),
        "watts peak_watts max_watts power_w power_watts": _watts("peak_watts"),
        "idle_watts": _watts("idle_watts"),
        "labels tags": Column("labels", _labels),
    }
    columns = {name: column for names, column in spellings.items() for name in names.split()}
    for field, names in {"memory": ("memory", "mem", "ram"), "disk": ("disk", "storage")}.items():
        for name in names:
            columns[name] = _size(field, None)
            columns |= {f"{name}_{unit}": _size(field, size) for unit, size in _UNITS.items()}
    return columns


KNOWN = _known_columns()
NAME_COLUMNS = frozenset(name for name, column in KNOWN.items() if column.field == "name")


def column_for(title: str) -> Column:
    """An unknown column is a label. Raises ValueError if it looks like a misspelt known one."""
    if label := re.fullmatch(r"labels?\s*[:.]\s*(.+)", title, re.IGNORECASE):
        return _label(label[1])
    name = column_name(title[:200])
    if name in KNOWN:
        return KNOWN[name]
    if guess := _likely_meant(name):
        raise ValueError(
            f"did you mean {guess}? To keep it as a label, name it {quoted('label:' + title)}"
        )
    return _label("_".join(title.lower().split()))


def _likely_meant(name: str) -> str | None:
    if re.fullmatch("(cpu|disk|memory|storage)_(model|type)", name):
        return None
    swapped = (known for known in KNOWN if len(name) > 3 and sorted(known) == sorted(name))
    return next(swapped, None) or closest(name, KNOWN, cutoff=0.82)
