"""`tw notification`. `tw apply` creates and changes notifications."""

from typing import Annotated

import typer

from ..formats.inputs import read_input
from . import output
from .common import Json, client, group

app = group("Define where notifications go, and list them.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
_MAX_URL_BYTES = 64 * 1024


@app.command()
def destination(
    name: Name,
    url: Annotated[str, typer.Argument(metavar="URL", help="For Apprise, or - to read it.")],
    as_json: Json = False,
) -> None:
    """Define or replace a destination. Its URL is stored encrypted, and never shown.

    Example: tw notification destination shop-chat jsons://chat.example.com/hooks/shop
    """
    if url == "-":
        url = read_input(url, _MAX_URL_BYTES).decode("utf-8-sig", errors="replace")
    done = client().notifications.set_destination(name, url)
    output.report(as_json, done, f"destination {name}: set ({done.service})")


@app.command()
def destinations(as_json: Json = False) -> None:
    """List destinations, with the messages that wait for each.

    Example: tw notification destinations
    """
    columns = output.fields("name", "service", "waiting", "error", "updated_at", "author")
    output.print_list(as_json, client().notifications.destinations(), columns, "No destinations.")


@app.command()
def test(name: Name, as_json: Json = False) -> None:
    """Send a message to a destination now.

    Example: tw notification test shop-chat
    """
    done = client().notifications.test_destination(name)
    output.report(as_json, done, f"destination {name}: it accepted the message")


@app.command("delete-destination")
def delete_destination(name: Name, as_json: Json = False) -> None:
    """Delete a destination that no notification uses.

    Example: tw notification delete-destination shop-chat
    """
    done = client().notifications.delete_destination(name)
    output.report(as_json, done, f"destination {name}: deleted")


@app.command("list")
def list_notifications(as_json: Json = False) -> None:
    """List notifications.

    Example: tw notification list
    """
    columns = output.fields("name", "entitlement", "events", "to")
    output.print_list(as_json, client().notifications.list(), columns, "No notifications.")


@app.command()
def delete(name: Name, as_json: Json = False) -> None:
    """Delete a notification.

    Example: tw notification delete shop-failures
    """
    output.report(as_json, client().notifications.delete(name), f"notification {name}: deleted")
