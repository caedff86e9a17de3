"""The order that `after` gives to jobs."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter


def find_cycle(after: Mapping[str, Iterable[str]]) -> list[str]:
    """Jobs that each wait for the next, ending with the first again. Empty if there are none."""
    try:
        TopologicalSorter(after).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []
