"""`tw import`."""

import os
from typing import Annotated

import typer

from ..schemas.errors import BadInput
from .common import Json, assignments, group
from .output import note, print_json

app = group("Turn another system's files into job files.")


@app.command()
def compose(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE|FOLDER...", help="Later files are merged over earlier ones, as with -f."
        ),
    ],
    prefix: Annotated[str, typer.Option(metavar="P", help="Name each job P-SERVICE.")] = "",
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="SERVICE=IMAGE", help="Needed for a service that has only `build`."),
    ] = None,
    entitlement: Annotated[str | None, typer.Option(help="The jobs' entitlement.")] = None,
    profile: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also import this profile's services.")
    ] = None,
    env_file: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Read this instead of .env.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a job for each service of a Compose file. It needs no server.

    Standard error names each key that is not carried over, and what to do about it.

    Example: tw import compose compose.yaml --image web=registry.example.com/web:1 > jobs.yaml
    """
    from ..formats.compose import Options, convert
    from ..formats.writing import as_yaml
    from ..schemas.units import check_name

    for option, name in {"--prefix": prefix, "--entitlement": entitlement}.items():
        try:
            if name:
                check_name(name)
        except ValueError as error:
            raise BadInput(f"{option}: {error}") from None
    options = Options(
        environment=os.environ,
        env_files=env_file or [],
        profiles=profile or [],
        images=assignments("--image", image or [], "SERVICE=IMAGE"),
        prefix=prefix,
        entitlement=entitlement,
    )
    jobs, notes = convert(files, options)
    if as_json:
        print_json(jobs)
    else:
        print(as_yaml(jobs), end="", flush=True)
    for each in notes:
        note(f"warning: {each}")
