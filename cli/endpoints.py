"""`tw endpoints`."""

from operator import attrgetter
from typing import Annotated

import typer

from . import output
from .common import JobName, Json, client


def endpoints(
    job: JobName,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Print them again on each change.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the addresses of a job's healthy tasks.

    Example: tw endpoints web --json
    """
    discovery = client().discovery
    columns = {"task": attrgetter("index")} | output.fields("host", "address", "ports")
    for found in discovery.watch(job) if watch else [discovery.endpoints(job)]:
        if as_json and watch:
            output.print_json(found.endpoints, one_line=True)
        else:
            output.print_list(as_json, found.endpoints, columns, "No task is healthy.")
