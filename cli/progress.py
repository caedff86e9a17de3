"""Waiting with progress: live on a terminal, one line for each change when piped."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from ..schemas.errors import Unavailable
from .output import note, print_json, printable, say

_MAX_LIVE_ROWS = 20


@dataclass(frozen=True)
class Step:
    """The current progress of something that a command waits for."""

    text: str
    # True or False once it is over.
    succeeded: bool | None = None
    done: int = 0
    total: int = 0
    # What --json prints of it.
    result: Any = None
    # Lines to print below the text, once it is over.
    details: Sequence[str] = ()


@dataclass
class Watched:
    name: str
    check: Callable[[], Step]
    last: Step = Step("submitted")


def follow(watched: Sequence[Watched], *, as_json: bool, timeout: float | None) -> bool:
    """Polls until all have finished, even if the control plane restarts. True if all succeeded."""
    from ..sdk.client.polling import polls

    # Standard output is for the JSON alone.
    tell = note if as_json else say
    remaining, outage = list(watched), ""
    with _display(tell, live=not as_json and sys.stdout.isatty()) as show:
        for _ in polls(timeout):
            try:
                for each in remaining:
                    before, each.last = each.last, each.check()
                    if each.last.succeeded is not None:
                        (tell if each.last.succeeded else note)(f"{each.name}: {each.last.text}")
                        for line in each.last.details:
                            note(line)
                    show(each, before)
                outage = ""
            except Unavailable as error:
                if not outage:
                    note(f"{error}; still waiting")
                outage = str(error)
            remaining = [each for each in remaining if each.last.succeeded is None]
            if not remaining:
                break
    for each in remaining:
        note(f"{each.name}: not done after {timeout:g}s, and continues: {outage or each.last.text}")
    return all(each.last.succeeded for each in watched)


def wait_and_report(watched: Watched, reply: Any, *, as_json: bool, timeout: float | None) -> None:
    """Follows one thing to its end. --json prints its last status, or else `reply`."""
    succeeded = follow([watched], as_json=as_json, timeout=timeout)
    if as_json:
        print_json(watched.last.result or reply)
    exit_unless(succeeded)


def exit_unless(succeeded: bool) -> None:
    if not succeeded:
        raise typer.Exit(1)


@contextmanager
def _display(tell: Callable[[str], None], live: bool) -> Iterator[Callable[[Watched, Step], None]]:
    def plainly(each: Watched, before: Step) -> None:
        if each.last.succeeded is None and each.last.text != before.text:
            tell(f"{each.name}: {each.last.text}")

    try:
        if live:
            with _live() as show:
                yield show
        else:
            yield plainly
    except KeyboardInterrupt:
        note("Stopped waiting. The work continues.")
        raise


@contextmanager
def _live() -> Iterator[Callable[[Watched, Step], None]]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    bars = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", style="bold", markup=False),
        progress.BarColumn(bar_width=16),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[text]}", markup=False, table_column=Column(ratio=1)),
        console=Console(markup=False, emoji=False, highlight=False),
        expand=True,
        transient=True,
    )
    rows: dict[int, progress.TaskID] = {}

    def show(each: Watched, _: Step) -> None:
        step, key = each.last, id(each)
        if step.succeeded is not None:
            if key in rows:
                bars.remove_task(rows.pop(key))
            return
        if key not in rows and len(rows) < _MAX_LIVE_ROWS:
            rows[key] = bars.add_task(printable(each.name), total=None, text="")
        if key in rows:
            # A full bar would stop its spinner and its clock.
            done = min(step.done, step.total * 0.99)
            bars.update(rows[key], completed=done, total=step.total or 1, text=printable(step.text))

    with bars:
        yield show
