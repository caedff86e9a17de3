"""`tw controller`."""

from typing import Annotated

import typer


def controller(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE.py[:CLASS]", help="The file with your Controller subclass."),
    ],
    name: Annotated[str, typer.Option(help="The name that jobs give in their controller field.")],
    entitlement: Annotated[str, typer.Option(help="The jobs' entitlement.")] = "default",
) -> None:
    """Run a controller that you wrote, until Ctrl-C.

    Example: tw controller replicas_first.py --name store --entitlement shop
    """
    from ..sdk.loading import load_controller
    from ..sdk.worker import run_controller

    run_controller(load_controller(file), name, entitlement)
