"""`tw rebalance` and `tw power`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ..schemas.errors import BadInput
from . import output
from .common import HostName, Json, client, group

if TYPE_CHECKING:
    from ..schemas.views.rebalancing import Level

power = group("Limit the power of racks and power domains, and report hosts' power.")

_Rack = Annotated[str | None, typer.Option("--rack", metavar="NAME")]
_Domain = Annotated[str | None, typer.Option("--power-domain", metavar="NAME")]
_Datacenter = Annotated[
    str, typer.Option(metavar="NAME", help="Default: wherever that name is used.")
]


def rebalance(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the moves.")] = False,
    as_json: Json = False,
) -> None:
    """Move tasks to relieve hot hosts and power limits, repair spread and free hosts.

    Each move needs its job's budget and controller to allow it. The command does not wait.

    Example: tw rebalance --dry-run
    """
    done = client().fleet.rebalance(dry_run=dry_run)
    if as_json:
        output.print_json(done)
        return
    if done.moves:
        columns = output.fields("job", "task", "source", "destination")
        columns["cause"] = lambda move: move.cause + (" (swap)" if move.swap else "")
        if not dry_run:
            columns |= output.fields("requested")
        output.print_table(done.moves, columns | output.fields("reason"))
        output.say()
    output.say(done.gain)
    for problem in done.unresolved:
        output.say(f"Note: {problem}.")
    if done.moves:
        left = f"This hour's budget has {output.plural(done.budget_left, 'move')} left."
        output.say(f"Nothing was moved. {left}" if dry_run else left)


def _place(rack: str | None, domain: str | None) -> tuple["Level", str]:
    if rack and not domain:
        return "rack", rack
    if domain and not rack:
        return "power_domain", domain
    raise BadInput("give either --rack or --power-domain")


@power.command()
def limit(
    watts: float,
    rack: _Rack = None,
    domain: _Domain = None,
    datacenter: _Datacenter = "",
    as_json: Json = False,
) -> None:
    """Have the rebalancer keep a rack or a power domain under this many watts. Admins only.

    Example: tw power limit 8000 --rack r12
    """
    level, name = _place(rack, domain)
    limits = client().fleet.limit_power(level, name, watts, datacenter)
    output.report(as_json, limits, f"{name}: limited to {watts:,.0f} W")


@power.command()
def unlimit(
    rack: _Rack = None, domain: _Domain = None, datacenter: _Datacenter = "", as_json: Json = False
) -> None:
    """Remove a limit.

    Example: tw power unlimit --rack r12
    """
    level, name = _place(rack, domain)
    limits = client().fleet.limit_power(level, name, None, datacenter)
    output.report(as_json, limits, f"{name}: no longer limited")


@power.command("list")
def list_limits(as_json: Json = False) -> None:
    """List the limits, and the power drawn under each.

    Example: tw power list
    """
    columns = output.fields("level", "name", "datacenter")
    columns["limit"] = lambda each: f"{each.watts:,.0f} W"
    columns["drawn"] = lambda each: f"{each.drawn:,.0f} W"
    output.print_list(as_json, client().fleet.power_limits(), columns, "No power limits.")


@power.command()
def push(host: HostName, watts: float, as_json: Json = False) -> None:
    """Report the power that a host draws. This replaces the estimate for ten minutes.

    Example: tw power push host-3 212
    """
    output.report(as_json, client().fleet.push_power({host: watts}), f"{host}: {watts:,.0f} W")
