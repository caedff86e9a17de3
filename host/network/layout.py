"""Works out where each address and port leads, from this host's private tasks and their names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...schemas.base import Message
from .directory import NameBook
from .rules import Routes, Socket, Team


class PrivateTask(Message):
    """Saved in the attempt's folder."""

    entitlement: str
    hostname: str
    # From the port on the host to the port inside the task.
    ports: dict[int, int]
    # Set while it is linked to the router.
    address: str | None = None


@dataclass(frozen=True)
class Layout:
    teams: dict[str, Team]
    # The routes that apply to every source.
    common: Routes

    def leads_to(self, given: Socket, real: Socket) -> bool:
        """Whether a new connection to `given` could reach `real`."""
        tables = [self.common, *(team.routes for team in self.teams.values())]
        return real in ([each for routes in tables for each in routes.get(given, ())] or [given])


def lay_out(
    tasks: Collection[PrivateTask],
    books: Mapping[str, NameBook],
    own_addresses: Collection[str],
    ipv4: Mapping[str, str],
    name_servers: Mapping[str, str],
) -> Layout:
    """`ipv4` has each host's IPv4 address. Members on a host without one are left out."""
    teams: dict[str, Team] = {}
    common: dict[Socket, list[Socket]] = {
        (given, 53): [(real, 53)] for given, real in name_servers.items() if given != real
    }
    for task in tasks:
        if task.address:
            closed = books[task.entitlement].is_closed
            team = teams.setdefault(task.entitlement, Team(closed=closed))
            team.addresses.append(task.address)
            team.host_ports += task.ports
            for address in own_addresses:
                common |= {(address, at): [(task.address, to)] for at, to in task.ports.items()}
    for entitlement, team in teams.items():
        book = books[entitlement]
        routes: dict[Socket, list[Socket]] = {}
        for name, members in book.names().items():
            for member in (member for member in members if ipv4.get(member.address)):
                for inner, on_host in member.ports:
                    # A packet is translated only once, so go straight to a task on this host.
                    target = (ipv4[member.address], on_host)
                    targets = routes.setdefault((book.addresses[name], inner), [])
                    targets += common.get(target, [target])
        team.routes = routes
    return Layout(teams, common)
