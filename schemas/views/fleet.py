"""The fleet summed up, for the overview and the map."""

from typing import Literal, NamedTuple

from ..base import Message

Colouring = Literal["entitlement", "profile", "load", "reserved", "power", "loan", "health"]
Unit = Literal["host", "rack", "power_domain", "datacenter"]


class Place(NamedTuple):
    """None stands for any."""

    datacenter: str | None = None
    power_domain: str | None = None
    rack: str | None = None


class Census(Message):
    """The hosts in one state."""

    state: str
    hosts: int
    free: int
    lent: int
    closed: int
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
    # The commonest among its hosts, and how many have it.
    category: str
    alike: int
    used: float
    capacity: float


class FleetMap(Message):
    unit: Unit
    hosts: int
    tiles: list[Tile]
    # Hosts by category, for the largest few.
    categories: dict[str, int]


class HostsAt(Message):
    """An entitlement's hosts at one time. `held` has all that count in its quota."""

    at: float
    held: int
    lent: int
    borrowed: int
