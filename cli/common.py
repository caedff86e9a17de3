"""What commands share: their options and the client."""

import os
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from ..schemas.errors import BadInput, Refusal

if TYPE_CHECKING:
    from ..sdk.client import Client

_COMPLETIONS = 200


@cache
def client() -> "Client":
    from ..sdk.client import Client

    return Client()


def database_url() -> str:
    if not (url := os.environ.get("TW_DATABASE_URL")):
        raise BadInput("set TW_DATABASE_URL, such as postgresql://USER@HOST/NAME")
    return url


def group(summary: str) -> typer.Typer:
    return typer.Typer(help=summary, no_args_is_help=True)


def assignments(option: str, given: Iterable[str], form: str = "NAME=VALUE") -> dict[str, str]:
    pairs = {}
    for text in given:
        name, equals, pairs[name] = text.partition("=")
        if not (name and equals):
            raise BadInput(f"{option} {name or text}: write it as {form}")
    return pairs


def seconds(text: str) -> float:
    from ..schemas.units import parse_duration

    try:
        return parse_duration(f"{text}s" if text.replace(".", "", 1).isdecimal() else text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _complete(resource: str, start: str) -> list[str]:
    from ..sdk.client import Client

    try:
        found = getattr(Client(timeout=2), resource).list(prefix=start, limit=_COMPLETIONS)
        return [each.name for each in found]
    except Refusal:
        return []


def _complete_job(incomplete: str) -> list[str]:
    return _complete("jobs", incomplete)


def _complete_host(incomplete: str) -> list[str]:
    return _complete("hosts", incomplete)


JobName = Annotated[str, typer.Argument(metavar="JOB", autocompletion=_complete_job)]
HostName = Annotated[str, typer.Argument(metavar="HOST", autocompletion=_complete_host)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Do not wait for the result.")]
Timeout = Annotated[
    float | None,
    typer.Option(
        parser=seconds,
        metavar="DURATION",
        help="Give up waiting after this long, such as 90s or 10m. The work continues.",
    ),
]
Search = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only names that contain this, in any case.")
]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Show at most this many.")]
