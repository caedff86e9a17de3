"""Where tasks are found, and what their references to each other resolve to."""

from hashlib import sha256
from typing import Any

from ...schemas.messages.agent_api import Peer, ReferencedJob
from ..records import Revision, Task
from .state import JobState

# In place of a digest: the task counts as started with whatever its references next resolve to.
UNSTAMPED = "unstamped"


class Unresolved(Exception):
    pass


def place_of(state: JobState, task: Task) -> dict[str, Any] | None:
    """Where the task is or will be. A reserved host counts once it needs no more approval."""
    if task.role != "regular" and not task.serving:
        return None
    op, host = state.operations.get(task.index), task.host
    if op and op.to_host and (op.state == "stopping" or (op.kind == "start" and not op.gated)):
        host, ports = op.to_host, state.placements[task.index, op.to_host].ports
    elif host is None or (op and op.kind == "start" and op.state == "pending" and op.gated):
        return None
    elif attempt := state.attempts.get(task.index):
        ports = attempt.ports
    else:
        ports = state.placements[task.index, host].ports
    return {"host": host, "address": state.hosts[host].address, "ports": ports}


def update_places(state: JobState) -> None:
    for task in state.tasks.values():
        task.place = place_of(state, task)


def as_referenced(peers: list[Peer]) -> ReferencedJob | None:
    if not peers:
        return None
    return ReferencedJob(address=peers[0].address, ports=peers[0].ports, tasks=peers)


class Inputs:
    """Each revision's inputs as a digest. Make a new one after places have changed."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._known: dict[int, str | Unresolved] = {}

    def digest(self, number: int) -> str | None:
        found = self._resolve(number)
        return found if isinstance(found, str) else None

    def unresolved(self, number: int) -> str:
        """Why a task of this revision cannot start yet, or nothing."""
        found = self._resolve(number)
        return "" if isinstance(found, str) else str(found)

    def _resolve(self, number: int) -> str | Unresolved:
        if number not in self._known:
            try:
                values = self._values(self._state.revisions[number])
                digest = sha256(repr(values).encode()).hexdigest()[:16] if values else ""
                self._known[number] = digest
            except Unresolved as unresolved:
                self._known[number] = unresolved
        return self._known[number]

    def _values(self, revision: Revision) -> list[object]:
        wanted = revision.references
        values: list[object] = [_listed(self._peers())] if wanted.lists_tasks else []
        for name in sorted(wanted.jobs):
            job = self._job(name)
            values.append(_listed(job.tasks) if name in wanted.listed_jobs else job.address)
        for name, port in sorted(wanted.ports):
            if port not in self._job(name).ports:
                raise Unresolved(f"refers to the port {port} of job {name}, which has none")
            values.append(self._job(name).ports[port])
        return values

    def _job(self, name: str) -> ReferencedJob:
        state = self._state
        job = as_referenced(self._peers()) if name == state.job.name else state.referenced.get(name)
        if job is None:
            raise Unresolved(f"waits for job {name}, which it refers to, to have a task")
        return job

    def _peers(self) -> list[Peer]:
        places = ((i, place_of(self._state, task)) for i, task in sorted(self._state.tasks.items()))
        return [Peer(index=index, **place) for index, place in places if place]


def stamp_inputs(state: JobState) -> None:
    """Records what new attempts' references resolve to. Call it after they all have places."""
    inputs = Inputs(state)
    for task in state.tasks.values():
        if task.inputs == UNSTAMPED and (digest := inputs.digest(task.revision)) is not None:
            task.inputs, task.address = digest, state.hosts[task.host].address if task.host else ""


def _listed(peers: list[Peer]) -> list[object]:
    return [(peer.index, peer.host, peer.address, sorted(peer.ports.items())) for peer in peers]
