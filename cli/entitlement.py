"""`tw entitlement`. `tw apply` creates and changes them."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Json, client, group

if TYPE_CHECKING:
    from ..schemas.views.pools import EntitlementView

app = group("Look at teams' quotas and what they use.")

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
    output.print_fields(
        {
            "Entitlement": found.name + (" (opportunistic)" if found.opportunistic else ""),
            "Shares": _shares(found),
            "Profile": found.profile,
            "Requires": found.spec.get("require"),
            "Jobs": f"{found.jobs:,}, of which {found.jobs_waiting:,} wait",
            **{resource: use(found) for resource, use in _USE.items()},
            "On offer": found.hosts_offered or None,
            "Lent": found.hosts_lent or None,
            "Borrowed": found.hosts_borrowed or None,
            "Shard": found.shard,
        }
    )


@app.command()
def delete(name: EntitlementName, as_json: Json = False) -> None:
    """Delete an entitlement that has no jobs, with its secrets and its tokens.

    Example: tw entitlement delete shop
    """
    output.report(as_json, client().entitlements.delete(name), f"entitlement {name}: deleted")
