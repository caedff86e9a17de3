"""Gives each tile of the map a colour, and a short label with the same meaning."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...schemas.views.fleet import Colouring, FleetMap, Tile
from .wording import plural, tone

_HUES = 8
_STEPS = (20, 40, 60, 80)
_MEASURES = {
    "load": "of CPU in use",
    "reserved": "of CPU reserved",
    "power": "of peak power",
}
_NONE = {"entitlement": "free pool", "profile": "no profile", "loan": "not lent"}
_SIGNS = {"healthy": "✓", "suspect": "?", "lost": "✕", "expected": "…", "retired": "-"}


class Swatch(NamedTuple):
    style: str
    code: str
    label: str
    hosts: int | None = None


class Painted(NamedTuple):
    tile: Tile
    swatch: Swatch
    description: str


@dataclass(frozen=True)
class PaintedMap:
    legend: list[Swatch]
    # By data center, power domain and rack. A level that a tile spans has the key None.
    places: dict[str, dict[str | None, dict[str | None, list[Painted]]]]


def paint(fleet: FleetMap, colouring: Colouring) -> PaintedMap:
    measure = _MEASURES.get(colouring)
    swatches = {} if measure else _swatches(fleet, colouring)
    rest = Swatch("hue-rest", "+", "others", fleet.hosts - sum(fleet.categories.values()))
    legend = _scale(measure) if measure else [*swatches.values(), *([rest] if rest.hosts else [])]
    painted = PaintedMap(legend, {})
    for tile in fleet.tiles:
        if measure:
            swatch = _shade(tile, measure)
            said = swatch.label
        else:
            swatch = swatches.get(tile.category, rest)
            said = tile.category or swatch.label
            said = said if tile.alike == tile.hosts else f"{tile.alike:,} of them {said}"
        parts = [said] if fleet.unit == "host" else [plural(tile.hosts, "host"), said]
        if tile.troubled:
            parts.append("silent" if fleet.unit == "host" else f"{tile.troubled:,} silent")
        domain = tile.power_domain if fleet.unit in ("host", "rack") else None
        rack = tile.rack if fleet.unit == "host" else None
        racks = painted.places.setdefault(tile.datacenter, {}).setdefault(domain, {})
        racks.setdefault(rack, []).append(Painted(tile, swatch, ", ".join(parts)))
    return painted


def _swatches(fleet: FleetMap, colouring: Colouring) -> dict[str, Swatch]:
    """Colours and codes are given out among all categories, and not just among those in view."""
    categories, swatches, initials = fleet.categories, {}, Counter[str]()
    taken: set[str] = set()
    for at, name in enumerate(
        dict.fromkeys([*fleet.all_categories, *sorted(filter(None, categories))])
    ):
        if colouring == "health":
            style, code = f"tone-{tone(name)}", _SIGNS.get(name, name[:2])
        else:
            style, code = f"hue-{at % _HUES}", name.removeprefix("lent to ")[:2].title()
            while code in taken:
                initials[code[0]] += 1
                code = f"{code[0]}{initials[code[0]]}"
            taken.add(code)
        if name in categories:
            swatches[name] = Swatch(style, code, name, categories[name])
    if "" in categories:
        swatches[""] = Swatch("hue-none", "·", _NONE[colouring], categories[""])
    return swatches


def _shade(tile: Tile, measure: str) -> Swatch:
    if not tile.capacity:
        return Swatch("hue-none", "·", "no reading")
    share = round(100 * tile.used / tile.capacity)
    return Swatch(f"heat-{bisect_right(_STEPS, share)}", str(share), f"{share}% {measure}")


def _scale(measure: str) -> list[Swatch]:
    labels = [f"under {step}%" for step in _STEPS] + [f"{_STEPS[-1]}% or more {measure}"]
    shades = [Swatch(f"heat-{at}", "", label) for at, label in enumerate(labels)]
    return [*shades, Swatch("hue-none", "·", "no reading")]
