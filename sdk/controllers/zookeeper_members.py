"""Which `reconfig` ZooKeeper's ensemble needs. No I/O.

A task's server id is its index plus a constant. The constant is found from the leader's id.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from ...schemas.taskcontrol import Destination, Operation, Request, Task
from .quorum import Unsafe, View, leaves, majority

_SERVER = re.compile(
    r"^server\.(\d{1,9})=(\S+):(\d{1,5}):(\d{1,5}):(participant|observer)(?:;\S+:(\d{1,5}))?", re.M
)


@dataclass(frozen=True)
class Server:
    address: str
    quorum_port: int
    election_port: int
    role: str = "participant"


@dataclass(frozen=True)
class Change:
    """Puts the task's server at `server`, or removes it if `server` is None."""

    index: int
    server: Server | None
    arguments: tuple[str, str]


@dataclass(frozen=True)
class Ensemble:
    # By task index.
    servers: dict[int, Server]
    id_offset: int
    # The names of the job's client, quorum and election ports. A server that takes only TLS has no
    # client port in its line.
    ports: tuple[str | None, str, str]

    @classmethod
    def parse(cls, conf: str, member: Task, client_port: str) -> Self:
        """From a member's answer to `conf`."""
        own_id = re.search(r"^serverId=(\d{1,9})$", conf, re.M)
        if own_id is None:
            raise Unsafe(f"task {member.index} did not answer conf: is it in the 4lw whitelist?")
        offset = int(own_id[1]) - member.index
        servers, clients = {}, {}
        for number, address, quorum, election, role, client in _SERVER.findall(conf):
            index = int(number) - offset
            servers[index] = Server(address.strip("[]"), int(quorum), int(election), role)
            clients[index] = int(client or 0)
        own, names = servers.get(member.index), {n: name for name, n in member.ports.items()}
        known = own and {own.quorum_port, own.election_port} <= names.keys()
        if own is None or not known or own.address != member.address:
            raise Unsafe(
                f"the server line of task {member.index} is not made of its host's address and "
                "the job's ports"
            )
        client = names.get(clients[member.index], client_port) if clients[member.index] else None
        return cls(servers, offset, (client, names[own.quorum_port], names[own.election_port]))

    def change_for(self, view: View, operation: Operation) -> Change | None:
        """The change needed before the operation. A new task is added later, once it has synced."""
        index = operation.task
        if index not in self.servers or len(self.servers) == 1:
            return None
        voters = {i for i, server in self.servers.items() if server.role == "participant"}
        live = view.serving & (voters - {index})
        if len(live) < majority(len(voters - {index} if leaves(operation) else voters)):
            # With one of two voters stopped there is no majority, so remove it from the ensemble.
            if len(voters) == 2 and index in voters and live:
                return self._remove(index)
            raise Unsafe(f"without task {index} the ensemble would have no quorum")
        if leaves(operation):
            return self._remove(index)
        return self._place(index, operation.to) if operation.to else None

    def overdue_change(
        self, request: Request, view: View, observing: Collection[int] = ()
    ) -> Change | None:
        """Adds a new task that has synced, or updates a task that moved without approval.

        A new task is added as an observer if it is among those that are `observing`.
        """
        decided = {op.task for op in request.pending if op.kind == "move" or leaves(op)}
        shrinking = len(request.tasks) > request.count
        for task in request.tasks:
            joins = task.index in view.caught_up and not shrinking
            wanted = task.index not in decided and (task.index in self.servers or joins)
            if wanted and (change := self._place(task.index, task, task.index in observing)):
                return change
        return None

    def _remove(self, index: int) -> Change:
        return Change(index, None, ("-remove", str(index + self.id_offset)))

    def _place(
        self, index: int, place: Task | Destination, observes: bool = False
    ) -> Change | None:
        if not place.ports.keys() >= set(filter(None, self.ports)):
            return None
        client, quorum, election = self.ports
        present = self.servers.get(index)
        role = present.role if present else "observer" if observes else "participant"
        server = Server(place.address, place.ports[quorum], place.ports[election], role)
        if present == server:
            return None
        host = f"[{place.address}]" if ":" in place.address else place.address
        line = f"{host}:{server.quorum_port}:{server.election_port}:{role}"
        line += f";{host}:{place.ports[client]}" if client else ""
        return Change(index, server, ("-add", f"server.{index + self.id_offset}={line}"))
