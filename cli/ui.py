"""`tw ui`."""

import webbrowser
from typing import Annotated

import typer

from ..schemas.errors import BadInput
from ..schemas.units import check_name
from . import output
from .common import Json, client


def ui(
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="Link to this job's page.")
    ] = None,
    browse: Annotated[bool, typer.Option("--open", help="Open it in a browser too.")] = False,
    as_json: Json = False,
) -> None:
    """Print a link that signs a browser in to the pages.

    It works once, within ten minutes, and gives the browser your token's rights.

    Example: tw ui web --open
    """
    try:
        page = "/" if job is None else f"/jobs/{check_name(job)}"
    except ValueError as error:
        raise BadInput(str(error)) from None
    link = client().pages.sign_in_link(page)
    output.report(as_json, link, link.url)
    if browse and not webbrowser.open(link.url):
        output.note("No browser could be started here: open the link yourself.")
