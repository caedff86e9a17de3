"""`tw agent`: the process that runs tasks on a host."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import host_options

if TYPE_CHECKING:
    from ..host.readiness import Readiness


def _setting(variable: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, envvar=variable, show_default=False)


def agent(
    url: Annotated[str | None, _setting("TW_URL", "Servers, separated by commas.")] = None,
    token: Annotated[
        str | None, _setting("TW_TOKEN", "The host's token. Prefer TW_TOKEN: flags show in `ps`.")
    ] = None,
    join_token: Annotated[
        str | None, _setting("TW_JOIN_TOKEN", "Trade this for a host token, which is saved.")
    ] = None,
    temporal_address: Annotated[
        str | None, _setting("TW_TEMPORAL_ADDRESS", "Gateways, if not on the servers' machines.")
    ] = None,
    ca_file: Annotated[Path | None, _setting("TW_CA_FILE", "A CA certificate to trust.")] = None,
    name: Annotated[str | None, _setting("TW_AGENT_NAME", "Default: the host name.")] = None,
    folder: Annotated[
        Path | None, _setting("TW_AGENT_DIR", "Default: /var/lib/opentwine-agent.", "--dir")
    ] = None,
    address: Annotated[
        str | None, _setting("TW_AGENT_ADDRESS", "Where other hosts reach its tasks.")
    ] = None,
    process_driver: Annotated[
        bool,
        _setting(
            "TW_AGENT_PROCESS_DRIVER", "Also run jobs that have no image.", "--process-driver"
        ),
    ] = False,
    process_user: Annotated[
        str | None, _setting("TW_AGENT_PROCESS_USER", "The user for those jobs. Default: nobody.")
    ] = None,
    actions: Annotated[
        Path | None, _setting("TW_AGENT_ACTIONS", "A folder of executables for maintenances.")
    ] = None,
    region: host_options.Region = None,
    datacenter: host_options.Datacenter = None,
    power_domain: host_options.PowerDomain = None,
    rack: host_options.Rack = None,
    hardware: host_options.Hardware = None,
    cpu: host_options.Cpu = None,
    memory: host_options.Memory = None,
    disk: host_options.Disk = None,
    label: host_options.Labels = None,
    check: Annotated[bool, typer.Option("--check", help="Only check the host is ready.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --check: print JSON.")] = False,
) -> None:
    """Run this host's tasks. Stopping the agent stops none of them.

    Example: TW_TOKEN=... tw agent --url https://tw.example.com:7700 --datacenter dc-1 --rack r12
    """
    from ..host.settings import AgentSettings

    flags = {
        "TW_URL": url,
        "TW_TOKEN": token,
        "TW_JOIN_TOKEN": join_token,
        "TW_TEMPORAL_ADDRESS": temporal_address,
        "TW_CA_FILE": ca_file,
        "TW_AGENT_NAME": name,
        "TW_AGENT_DIR": folder,
        "TW_AGENT_ADDRESS": address,
        "TW_AGENT_PROCESS_DRIVER": process_driver,
        "TW_AGENT_PROCESS_USER": process_user,
        "TW_AGENT_ACTIONS": actions,
    }
    facts = host_options.given_facts(
        region, datacenter, power_domain, rack, hardware, cpu, memory, disk, label
    )
    given = {key: str(value) for key, value in flags.items() if value}
    settings = AgentSettings.read({**os.environ, **given}, facts)
    if check:
        from ..host.readiness import check_host

        readiness = check_host(settings)
        _show(readiness, as_json)
        raise typer.Exit(1 if readiness.problems else 0)

    from ..workers.agent import run_until_signalled, serve

    run_until_signalled(serve(settings))


def _show(readiness: "Readiness", as_json: bool) -> None:
    facts = readiness.facts
    if as_json:
        print(json.dumps({**vars(readiness), "facts": facts.model_dump()}, indent=2))
        return
    memory, disk = ((size or 0) / 1024**3 for size in (facts.memory, facts.disk))
    print(
        f"{facts.name} at {facts.address}: {(facts.cpu_milli or 0) / 1000:g} cores, "
        f"{memory:.1f} GiB of memory, {disk:.0f} GiB of disk, {facts.gpus} GPUs"
    )
    print(f"Drivers: {', '.join(readiness.drivers) or 'none'}")
    print(f"Features: {', '.join(readiness.features) or 'none'}")
    print(f"Actions: {', '.join(readiness.actions) or 'none'}")
    for lack in readiness.containers_lack:
        print(f"No containers: {lack}")
    for feature, lacks in readiness.features_lack.items():
        print(f"No {feature}: {'; '.join(lacks)}")
    for warning in readiness.warnings:
        print(f"Warning: {warning}")
    for problem in readiness.problems:
        print(f"Problem: {problem}")
    print("This host is not ready." if readiness.problems else "This host is ready.")
