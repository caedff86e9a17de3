"""`tw events`."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Json, client

if TYPE_CHECKING:
    from ..schemas.views.events import EventView
    from ..sdk.client.events import EventFilter

_SHOWN = 100


def _subject(event: "EventView") -> str:
    return event.job or event.host or event.entitlement or "-"


def events(
    job: Annotated[str | None, typer.Option(help="Only this job's.")] = None,
    host: Annotated[str | None, typer.Option(help="Only this host's.")] = None,
    entitlement: Annotated[str | None, typer.Option(help="Only this entitlement's.")] = None,
    kind: Annotated[str | None, typer.Option(help="Such as rollout or job.scaled.")] = None,
    text: Annotated[str | None, typer.Option(help="Part of the message or the author.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Only the last N. Default: 100; all with --json."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new ones. JSON: one per line.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what happened and who did it, oldest first.

    Example: tw events --job web --follow
    """
    filters: EventFilter = {"job": job, "host": host, "entitlement": entitlement}
    filters |= {"kind": kind, "text": text}
    if not follow:
        latest = list(client().events.list(limit=limit or (None if as_json else _SHOWN), **filters))
        columns = output.fields("at", "kind") | {"of": _subject}
        columns |= output.fields("author", "message")
        output.print_list(as_json, reversed(latest), columns, "No events.")
        return
    for event in client().events.follow(tail=limit or _SHOWN, **filters):
        if as_json:
            output.print_json(event, one_line=True)
        else:
            about = f"{event.kind:<22}  {_subject(event):<14}  {event.author:<12}"
            output.say(f"{output.cell(event.at)}  {about}  {event.message}")
