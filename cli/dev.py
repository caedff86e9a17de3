"""`tw dev`: a whole region on this machine."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..schemas.dev_folder import default_dev_folder

app = typer.Typer()

Folder = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        help="The stack's state and logs.",
        show_default="~/.local/state/opentwine/dev",
    ),
]
Part = Annotated[
    str,
    typer.Argument(help="postgres, temporal, server, broker-1, scheduler-2, host-1 ..."),
]


@app.callback(invoke_without_command=True)
def dev(
    context: typer.Context,
    folder: Folder = None,
    hosts: Annotated[
        int | None,
        typer.Option(min=0, max=250, help="Hosts that run real tasks.", show_default="6"),
    ] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, max=64, help="Scheduler shards.", show_default="1")
    ] = None,
    separate_stores: Annotated[
        bool,
        typer.Option(
            "--separate-stores", help="Give each further shard its own PostgreSQL and Temporal."
        ),
    ] = False,
    servers: Annotated[
        int | None, typer.Option(min=1, max=16, help="Server processes.", show_default="1")
    ] = None,
    brokers: Annotated[
        int | None,
        typer.Option(min=0, max=64, help="Brokers apart from the servers.", show_default="0"),
    ] = None,
    simulated: Annotated[
        int | None, typer.Option(min=0, max=10_000, help="Hosts that only pretend to run tasks.")
    ] = None,
    fleet: Annotated[
        Path | None, typer.Option(help="Take the hosts from a CSV, YAML or JSON file.")
    ] = None,
    network: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run PostgreSQL, Temporal, a server, a scheduler and hosts, until Ctrl-C.

    If you start it again in the same folder, it keeps its jobs, its tokens and its size.

    Example: tw dev --hosts 9 --shards 2
    """
    context.meta["dev_folder"] = folder = folder or default_dev_folder()
    if context.invoked_subcommand is None:
        from ..workers.dev.run import run_stack
        from ..workers.dev.state import Options

        run_stack(
            Options(
                folder, hosts, simulated, fleet, shards, servers, network, separate_stores, brokers
            )
        )


@app.command()
def crash(
    context: typer.Context,
    name: Part,
    folder: Folder = None,
    power_off: Annotated[
        bool, typer.Option("--power-off", help="Kill the host's tasks too.")
    ] = False,
) -> None:
    """Kill one of the stack's processes with SIGKILL.

    Example: tw dev crash host-2 --power-off
    """
    _ask(context, folder, "crash", name=name, power_off=power_off)


@app.command()
def start(context: typer.Context, name: Part, folder: Folder = None) -> None:
    """Start a crashed process again, and wait until it is back.

    Example: tw dev start host-2
    """
    _ask(context, folder, "start", name=name)


def _ask(context: typer.Context, folder: Path | None, command: str, **arguments: Any) -> None:
    from ..workers.dev.control import ask

    typer.echo(ask(folder or context.meta["dev_folder"], command, **arguments))
