"""After the figures: a fleet with something going on, to look at and to try commands on."""

import shlex
from contextlib import suppress

from ...schemas.errors import Unavailable
from .narrator import Narrator
from .region import Region, shipped


def give_tour(region: Region, narrator: Narrator) -> None:
    """Returns at Ctrl-C."""
    with suppress(KeyboardInterrupt):
        narrator.chapter("Deploy a web job")
        region.roll_out(shipped("tour.yaml")["web"])
        narrator.detail(f"set -a; . {shlex.quote(str(region.folder / 'env'))}; set +a")
        narrator.detail("The fleet keeps running until Ctrl-C.")
        region.process.wait()
        raise Unavailable("the demo's dev stack was stopped")
