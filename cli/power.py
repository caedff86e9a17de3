"""`tw power`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ..schemas.errors import BadInput
from . import output
from .common import HostName, Json, client, group

if TYPE_CHECKING:
    from ..schemas.views.rebalancing import Level

app = group("Limit the power of racks and power domains, and report hosts' power.")

_Rack = Annotated[str | None, typer.Option("--rack", metavar="NAME")]
_Domain = Annotated[str | None, typer.Option("--power-domain", metavar="NAME")]
_Datacenter = Annotated[
    str, typer.Option(metavar="NAME", help="Default: wherever that name is used.")
]


def _place(rack: str | None, domain: str | None) -> tuple["Level", str]:
    if rack and not domain:
        return "rack", rack
    if domain and not rack:
        return "power_domain", domain
    raise BadInput("give either --rack or --power-domain")


@app.command()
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


@app.command()
def unlimit(
    rack: _Rack = None, domain: _Domain = None, datacenter: _Datacenter = "", as_json: Json = False
) -> None:
    """Remove a limit.

    Example: tw power unlimit --rack r12
    """
    level, name = _place(rack, domain)
    limits = client().fleet.limit_power(level, name, None, datacenter)
    output.report(as_json, limits, f"{name}: no longer limited")


@app.command("list")
def list_limits(as_json: Json = False) -> None:
    """List the limits, and the power drawn under each.

    Example: tw power list
    """
    columns = output.fields("level", "name", "datacenter")
    columns["limit"] = lambda each: f"{each.watts:,.0f} W"
    columns["drawn"] = lambda each: f"{each.drawn:,.0f} W"
    output.print_list(as_json, client().fleet.power_limits(), columns, "No power limits.")


@app.command()
def push(host: HostName, watts: float, as_json: Json = False) -> None:
    """Report the power that a host draws. This replaces the estimate for ten minutes.

    Example: tw power push host-3 212
    """
    output.report(as_json, client().fleet.push_power({host: watts}), f"{host}: {watts:,.0f} W")
