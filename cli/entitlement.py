"""`tw entitlement`. `tw apply` creates and changes them."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Json, client, group

if TYPE_CHECKING:
    from ..schemas.views.pools import EntitlementView, LoanView

app = group("Show teams' quotas and what they use.")

EntitlementName = Annotated[str, typer.Argument(metavar="ENTITLEMENT")]


def _of(used: object, entitlement: "EntitlementView", resource: str) -> str:
    limit = entitlement.quota.get(resource)
    if limit is None:
        return str(used)
    return f"{used}/{limit if isinstance(limit, str) else f'{limit:.10g}'}"


_USE: "output.Columns[EntitlementView]" = {
    "Hosts": lambda each: _of(each.hosts_used, each, "hosts"),
    "CPU": lambda each: _of(output.cores(each.cpu_used), each, "cpu"),
    "Memory": lambda each: _of(output.size(each.memory_used), each, "memory"),
}


_LOAN: "output.Columns[LoanView]" = {
    **output.fields("host"),
    "lender": lambda loan: loan.lender or "the free pool",
    **output.fields("borrower", "state", "started_at", "ended_at", "deadline", "reason"),
}


def _shares(entitlement: "EntitlementView") -> str | None:
    return None if entitlement.pool == entitlement.name else entitlement.pool


@app.command("list")
def list_entitlements(as_json: Json = False) -> None:
    """List entitlements, with what each uses of its quota.

    Example: tw entitlement list
    """
    columns = output.fields("name", "jobs") | dict(_USE) | {"shares": _shares}
    columns |= output.fields("profile", "opportunistic", "shard")
    output.print_list(as_json, client().entitlements.list(), columns, "No entitlements.")


@app.command()
def status(name: EntitlementName, as_json: Json = False) -> None:
    """Show an entitlement's quota, use and loans.

    Example: tw entitlement status shop
    """
    found = client().entitlements.status(name)
    if as_json:
        output.print_json(found)
        return
    hours = found.host_hours
    output.print_fields(
        {
            "Entitlement": found.name + (" (opportunistic)" if found.opportunistic else ""),
            "Shares": _shares(found),
            "Profile": found.profile,
            "Switch": found.switching,
            "Requires": found.spec.get("require"),
            "Jobs": f"{found.jobs:,}, of which {found.jobs_waiting:,} wait",
            **{resource: use(found) for resource, use in _USE.items()},
            "On offer": found.hosts_offered or None,
            "Lent": found.hosts_lent or None,
            "Borrowed": found.hosts_borrowed or None,
            "Host-hours": f"{hours.held:,.2f} held, of which {hours.lent:,.2f} lent "
            f"and {hours.borrowed:,.2f} borrowed",
            "Shard": found.shard,
        }
    )
    output.print_section(found.loans, _LOAN)


@app.command()
def loans(name: EntitlementName, as_json: Json = False) -> None:
    """List what an entitlement has lent and borrowed, the latest first.

    Example: tw entitlement loans shop
    """
    output.print_list(as_json, client().entitlements.loans(name), _LOAN, "No loans.")


@app.command()
def recall(
    name: EntitlementName,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="SPAN", help="Time for borrowers to leave. Default: recall_deadline."),
    ] = None,
    keep_for: Annotated[
        str | None,
        typer.Option(metavar="SPAN", help="Do not lend the hosts for this long. Default: 10m."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Take back the hosts that an entitlement has lent or, if it is opportunistic, borrowed.

    Example: tw entitlement recall shop --deadline 30s
    """
    done = client().entitlements.recall(name, deadline=deadline, keep_for=keep_for)
    said = f"recalling {', '.join(done.hosts)}" if done.hosts else "no further host to recall"
    output.report(as_json, done, f"entitlement {name}: {said}")


@app.command()
def delete(name: EntitlementName, as_json: Json = False) -> None:
    """Delete an entitlement that has no jobs, with its secrets and its tokens.

    Example: tw entitlement delete shop
    """
    output.report(as_json, client().entitlements.delete(name), f"entitlement {name}: deleted")
