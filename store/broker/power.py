"""Power limits of racks and power domains, and readings of what hosts draw."""

from collections.abc import Mapping

from ...planning.loads import Measured
from ...planning.rebalance import PowerLimit
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.messages.agent_api import Usage
from ...schemas.tables import elastic
from ...schemas.views.rebalancing import PowerLimitView, PowerPushed, SetPowerLimit
from ..db import Transaction

# After this long without a new reading, a host's power is estimated again.
READING_LIFE = 600.0

_COVERS = """CASE l.level WHEN 'rack' THEN h.rack ELSE h.power_domain END = l.name
    AND l.datacenter IN ('', h.datacenter) AND h.state != 'retired'"""
# SQL that is true of a host `h` whose power counts towards a limit.
IS_LIMITED = f"EXISTS (SELECT FROM power_limits l WHERE {_COVERS})"


def set_limit(tx: Transaction, caller: Caller, limit: SetPowerLimit) -> None:
    caller.require_admin("set a power limit")
    key = limit.model_dump(exclude={"watts"})
    where = f"{limit.level.replace('_', ' ')} {limit.name}"
    where += f" in {limit.datacenter}" if limit.datacenter else ""
    if limit.watts is None:
        if not tx.execute(
            "DELETE FROM power_limits "
            "WHERE (level, name, datacenter) = (%(level)s, %(name)s, %(datacenter)s)",
            **key,
        ):
            raise NotFound(f"{where} has no power limit")
        tx.record("power_limit.removed", f"removed the power limit of {where}", author=caller.name)
        return
    if not tx.value(
        "SELECT true FROM hosts h, (VALUES (%(level)s, %(name)s, %(datacenter)s)) "
        f"l(level, name, datacenter) WHERE {_COVERS} LIMIT 1",
        **key,
    ):
        raise NotFound(f"no host stands in {where}")
    tx.upsert(elastic.PowerCap, [limit.model_dump()])
    tx.record("power_limit.set", f"limited {where} to {limit.watts:,.0f} W", author=caller.name)


def limited_hosts(tx: Transaction) -> list[str]:
    """Those with an agent, whose power is estimated from their usage."""
    return tx.values(
        f"SELECT DISTINCT h.name FROM power_limits l JOIN hosts h ON {_COVERS} "
        "WHERE h.kind != 'inventory'"
    )


def list_limits(
    tx: Transaction, caller: Caller, usage: Mapping[str, Usage]
) -> list[PowerLimitView]:
    caller.require_reader()
    return tx.select(
        PowerLimitView,
        f"""SELECT l.*, coalesce((
            SELECT round(sum(coalesce(r.watts, coalesce(h.idle_watts, 0)
                + greatest(h.peak_watts - coalesce(h.idle_watts, 0), 0) * least(1,
                    coalesce(u.cpu_milli, 0) / greatest(h.cpu, 1)))))
            FROM hosts h
            LEFT JOIN unnest(%(hosts)s::text[], %(cpu)s::float[]) u(host, cpu_milli)
                ON u.host = h.name
            LEFT JOIN power_readings r ON r.host = h.name AND r.measured_at > %(since)s
            WHERE {_COVERS} GROUP BY h.datacenter, h.power_domain ORDER BY 1 DESC LIMIT 1
        ), 0) AS drawn FROM power_limits l ORDER BY l.level, l.name, l.datacenter""",
        hosts=list(usage),
        cpu=[sum(task.cpu_milli for task in each.tasks) for each in usage.values()],
        since=tx.now - READING_LIFE,
    )


def push_readings(tx: Transaction, caller: Caller, watts: Mapping[str, float]) -> PowerPushed:
    caller.require_fleet_operator("push power readings")
    known = tx.values("SELECT name FROM hosts WHERE name = ANY(%(names)s)", names=list(watts))
    if unknown := sorted(watts.keys() - known):
        raise NotFound(f"there is no host {unknown[0]}")
    rows = [{"host": host, "watts": watts[host], "measured_at": tx.now} for host in sorted(watts)]
    tx.upsert(elastic.PowerReading, rows)
    return PowerPushed(recorded=len(rows))


def limits(tx: Transaction) -> list[PowerLimit]:
    rows = tx.tuples("SELECT level, name, watts, nullif(datacenter, '') FROM power_limits")
    return [PowerLimit(*row) for row in rows]


# Hosts without an agent have no load and run no task. They matter only for what they draw.
MEASURED = f"h.state != 'retired' AND (h.kind = 'real' OR {IS_LIMITED})"


def measured(tx: Transaction, usage: Mapping[str, Usage]) -> dict[str, Measured]:
    rows = tx.tuples(
        f"""SELECT h.name, h.kind = 'real', EXISTS (
            SELECT FROM drain_requests WHERE host = h.name AND phase != 'ended'
        ), h.idle_watts, h.peak_watts, r.watts FROM hosts h
        LEFT JOIN power_readings r ON r.host = h.name AND r.measured_at > %(since)s
        WHERE {MEASURED}""",
        since=tx.now - READING_LIFE,
    )
    return {
        name: Measured(name, usage[name].model_dump() if real and name in usage else None, *rest)
        for name, real, *rest in rows
    }
