"""`tw shard` and `tw entitlement move`."""

from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Detach, Json, Timeout, client, group
from .progress import Step, Watched, wait_and_report

if TYPE_CHECKING:
    from ..schemas.messages.shards import MoveView, ShardView

app = group("Show the schedulers' shards. `tw scheduler --shard NAME` adds one.")
entitlement_commands = typer.Typer()


def _state(shard: "ShardView") -> str:
    return "alive" if shard.alive else f"silent for {output.age(shard.seen_at)}"


@app.command("list")
def list_shards(as_json: Json = False) -> None:
    """List shards, with their load and whether they are alive.

    Example: tw shard list
    """
    columns = output.fields("name") | {"state": _state}
    columns |= output.fields("processes", "entitlements", "jobs", "hosts", "load", "versions")
    output.print_list(as_json, client().shards.list(), columns, "No scheduler has run yet.")


def _step(move: "MoveView", shard: str) -> Step:
    if move.target != shard:
        return Step(f"{move.author} has moved it to {move.target} instead", False, result=move)
    if move.ended_at is None:
        return Step(f"moving to {shard}; {move.waiting}", result=move)
    sharers_note = f", with {', '.join(move.sharers)}" if move.sharers else ""
    return Step(f"is on {shard}{sharers_note}", True, result=move)


@entitlement_commands.command()
def move(
    name: Annotated[str, typer.Argument(metavar="ENTITLEMENT")],
    shard: Annotated[str, typer.Option(help="A shard that is alive.")],
    detach: Detach = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Move an entitlement to another shard, with those that share its hosts. No task restarts.

    Example: tw entitlement move shop --shard shard-2
    """
    begun = client().shards.move(name, shard)
    if detach:
        output.report(as_json, begun, f"entitlement {name}: {_step(begun, shard).text}")
        return
    watched = Watched(
        f"entitlement {name}", lambda: _step(client().shards.latest_move(name), shard)
    )
    wait_and_report(watched, begun, as_json=as_json, timeout=timeout)
