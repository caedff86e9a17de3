"""The fleet summed up, for the overview and the map."""

from typing import Literal, NamedTuple

from pydantic import Field

from ..base import Message

Colouring = Literal["entitlement", "profile", "load", "reserved", "power", "loan", "health"]
Unit = Literal["host", "rack", "power_domain", "datacenter"]


class Place(NamedTuple):
    """A part of the fleet. None matches any value."""

    datacenter: str | None = None
    power_domain: str | None = None
    rack: str | None = None


class Census(Message):
    """Totals of the hosts that have one health."""

    state: str
    hosts: int
    free: int
    lent: int
    cordoned: int
    over_committed: int
    cpu: int
    cpu_used: int
    memory: int
    memory_used: int


class Tile(Message):
    """A host, or all the hosts of a place. Levels below the map's unit are None."""

    datacenter: str
    power_domain: str | None = None
    rack: str | None = None
    host: str | None = None
    hosts: int
    # Suspect or lost.
    troubled: int
    # The most common category among its hosts, and the number of hosts in that category.
    category: str
    alike: int
    used: float
    capacity: float


class FleetMap(Message):
    unit: Unit
    hosts: int
    tiles: list[Tile]
    # The number of hosts in each of the largest categories.
    categories: dict[str, int]
    # Every category that there could be, in order, so that each looks the same at any zoom.
    all_categories: list[str] = Field(default_factory=list)


class HostsAt(Message):
    """An entitlement's hosts at one time. `held` is all that count against its quota."""

    at: float
    held: int
    lent: int
    borrowed: int
