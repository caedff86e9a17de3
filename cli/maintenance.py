"""`tw maintenance`, and the commands of `tw host` that take hosts out of service."""

from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Detach, HostName, Json, Limit, Timeout, client, group
from .dry_runs import DryRunOption, print_dry_run
from .maintenance_progress import describe, tally, watch_drain
from .progress import wait_and_report

if TYPE_CHECKING:
    from ..schemas.views.hosts import HostStatus
    from ..schemas.views.maintenance import MaintenanceStatus

app = group("Show and control maintenances. `tw apply` creates them.")
host_app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="MAINTENANCE")]
Hosts = Annotated[list[str], typer.Argument(metavar="HOST...")]


def _report(as_json: bool, status: "MaintenanceStatus") -> None:
    output.report(as_json, status, f"maintenance {status.name}: {describe(status)}")


@app.command("list")
def list_maintenances(
    open_only: Annotated[bool, typer.Option("--open", help="Only unfinished ones.")] = False,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """List maintenances and drains.

    Example: tw maintenance list --open
    """
    limit, most = output.rows_wanted(as_json, limit)
    found = client().maintenances.list(open_only=open_only, limit=limit)
    columns = output.fields("name", "state", "impact", "starts_at", "deadline")
    columns |= {"hosts": tally, "waits for": attrgetter("reason")}
    output.print_list(as_json, found, columns, "No maintenances.", most)


@app.command()
def status(name: Name, as_json: Json = False) -> None:
    """Show a maintenance, each of its hosts, and what they wait for.

    Example: tw maintenance status kernel-patch
    """
    from ..schemas.units import format_duration

    found = client().maintenances.status(name)
    if as_json:
        output.print_json(found)
        return
    output.print_fields(
        {
            "Maintenance": found.name + (" (a drain)" if found.drain else ""),
            "State": found.state + (", and needs a person" if found.needs_person else ""),
            "Waits for": found.reason,
            "Hosts": f"{tally(found)}; {found.max_parallel} at a time",
            "Fault domain": None if found.drain else found.domain,
            "Impact": found.impact,
            "Runs": found.run,
            "Start": found.starts_at,
            "Deadline": found.deadline or "none",
            "Duration": found.duration and format_duration(found.duration),
            "Ended": found.ended_at,
            "By": found.author,
        }
    )
    output.print_section(found.hosts, output.fields("host", "domain", "state", "since", "reason"))


@app.command()
def cancel(name: Name, as_json: Json = False) -> None:
    """Cancel a maintenance. Its hosts return to service; a running action finishes first.

    Example: tw maintenance cancel kernel-patch
    """
    _report(as_json, client().maintenances.cancel(name))


@app.command()
def pause(name: Name, as_json: Json = False) -> None:
    """Stop draining and handing over more hosts. The deadline forces nothing while paused.

    Example: tw maintenance pause kernel-patch
    """
    _report(as_json, client().maintenances.pause(name))


@app.command()
def resume(name: Name, as_json: Json = False) -> None:
    """Continue after a pause or a halt, and retry failed hosts.

    Example: tw maintenance resume kernel-patch
    """
    _report(as_json, client().maintenances.resume(name))


@app.command()
def extend(
    name: Name,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="T", help="A time, a duration to add to the deadline, or `none`."),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="SPAN", help="A host's total maintenance time.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Move the deadline, or give the work on each host more time.

    Example: tw maintenance extend kernel-patch --deadline 2h
    """
    _report(as_json, client().maintenances.extend(name, deadline=deadline, duration=duration))


@app.command()
def done(
    name: Name,
    host: Annotated[
        list[str] | None, typer.Option(help="Only this host. May be given more than once.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Report that the work is finished, on one host or on all that were handed over.

    Example: tw maintenance done new-disks --host host-3
    """
    _report(as_json, client().maintenances.done(name, host or ()))


@app.command()
def delete(name: Name, as_json: Json = False) -> None:
    """Delete a finished maintenance, so that its file can be applied again.

    Example: tw maintenance delete kernel-patch
    """
    output.report(as_json, client().maintenances.delete(name), f"maintenance {name}: deleted")


@host_app.command()
def drain(
    hosts: Hosts,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="T", help="A time or a duration (10m). Remaining tasks then stop."),
    ] = None,
    impact: Annotated[
        str, typer.Option(help="network, runtime_state, full_state, or host_loss to retire them.")
    ] = "runtime_state",
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Empty hosts, as their jobs allow, and keep them empty until `tw host undrain`.

    Example: tw host drain host-1 --deadline 30m
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.drain(hosts, deadline=deadline, impact=impact))
        return
    found = client().maintenances.drain(hosts, deadline=deadline, impact=impact)
    if detach:
        _report(as_json, found)
        return
    wait_and_report(watch_drain(found), found, as_json=as_json, timeout=timeout)


@host_app.command()
def undrain(hosts: Hosts, as_json: Json = False) -> None:
    """End the drains of hosts. Tasks that stopped there start again; none moves back.

    Example: tw host undrain host-1
    """
    statuses = client().maintenances.undrain(hosts)
    if as_json:
        output.print_json(statuses)
        return
    for host in statuses:
        output.say(f"host {host.name}: {_drain_state(host)}")


def _drain_state(host: "HostStatus") -> str:
    owners = [hold.owner for hold in host.holds if hold.phase != "notice"]
    if owners:
        return f"still held by {', '.join(owners)}; `tw maintenance list --open` says why"
    return "open to tasks" if not host.closed else f"not drained, but {host.closed}"


@host_app.command()
def retire(host: HostName, as_json: Json = False) -> None:
    """Take an empty or a fenced host out of the fleet permanently.

    For one that still has tasks, use `tw host drain HOST --impact host_loss`.

    Example: tw host retire host-3
    """
    output.report(as_json, client().maintenances.retire(host), f"host {host}: retired")
