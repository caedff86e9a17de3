"""`tw demo`: a real etcd cluster, rolled while it is written to, and then a tour."""

import signal
import sys
from typing import Annotated

import typer

from ...schemas.errors import BadInput
from ..common import Json
from ..output import note, print_json, say
from ..progress import exit_unless

_HOSTS = 6
# The tour also needs a host to move a member to, and idle ones to lend.
_TOUR_HOSTS = 8


def demo(
    exit_early: Annotated[
        bool, typer.Option("--exit", help="Stop after the figures, even on a terminal.")
    ] = False,
    tour: Annotated[
        bool, typer.Option("--tour", help="Add the tour, even without a terminal.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Update a real etcd cluster under load, leader last, and measure what its clients saw.

    It runs a dev stack of its own. On a terminal it continues with a tour (a rollout, a
    maintenance, a loan) and keeps the fleet running until Ctrl-C. It exits with 1 if the leader
    was not last, leadership changed more than once, or an acknowledged write was lost.

    Example: tw demo --exit
    """
    from .etcd_rollout import roll_etcd
    from .narrator import Narrator
    from .region import running_region
    from .tour import give_tour

    if exit_early and tour:
        raise BadInput("--exit and --tour contradict each other: give one of them")
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    tour = tour or (interactive and not exit_early and not as_json)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Leave SIGHUP ignored under nohup.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)

    narrator = Narrator(note if as_json else say, sys.stdout.isatty() and not as_json)
    narrator.say("OpenTwine asks an application before it stops anything. This demo updates a real")
    narrator.say("etcd cluster while a client writes to it, and then checks that nothing was lost.")
    with running_region(narrator, _TOUR_HOSTS if tour else _HOSTS) as region:
        figures = roll_etcd(region, narrator)
        if as_json:
            print_json(figures.as_json())
        exit_unless(not figures.faults())
        if tour:
            give_tour(region, narrator)
        narrator.say()
        narrator.say("Next: `tw dev` runs a region like this one for your own jobs.")
