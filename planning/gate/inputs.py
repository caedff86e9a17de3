"""Where tasks are found, and what their references to each other resolve to."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

from ...schemas.access import may_see
from ...schemas.messages.agent_api import SPEC_KEY, Peer, ReferencedJob
from ...schemas.references import References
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


def endpoints_key(job: str) -> str:
    return f"healthy/{job}"


def endpoints_version(healthy: list[Peer]) -> str:
    return _digest([_listed(healthy)])


@dataclass(frozen=True)
class Sources:
    """What references are resolved from: the job's own tasks, and other jobs."""

    tasks: list[Peer]
    jobs: dict[str, ReferencedJob]
    healthy: dict[str, list[Peer]]
    # The jobs of other entitlements that are private.
    hidden: frozenset[str] = frozenset()

    def digest(self, wanted: References) -> str:
        """Raises `Unresolved`."""
        values: list[object] = [_listed(self.tasks)] if wanted.lists_tasks else []
        for name in sorted(wanted.placed_jobs):
            if name in self.hidden:
                raise Unresolved(f"refers to job {name}, whose entitlement is private")
            if name not in self.jobs:
                raise Unresolved(f"waits for job {name}, which it refers to, to have a task")
            job = self.jobs[name]
            values.append(_listed(job.tasks) if name in wanted.listed_jobs else job.address)
        for name, port in sorted(wanted.ports):
            if port not in self.jobs[name].ports:
                raise Unresolved(f"refers to the port {port} of job {name}, which has none")
            values.append(self.jobs[name].ports[port])
        for name in sorted(wanted.watched_jobs):
            if name not in self.healthy:
                raise Unresolved(f"waits for the database of job {name}, which it refers to")
            values.append(_listed(self.healthy[name]))
        return _digest(values)

    def files_version(self, revision: Revision) -> dict[str, str]:
        """Changes whenever a reloadable file may. Each watched job has an entry of its own."""
        if not revision.reloads:
            return {}
        wanted = revision.reload_references
        return {SPEC_KEY: str(revision.task_version), "references": self.digest(wanted)} | {
            endpoints_key(name): endpoints_version(self.healthy[name])
            for name in wanted.watched_jobs
        }


@dataclass(frozen=True)
class OtherJobs:
    """All that is known of the jobs that some revisions refer to, by name."""

    placed: Mapping[str, list[Peer]]
    healthy: Mapping[str, list[Peer]]
    # The entitlement of each one that is private.
    private_to: Mapping[str, str]

    def seen_by(self, entitlement: str) -> Sources:
        """To other entitlements, a private entitlement's job has no tasks."""
        hidden = frozenset(j for j, to in self.private_to.items() if not may_see([entitlement], to))
        placed = {job: as_referenced(self.placed[job]) for job in self.placed.keys() - hidden}
        healthy = {job: [] if job in hidden else peers for job, peers in self.healthy.items()}
        return Sources([], {job: found for job, found in placed.items() if found}, healthy, hidden)


class _Resolved(NamedTuple):
    digest: str | None = None
    files_version: dict[str, str] | None = None
    unresolved: str = ""


class Inputs:
    """What each revision's references resolve to. Make a new one after places have changed."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._known: dict[int, _Resolved] = {}

    def digest(self, number: int) -> str | None:
        """Of the references whose change restarts a task."""
        return self._resolve(number).digest

    def files_version(self, number: int) -> dict[str, str] | None:
        return self._resolve(number).files_version

    def unresolved(self, number: int) -> str:
        """Why a task of this revision cannot start yet, or nothing."""
        return self._resolve(number).unresolved

    def _resolve(self, number: int) -> _Resolved:
        if number not in self._known:
            revision = self._state.revisions[number]
            sources = self._sources(revision.references)
            try:
                digest = sources.digest(revision.restart_references)
                self._known[number] = _Resolved(digest, sources.files_version(revision))
            except Unresolved as unresolved:
                self._known[number] = _Resolved(unresolved=str(unresolved))
        return self._known[number]

    def _sources(self, wanted: References) -> Sources:
        state, name = self._state, self._state.job.name
        peers = self._peers() if wanted.lists_tasks or name in wanted.placed_jobs else []
        jobs = {**state.referenced, name: as_referenced(peers)}
        placed = {name: job for name, job in jobs.items() if job}
        return Sources(peers, placed, state.healthy, state.hidden)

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


def _digest(values: list[object]) -> str:
    return sha256(repr(values).encode()).hexdigest()[:16] if values else ""
