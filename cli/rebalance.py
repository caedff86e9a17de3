"""`tw rebalance`."""

from typing import Annotated

import typer

from . import output
from .common import Json, client


def rebalance(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the moves.")] = False,
    as_json: Json = False,
) -> None:
    """Move tasks to relieve hot hosts and power limits, repair spread and free hosts.

    Each move needs its job's budget and controller to allow it. The command does not wait.

    Example: tw rebalance --dry-run
    """
    done = client().fleet.rebalance(dry_run=dry_run)
    if as_json:
        output.print_json(done)
        return
    if done.moves:
        columns = output.fields("job", "task", "source", "destination")
        columns["cause"] = lambda move: move.cause + (" (swap)" if move.swap else "")
        if not dry_run:
            columns |= output.fields("requested")
        output.print_table(done.moves, columns | output.fields("reason"))
        output.say()
    output.say(done.gain)
    for problem in done.unresolved:
        output.say(f"Note: {problem}.")
    if done.moves:
        left = f"This hour's budget has {output.plural(done.budget_left, 'move')} left."
        output.say(f"Nothing was moved. {left}" if dry_run else left)
