"""Which `reconfig` ZooKeeper's ensemble needs. No I/O.

A task's server id is its index plus a constant. The constant is found from the leader's id.
"""

import re
from dataclasses import dataclass
from typing import Self

from ...schemas.taskcontrol import Destination, Operation, Request, Task
from .quorum import Unsafe, View, leaves, majority

_SERVER = re.compile(r"^server\.(\d{1,9})=(\S+):(\d{1,5}):(\d{1,5}):(participant|observer)", re.M)


@dataclass(frozen=True)
class Server:
    address: str
    quorum_port: int
    election_port: int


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
    # The names of the job's client, quorum and election ports.
    ports: tuple[str, str, str]

    @classmethod
    def parse(cls, conf: str, member: Task, client_port: str) -> Self:
        """From a member's answer to `conf`."""
        own_id = re.search(r"^serverId=(\d{1,9})$", conf, re.M)
        if own_id is None:
            raise Unsafe(f"task {member.index} did not answer conf: is it in the 4lw whitelist?")
        offset = int(own_id[1]) - member.index
        servers = {
            int(number) - offset: Server(address.strip("[]"), int(quorum), int(election))
            for number, address, quorum, election, _ in _SERVER.findall(conf)
        }
        own, names = servers.get(member.index), {n: name for name, n in member.ports.items()}
        known = own and {own.quorum_port, own.election_port} <= names.keys()
        if own is None or not known or own.address != member.address:
            raise Unsafe(
                f"the server line of task {member.index} is not made of its host's address and "
                "the job's ports"
            )
        return cls(servers, offset, (client_port, names[own.quorum_port], names[own.election_port]))

    def change_for(self, view: View, operation: Operation) -> Change | None:
        """The change needed before the operation. A new task is added later, once it has synced."""
        index = operation.task
        if index not in self.servers or len(self.servers) == 1:
            return None
        remaining = len(self.servers) - leaves(operation)
        if len(view.serving & (self.servers.keys() - {index})) < majority(remaining):
            # With one of two members stopped there is no majority, so remove it from the ensemble.
            if len(self.servers) == 2 and view.serving - {index}:
                return self._remove(index)
            raise Unsafe(f"without task {index} the ensemble would have no quorum")
        if leaves(operation):
            return self._remove(index)
        return self._place(index, operation.to) if operation.to else None

    def overdue_change(self, request: Request, view: View) -> Change | None:
        """Adds a new task that has synced, or updates a task that moved without approval."""
        decided = {op.task for op in request.pending if op.kind == "move" or leaves(op)}
        shrinking = len(request.tasks) > request.count
        for task in request.tasks:
            joins = task.index in view.caught_up and not shrinking
            wanted = task.index not in decided and (task.index in self.servers or joins)
            if wanted and (change := self._place(task.index, task)):
                return change
        return None

    def _remove(self, index: int) -> Change:
        return Change(index, None, ("-remove", str(index + self.id_offset)))

    def _place(self, index: int, place: Task | Destination) -> Change | None:
        if not place.ports.keys() >= set(self.ports):
            return None
        client, quorum, election = (place.ports[name] for name in self.ports)
        server = Server(place.address, quorum, election)
        if self.servers.get(index) == server:
            return None
        host = f"[{place.address}]" if ":" in place.address else place.address
        line = f"{host}:{quorum}:{election}:participant;{host}:{client}"
        return Change(index, server, ("-add", f"server.{index + self.id_offset}={line}"))
