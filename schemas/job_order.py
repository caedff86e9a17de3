"""The order that `after` gives to jobs."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter


def in_stages(after: Mapping[str, Iterable[str]]) -> Iterator[list[str]]:
    """Groups the jobs, so that each comes in a later group than those that it waits for."""
    position = {name: at for at, name in enumerate(after)}
    sorter = TopologicalSorter({name: position.keys() & after[name] for name in after})
    sorter.prepare()
    while ready := sorter.get_ready():
        yield sorted(ready, key=position.__getitem__)
        sorter.done(*ready)


def find_cycle(after: Mapping[str, Iterable[str]]) -> list[str]:
    """Jobs that each wait for the next, ending with the first again. Empty if there are none."""
    try:
        TopologicalSorter(after).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []
