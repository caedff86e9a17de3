"""`tw host drain` and `undrain`. A drain is a maintenance that takes all its hosts at once."""

from collections.abc import Collection

from ...schemas.access import Caller
from ...schemas.errors import BadInput
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.settings import Settings
from ...schemas.views.maintenance import DrainHosts
from ..db.database import Transaction
from ..pooling import profile_failures
from . import record
from .commands import OPEN, commit, create, deadline_at, read_deadline, refresh_holds
from .progress import Look


def drain(tx: Transaction, caller: Caller, wish: DrainHosts, settings: Settings) -> str:
    """Returns the drain's name. Asked again for the same hosts, it is the same drain."""
    caller.require_fleet_operator("drain a host")
    record.lock(tx)
    names = sorted(set(wish.hosts))
    deadline = None if wish.deadline is None else read_deadline(wish.deadline)
    same = tx.value(
        """SELECT name FROM maintenances m WHERE drain AND ended_at IS NULL AND state = 'running'
        AND spec ->> 'impact' = %(impact)s AND %(names)s::text[] = ARRAY(
            SELECT host FROM maintenance_hosts WHERE maintenance = m.name
            AND state IN ('draining', 'away') ORDER BY host COLLATE "C")""",
        names=names,
        impact=wish.impact,
    )
    if same:
        row = record.require(tx, same)
        if deadline is not None:
            row.deadline = deadline_at(tx, deadline, tx.now)
            refresh_holds(tx, row, settings)
    else:
        last = tx.value(
            "SELECT max(substring(name FROM '^drain-([0-9]{1,15})$')::bigint) FROM maintenances"
        )
        spec = MaintenanceSpec.model_validate(
            wish.document()
            | {"name": f"drain-{(last or 0) + 1}", "hosts": names, "max_parallel": len(names)}
        )
        row = create(tx, caller, spec, settings, drain=True)
    deed = f"asked to drain {record.name_some(names)} as"
    commit(Look(tx, row, settings), tx, caller, row, "drain", deed)
    return row.name


def undrain(tx: Transaction, caller: Caller, names: Collection[str], settings: Settings) -> None:
    """Ends every drain of these hosts, and takes back those set aside. Other holds stay."""
    caller.require_fleet_operator("undrain a host")
    record.lock(tx)
    known = tx.values("SELECT name FROM hosts WHERE name = ANY(%(names)s)", names=list(names))
    if unknown := set(names) - set(known):
        raise BadInput(f"there is no host {record.name_some(unknown)}")
    profile_failures.take_back(tx, names, caller.name)
    for name, drained in tx.tuples(
        "SELECT name, array_agg(host) FROM maintenances m JOIN maintenance_hosts t ON "
        "t.maintenance = name WHERE drain AND host = ANY(%(names)s) AND t.state = ANY(%(open)s) "
        "GROUP BY name ORDER BY name",
        names=list(names),
        open=list(OPEN),
    ):
        row, wanted = record.require(tx, name), set(drained)
        look = Look(tx, row, settings)
        for turn in look.turns:
            if turn.host in wanted:
                turn.worked = True
                if turn.state != "away":
                    turn.become("cancelled", tx.now)
        commit(look, tx, caller, row, "undrain", f"undrained {record.name_some(wanted)} in")
