"""The options that describe a host, which `tw agent` and `tw install agent` share."""

from typing import Annotated, Any

import typer

from ..schemas.errors import BadInput
from .common import assignments


def _fact(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="About the host", show_default=False)


Region = Annotated[str | None, _fact("Its region.")]
Datacenter = Annotated[str | None, _fact("Its data center.")]
PowerDomain = Annotated[str | None, _fact("Its power domain.")]
Rack = Annotated[str | None, _fact("Its rack.")]
Hardware = Annotated[str | None, _fact("Its type of hardware.", "--type")]
Cpu = Annotated[str | None, _fact("Cores to offer. Default: all.")]
Memory = Annotated[str | None, _fact("Memory to offer, such as 60Gi. Default: all.")]
Disk = Annotated[str | None, _fact("Disk to offer. Default: all that the agent's folder has.")]
Labels = Annotated[list[str] | None, _fact("KEY=VALUE. Repeat it for more.")]


def given_facts(
    region: Region,
    datacenter: Datacenter,
    power_domain: PowerDomain,
    rack: Rack,
    hardware: Hardware,
    cpu: Cpu,
    memory: Memory,
    disk: Disk,
    labels: Labels,
) -> dict[str, Any]:
    facts = {
        "region": region,
        "datacenter": datacenter,
        "power_domain": power_domain,
        "rack": rack,
        "type": hardware,
        "labels": assignments("--label", labels or []) or None,
        **_sizes(cpu, memory, disk),
    }
    return {key: value for key, value in facts.items() if value is not None}


def _sizes(cpu: str | None, memory: str | None, disk: str | None) -> dict[str, int | None]:
    from ..schemas.units import parse_bytes, parse_cores

    try:
        return {
            "cpu_milli": None if cpu is None else round(parse_cores(cpu) * 1000),
            "memory": None if memory is None else parse_bytes(memory),
            "disk": None if disk is None else parse_bytes(disk),
        }
    except ValueError as error:
        raise BadInput(str(error)) from None
