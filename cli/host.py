"""`tw host`."""

from datetime import datetime
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

import typer

from ..formats.inputs import input_name, read_input
from . import output
from .common import HostName, Json, Limit, Search, client, group
from .dry_runs import DryRunOption, print_dry_run
from .output import cores, size

if TYPE_CHECKING:
    from ..schemas.views.hosts import HostView

app = group("Show and manage hosts.")

Filter = Annotated[str | None, typer.Option(help="Only hosts with this value.")]


def _state(host: "HostView") -> str:
    """Its health, unless a drain state is all there is to say, and whatever else is amiss."""
    is_well = host.health == "healthy"
    words = [
        "" if is_well and host.drain else host.health or host.state,
        host.drain or (host.closed if is_well else ""),
        "fenced" * host.fenced,
        "over-committed" * host.over_committed,
    ]
    return ", ".join(filter(None, words))


def _lasting(state: str, since: datetime | None) -> str:
    return f"{state}, for {output.age(since)}" if state and since else state


@app.command("list")
def list_hosts(
    state: Annotated[
        str | None, typer.Option(help="Such as healthy, lost, draining, drained or maintenance.")
    ] = None,
    health: Annotated[
        str | None, typer.Option(help="healthy, suspect, lost, expected or retired.")
    ] = None,
    drain: Annotated[
        str | None, typer.Option(help="draining, drained, maintenance or quarantined.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(help="free, lent, cordoned or over_committed.")
    ] = None,
    datacenter: Filter = None,
    power_domain: Filter = None,
    rack: Filter = None,
    entitlement: Filter = None,
    lent_to: Filter = None,
    profile: Filter = None,
    free: Annotated[bool, typer.Option("--free", help="Only the free pool.")] = False,
    prefix: Annotated[str | None, typer.Option(help="Only names with this prefix.")] = None,
    search: Search = None,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """List hosts.

    Example: tw host list --datacenter dc-1 --state lost
    """
    limit, most = output.rows_wanted(as_json, limit)
    hosts = client().hosts.list(
        state=state,
        health=health,
        drain=drain,
        only=only,
        datacenter=datacenter,
        power_domain=power_domain,
        rack=rack,
        entitlement=entitlement,
        lent_to=lent_to,
        profile=profile,
        free=free,
        prefix=prefix,
        search=search,
        limit=limit,
    )
    columns = output.fields("name", "datacenter", "power_domain", "rack") | {"state": _state}
    columns |= output.fields("entitlement", "profile", "lent_to")
    columns["tasks"] = attrgetter("tenants")
    columns["cpu"] = lambda host: f"{cores(host.cpu_used)}/{cores(host.cpu)}"
    columns["memory"] = lambda host: f"{size(host.memory_used)}/{size(host.memory)}"
    output.print_list(as_json, hosts, columns, "No hosts.", most)


@app.command()
def status(host: HostName, as_json: Json = False) -> None:
    """Show a host, its tasks and its drain requests.

    Example: tw host status host-1
    """
    found = client().hosts.status(host)
    if as_json:
        output.print_json(found)
        return
    place = [found.region, found.datacenter, found.power_domain, found.rack]
    private = "applied to a private copy of /proc/sys and /sys" if found.profile_private else ""
    busy_cpu = f", {cores(found.usage.cpu_milli)} in use" if found.usage else ""
    busy_memory = f", {size(found.usage.memory)} in use" if found.usage else ""
    output.print_fields(
        {
            "Host": f"{found.name} ({found.kind})",
            "State": _state(found),
            "Health": _lasting(found.health, found.health_since),
            "Drain": ": ".join(
                filter(None, [_lasting(found.drain, found.drain_since), found.drain_reason])
            ),
            "Last heard": found.seen_at and f"{output.age(found.seen_at)} ago",
            "Address": found.address,
            "Place": " > ".join(filter(None, place)),
            "Type": found.type,
            "Labels": found.labels,
            "Overruled": "; ".join(found.conflicts),
            "Entitlement": found.entitlement or "none: in the free pool",
            "Lent to": found.lent_to,
            "Profile": "; ".join(filter(None, [found.profile, private, found.profile_fault])),
            "Switch": found.switching,
            "CPU": f"{cores(found.cpu_used)} of {cores(found.cpu)} cores reserved{busy_cpu}",
            "Memory": f"{size(found.memory_used)} of {size(found.memory)} reserved{busy_memory}",
            "Huge pages": size(found.huge_pages) if found.huge_pages else None,
            "Disk": f"{size(found.disk_used)} of {size(found.disk)} reserved",
            "GPUs": f"{found.gpus} {found.gpu_model}" if found.gpus else None,
            "Drivers": found.drivers,
            "Features": found.features,
            "Agent": found.agent_version,
        }
    )
    columns = output.fields("job") | {"task": attrgetter("index")}
    columns |= output.fields("state", "healthy", "ports")
    columns |= {"cpu": lambda task: cores(task.cpu), "memory": lambda task: size(task.memory)}
    output.print_section(found.tasks, columns)
    columns = output.fields("phase", "impact", "starts_at", "ends_at", "deadline", "note")
    output.print_section(found.holds, {"held by": attrgetter("owner")} | columns)
    columns = {"stray of": attrgetter("job"), "task": attrgetter("index")}
    output.print_section(found.strays, columns | output.fields("state", "pid", "note"))


@app.command()
def fence(host: HostName, dry_run: DryRunOption = False, as_json: Json = False) -> None:
    """Confirm that a lost host is powered off, so that its tasks may start elsewhere.

    If it is not off, they will run twice.

    Example: tw host fence host-3
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.fence(host))
        return
    output.report(as_json, client().hosts.fence(host), f"host {host}: fenced")


@app.command()
def failover(as_json: Json = False) -> None:
    """Show how many hosts are silent, and whether the failover brake is on.

    Example: tw host failover
    """
    found = client().hosts.failover()
    brake = found.brake or "the brake is off"
    output.report(as_json, found, f"{found.suspect:,} suspect, {found.lost:,} lost; {brake}")


@app.command("release-brake")
def release_brake(dry_run: DryRunOption = False, as_json: Json = False) -> None:
    """Let failover go ahead, although many hosts stopped answering at the same time.

    Example: tw host release-brake
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.release_brake())
        return
    reply = client().hosts.release_brake()
    output.report(as_json, reply, "the brake is released: the silent hosts will be declared lost")


@app.command("import")
def import_hosts(
    file: Annotated[str, typer.Argument(help="CSV, YAML or JSON; - is standard input.")],
    replace: Annotated[
        bool,
        typer.Option(
            "--replace", help="Drop these hosts' imported labels and places that it lacks."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Add or update hosts from a file. If any row is bad, nothing is imported.

    A host takes tasks once its agent has checked in, unless its `kind` is `inventory`.

    Example: tw host import fleet.csv
    """
    from ..formats.fleet_file import MAX_FLEET_BYTES, iter_fleet

    hosts = iter_fleet(read_input(file, MAX_FLEET_BYTES), input_name(file))
    reply = client().hosts.add(hosts, replace=replace)
    added = output.plural(reply.added, "host")
    output.report(as_json, reply, f"added {added} and updated {reply.updated:,}")
