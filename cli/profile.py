"""`tw profile`. `tw apply` creates and changes them."""

from typing import Annotated

import typer

from . import output
from .common import Json, client, group

app = group("Show host profiles.")

ProfileName = Annotated[str, typer.Argument(metavar="PROFILE")]


@app.command("list")
def list_profiles(as_json: Json = False) -> None:
    """List profiles, and the entitlements that use them.

    Example: tw profile list
    """
    columns = output.fields("name", "version", "entitlements")
    output.print_list(as_json, client().profiles.list(), columns, "No profiles.")


@app.command()
def status(name: ProfileName, as_json: Json = False) -> None:
    """Show a profile's settings, and how many hosts have it.

    Example: tw profile status database
    """
    found = client().profiles.status(name)
    if as_json:
        output.print_json(found)
        return
    output.print_fields(
        {
            "Profile": f"{found.name} (version {found.version})",
            "Entitlements": found.entitlements,
            "Hosts": f"{found.hosts:,}, of which {found.hosts_outdated:,} have an earlier version",
            "Halted": found.halted,
            **{f"Failed on {host}": why for host, why in found.failures.items()},
            **{key: value for key, value in found.spec.items() if key not in ("kind", "name")},
        }
    )


@app.command()
def retry(name: ProfileName, as_json: Json = False) -> None:
    """Retry a halted profile, also on the hosts that were quarantined after it failed there.

    Example: tw profile retry database
    """
    done = client().profiles.retry(name)
    said = f"may be tried again on {', '.join(done.hosts)}" if done.hosts else "has not failed"
    output.report(as_json, done, f"profile {name}: {said}")


@app.command()
def delete(name: ProfileName, as_json: Json = False) -> None:
    """Delete a profile that no entitlement uses.

    Example: tw profile delete database
    """
    output.report(as_json, client().profiles.delete(name), f"profile {name}: deleted")
