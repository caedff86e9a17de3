"""`--dry-run`: printing what a command would do."""

from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

import typer

from . import output

if TYPE_CHECKING:
    from ..schemas.plan import DryRun

DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Show what would become of each task. Change nothing.")
]


def print_dry_run(as_json: bool, found: "DryRun") -> None:
    from .plans import describe_change

    if as_json:
        output.print_json(found)
        return
    output.say(f"Dry run: {found.summary}.")
    for change in found.changes:
        output.say("\n".join(describe_change(change)))
    for each in found.notes:
        output.say(f"  {each}")
    columns = {"job": attrgetter("job"), "task": attrgetter("index"), "host": attrgetter("host")}
    shown = found.gravest_first()[: output.TABLE_ROWS]
    output.print_section(shown, columns | {"what happens": attrgetter("sentence")})
    if len(shown) < len(found.tasks):
        output.note(f"These are {len(shown):,} of {len(found.tasks):,} tasks. --json has all.")
