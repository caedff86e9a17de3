"""Totals over all hosts. They read the whole table, so the pages cache them."""

from collections.abc import Mapping
from typing import NamedTuple

from ...schemas.access import Caller
from ...schemas.messages.agent_api import Usage
from ...schemas.views.fleet import Census, Colouring, FleetMap, Place, Unit
from ..broker.host_state import USABLE_MEMORY
from ..broker.power import READING_LIFE
from ..db import Transaction
from ..db.paging import Where
from .hosts import GROUPS

MOST_TILES = 1200
_MOST_CATEGORIES = 12
# Up to this many hosts, their racks are likely to fit on the map.
_RACKS_FIT = 40 * MOST_TILES
_LEVELS: tuple[Unit, ...] = ("datacenter", "power_domain", "rack", "host")


class _Paint(NamedTuple):
    category: str = "''"
    used: str = "0"
    capacity: str = "0"
    joins: str = ""
    all_categories: str = "SELECT ''::text WHERE false"


# A silent host's last reading is out of date, so it is left out.
_USAGE = """LEFT JOIN unnest(%(measured)s::text[], %(cpu)s::float[]) u(host, cpu_milli)
    ON u.host = h.name AND h.state = 'healthy'"""
_CPU = "u.cpu_milli"
_IDLE = "coalesce(h.idle_watts, 0)"
_BUSY = f"CASE WHEN {_CPU} > h.cpu THEN 1 ELSE {_CPU} / greatest(h.cpu, 1) END"
_WATTS = f"coalesce(r.watts, {_IDLE} + (h.peak_watts - {_IDLE}) * {_BUSY})"
_METERS = "LEFT JOIN power_readings r ON r.host = h.name AND r.measured_at > %(since)s"
_PAINTS: dict[Colouring, _Paint] = {
    "entitlement": _Paint(
        "coalesce(h.lent_to, h.owner, '')", all_categories="SELECT name FROM entitlements"
    ),
    "profile": _Paint("coalesce(h.profile, '')", all_categories="SELECT name FROM profiles"),
    "health": _Paint("h.state"),
    "loan": _Paint(
        "coalesce('lent to ' || h.lent_to, CASE WHEN h.offered THEN 'on offer' END, '')",
        all_categories="SELECT 'lent to ' || name FROM entitlements UNION SELECT 'on offer'",
    ),
    "reserved": _Paint(used="h.cpu_used", capacity="h.cpu"),
    "load": _Paint(used=_CPU, capacity="h.cpu", joins=_USAGE),
    "power": _Paint(
        used=f"CASE WHEN h.peak_watts > 0 THEN {_WATTS} END",
        capacity="h.peak_watts",
        joins=f"{_USAGE} {_METERS}",
    ),
}

_MAP = """WITH parts AS (
    SELECT {keys}, category, count(*) AS hosts,
        count(*) FILTER (WHERE state IN ('suspect', 'lost')) AS troubled, sum(used) AS used,
        sum(capacity) FILTER (WHERE used IS NOT NULL) AS capacity
    FROM (SELECT h.datacenter, h.power_domain, h.rack, h.name AS host, h.state,
        {paint.category}::text AS category, {paint.used} AS used, {paint.capacity} AS capacity
        FROM hosts h {paint.joins} WHERE {where} {cut}) painted
    GROUP BY {keys}, category)
    SELECT (SELECT coalesce(json_agg(tile), '[]') FROM (
        SELECT {keys}, sum(hosts) AS hosts, sum(troubled) AS troubled, max(hosts) AS alike,
            (array_agg(category ORDER BY hosts DESC, category))[1] AS category,
            coalesce(sum(used), 0) AS used, coalesce(sum(capacity), 0) AS capacity
        FROM parts GROUP BY {keys} ORDER BY {order} LIMIT %(tiles)s) tile) AS tiles,
    (SELECT coalesce(json_object_agg(category, hosts), '{{}}') FROM (
        SELECT category, sum(hosts) AS hosts FROM parts GROUP BY category
        ORDER BY category != '', 2 DESC, 1 LIMIT %(categories)s) largest) AS categories,
    ARRAY({paint.all_categories} ORDER BY 1) AS all_categories,
    %(unit)s::text AS unit, %(hosts)s AS hosts"""


def census(tx: Transaction, caller: Caller) -> list[Census]:
    caller.require_reader()
    groups = ", ".join(f"count(*) FILTER (WHERE {sql}) AS {name}" for name, sql in GROUPS.items())
    return tx.select(
        Census,
        f"""SELECT state, count(*) AS hosts, {groups}, sum(cpu) AS cpu, sum(cpu_used) AS cpu_used,
            sum({USABLE_MEMORY}) AS memory, sum(memory_used) AS memory_used
        FROM hosts WHERE state != 'retired' GROUP BY state ORDER BY state != 'healthy', state""",
    )


def needs_usage(colouring: Colouring) -> bool:
    return _USAGE in _PAINTS[colouring].joins


def fleet_map(
    tx: Transaction,
    caller: Caller,
    place: Place,
    colouring: Colouring,
    usage: Mapping[str, Usage] | None = None,
) -> FleetMap:
    """Uses the smallest unit whose tiles fit. If none does, only the first tiles are returned."""
    caller.require_reader()
    where = Where("h.state != 'retired'")
    for level, name in place._asdict().items():
        where.given(f"h.{level} = {{}}", name)
    hosts = tx.value(f"SELECT count(*) FROM hosts h WHERE {where}", **where.parameters)
    coarsest = max((at + 1 for at, name in enumerate(place) if name is not None), default=0)
    depth = max(coarsest, 3 if hosts <= MOST_TILES else 2 if hosts <= _RACKS_FIT else 1)
    while True:
        keys = _LEVELS[: depth + 1]
        query = _MAP.format(
            keys=", ".join(keys),
            # By length first, so that rack-2 comes before rack-10.
            order=", ".join(f"length({key}), {key}" for key in keys),
            paint=_PAINTS[colouring],
            where=where,
            cut="ORDER BY h.name LIMIT %(tiles)s" if "host" in keys else "",
        )
        (drawn,) = tx.select(
            FleetMap,
            query,
            tiles=MOST_TILES + 1,
            categories=_MOST_CATEGORIES,
            since=tx.now - READING_LIFE,
            unit=keys[-1],
            hosts=hosts,
            measured=list(usage or ()),
            cpu=[each.cpu_milli for each in (usage or {}).values()],
            **where.parameters,
        )
        if len(drawn.tiles) <= MOST_TILES or depth == coarsest:
            return drawn
        depth -= 1
