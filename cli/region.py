"""`tw region`. `tw apply` starts a rollout through regions."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from ..formats.inputs import read_input
from ..schemas.addresses import is_loopback
from ..schemas.errors import BadInput, Unauthenticated, Unavailable
from . import output
from .common import JobName, Json, client, group
from .progress import Step, Watched

if TYPE_CHECKING:
    from ..schemas.messages.regions import GlobalStatus, Stage

app = group("Add other regions, and follow jobs through them.")

RegionName = Annotated[str, typer.Argument(metavar="REGION")]
_MAX_INPUT_BYTES = 100_000


def watch_regions(begun: "GlobalStatus") -> Watched:
    def check() -> Step:
        found = client().regions.status(begun.job, begun.id)
        done = sum(stage.state == "done" for stage in found.regions)
        succeeded = None if found.is_open else found.state == "succeeded"
        return Step(found.summary, succeeded, done, len(found.regions), found)

    return Watched(f"job {begun.job}", check)


def _text_of(path: str) -> str:
    return read_input(path, _MAX_INPUT_BYTES).decode("utf-8-sig", errors="replace").strip()


def _is_safe_for_token(url: str) -> bool:
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise BadInput(f"--url {url!r} is not an address") from None
    return parts.scheme == "https" or is_loopback(parts.hostname or "")


def _check_connection(name: str, url: str, token: str, ca_file: Path | None) -> None:
    from ..sdk.client import Client

    try:
        with Client(url, token, ca_file=ca_file, timeout=10) as peer:
            found, role = peer.regions.list()[0].name, peer.tokens.whoami().role
    except Unauthenticated as error:
        raise BadInput(f"{url} refuses the token: {error}") from None
    except Unavailable as error:
        output.note(f"warning: could not test the connection from here: {error}")
        return
    if found != name:
        raise BadInput(f"{url} is the region {found}, not {name}: its TW_REGION gives its name")
    if role not in ("admin", "operator"):
        raise BadInput(f"a {role} token cannot roll jobs out: make one with --role operator")


@app.command()
def add(
    name: RegionName,
    url: Annotated[str, typer.Option(help="Its servers, separated by commas.")],
    ca_file: Annotated[Path | None, typer.Option(help="The CA of its certificate.")] = None,
    as_json: Json = False,
) -> None:
    """Let jobs roll out to another region, with one of its operator tokens from standard input.

    Example: tw region add west --url https://tw.west.example.com:7700 < west.token
    """
    asks = sys.stdin.isatty()
    token = typer.prompt(f"A token of {name}", hide_input=True, err=True) if asks else _text_of("-")
    if not token:
        raise BadInput(f"pipe in a token that was made in {name}")
    authority = _text_of(str(ca_file)) if ca_file else ""
    # Skip the test if it would send the token unencrypted.
    if all(map(_is_safe_for_token, url.split(","))):
        _check_connection(name, url, token, ca_file)
    added = client().regions.add(name, url, token, authority=authority)
    output.report(as_json, added, f"region {name}: added")


@app.command()
def remove(name: RegionName, as_json: Json = False) -> None:
    """Remove a region and its token. Its jobs keep running.

    Example: tw region remove west
    """
    output.report(as_json, client().regions.remove(name), f"region {name}: removed")


@app.command("list")
def list_regions(as_json: Json = False) -> None:
    """List this region and those that were added.

    Example: tw region list
    """
    columns = output.fields("name", "local", "url", "author", "created_at")
    output.print_list(as_json, client().regions.list(), columns, "No regions.")


def _healthy(stage: "Stage") -> str | None:
    return None if stage.revision is None else f"{stage.healthy}/{stage.count}"


@app.command()
def status(job: JobName, as_json: Json = False) -> None:
    """Show a job's latest rollout through its regions.

    Example: tw region status web
    """
    found = client().regions.status(job)
    if as_json:
        output.print_json(found)
        return
    output.print_fields(
        {
            "Job": found.job,
            "State": found.state,
            "Status": found.summary,
            "Author": found.author,
            "Started": found.started_at,
            "Ended": found.ended_at,
        }
    )
    columns = output.fields("region", "state", "revision") | {"healthy": _healthy}
    output.print_section(found.regions, columns | output.fields("reason"))


@app.command()
def cancel(job: JobName, as_json: Json = False) -> None:
    """Stop a rollout from reaching more regions. No region is reverted.

    Example: tw region cancel web
    """
    found = client().regions.cancel(job)
    output.report(as_json, found, f"job {job}: {found.summary}")
