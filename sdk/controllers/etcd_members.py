"""Which changes etcd's member list needs before an operation may run. No I/O.

Changes are computed from the current member list. So if a change was interrupted, or its operation
was not committed, the next call finishes it and never repeats it.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field

from ...schemas.base import Message
from ...schemas.taskcontrol import Destination, Operation, Request, Task
from .quorum import Unsafe, View, leaves, majority


class Member(Message):
    id: int = Field(alias="ID")
    # Empty until the member has first joined.
    name: str = ""
    peer_urls: list[str] = Field(default_factory=list, alias="peerURLs")
    learner: bool = Field(default=False, alias="isLearner")


@dataclass(frozen=True)
class Change:
    verb: Literal["add", "remove", "promote", "update"]
    body: dict[str, object]


@dataclass(frozen=True)
class Roster:
    members: list[Member] = field(default_factory=list)
    # The member id that each answering task gave.
    ids: dict[int, int] = field(default_factory=dict)

    def url_by_name(self, request: Request, leader: int | None, index: int) -> str | None:
        """A task's peer URL if members use the names JOB-INDEX, which a move does not change."""
        if any(task.host == f"{request.job}-{leader}" for task in request.tasks):
            return None  # That is a host's name.
        leader_id = None if leader is None else self.ids.get(leader)
        for url in (url for m in self.members if m.id == leader_id for url in m.peer_urls):
            scheme, name, port = url.partition(f"://{request.job}-{leader}:")
            if name:
                return f"{scheme}://{request.job}-{index}:{port}"
        return None

    def slots(self, request: Request, leader: int | None) -> dict[int, int]:
        """Maps each member id to its task index. Members from outside the job are left out."""
        places: list[tuple[int, Task | Destination]] = [(t.index, t) for t in request.tasks]
        places += [(op.task, op.to) for op in request.pending if op.to]
        answered = {member_id: index for index, member_id in self.ids.items()}
        leader_name = next((m.name for m in self.members if answered.get(m.id) == leader), "")
        stem = leader_name.removesuffix(str(leader))
        urls = {index: self.url_by_name(request, leader, index) for index, _ in places}
        slots = {}
        for member in self.members:
            found = [answered[member.id]] if member.id in answered else []
            found += [index for index, place in places if _peer_port(member, place)]
            found += [index for index, _ in places if member.peer_urls == [urls.get(index)]]
            if stem != leader_name:
                # A member that moved without the controller's approval can be identified only by
                # name.
                silent = (index for index, _ in places if index not in self.ids)
                found += [index for index in silent if member.name == f"{stem}{index}"]
            if found:
                slots[member.id] = found[0]
        return slots


def changes_for(request: Request, view: View, roster: Roster, operation: Operation) -> list[Change]:
    # A member that takes its data along stays a member. `overdue_changes` updates its address.
    if view.leader is None or view.members == {operation.task} or operation.keeps_data:
        return []
    if leaves(operation):
        return _replace_member(request, view, roster, operation.task, None)
    if operation.to is None:
        raise Unsafe(f"task {operation.task} has no destination yet")
    return _replace_member(request, view, roster, operation.task, operation.to)


def overdue_changes(request: Request, view: View, roster: Roster) -> list[Change]:
    """Promotes a caught-up learner, or updates a member that moved without approval."""
    slots = roster.slots(request, view.leader)
    for member in roster.members:
        if member.learner and slots.get(member.id) in view.caught_up:
            return [Change("promote", {"ID": str(member.id)})]
    if view.leader is None or len(request.tasks) > request.count:
        return []
    # A name shows no sign of a move, so no member is ever replaced unasked.
    if roster.url_by_name(request, view.leader, view.leader):
        return []
    decided = {op.task for op in request.pending if op.kind == "move" or leaves(op)}
    for task in request.tasks:
        if task.index in decided or any(_peer_port(member, task) for member in roster.members):
            continue
        with contextlib.suppress(Unsafe):
            url = _peer_url(request, view, roster, task)
            host_part = url.rpartition(":")[0] + ":"
            for member in roster.members:
                same_host = any(old.startswith(host_part) for old in member.peer_urls)
                # If only the port has changed, the member still has its data.
                has_data = same_host or task.keeps_data
                if has_data and member.name and slots.get(member.id) == task.index:
                    return [Change("update", {"ID": str(member.id), "peerURLs": [url]})]
            is_down = task.index in request.unhealthy and task.index not in view.answering
            if is_down and not task.keeps_data:
                return _replace_member(request, view, roster, task.index, task)
    return []


def _replace_member(
    request: Request, view: View, roster: Roster, index: int, place: Task | Destination | None
) -> list[Change]:
    """Returns the changes that give the task one unstarted member at `place`, or no member."""
    slots = roster.slots(request, view.leader)
    url = None
    if place:
        url = roster.url_by_name(request, view.leader, index) or _peer_url(
            request, view, roster, place
        )
    waiting = {op.task for op in request.pending if op.kind in ("start", "move") or leaves(op)}
    staying, leaving = [], []
    for member in roster.members:
        slot = slots.get(member.id)
        if not member.name and member.peer_urls == [url]:
            staying.append(member)
        elif slot == index or (slot is None and not member.name):
            leaving.append(member)
        elif not member.name and slot not in waiting:
            # A new member refuses to start if the list differs from the one that it was given.
            raise Unsafe(f"waiting for task {slot} to join the cluster")
        elif not member.name and slot not in {task.index for task in request.tasks}:
            leaving.append(member)
        else:
            staying.append(member)

    voters = [member for member in staying if not member.learner]
    live = sum(slots.get(member.id) in view.serving for member in voters)
    if live < majority(len(voters)):
        raise Unsafe(f"without task {index} the cluster would have no quorum")
    changes = [Change("remove", {"ID": str(member.id)}) for member in leaving]
    if url and not any(member.peer_urls == [url] for member in staying):
        # A voter counts towards the quorum before it runs; a learner does not.
        learner = live < majority(len(voters) + 1)
        changes.append(Change("add", {"peerURLs": [url], "isLearner": learner}))
    return changes


def _peer_url(request: Request, view: View, roster: Roster, place: Task | Destination) -> str:
    """Builds the peer URL for `place`, in the same form as the leader's."""
    leader = next(task for task in request.tasks if task.index == view.leader)
    for member in roster.members:
        match = _peer_port(member, leader)
        if match and match[2] in place.ports:
            scheme, by_name, port = match
            host = place.host if by_name else place.address
            return f"{scheme}://{f'[{host}]' if ':' in host else host}:{place.ports[port]}"
    raise Unsafe(
        "cannot tell the new member's peer URL: the leader advertises none made of its host's "
        "address and one of the job's ports"
    )


def _peer_port(member: Member, place: Task | Destination) -> tuple[str, bool, str] | None:
    """If the member is at `place`, returns (scheme, URL uses the host name, port name)."""
    for url in member.peer_urls:
        try:
            parts = urlsplit(url)
            number = parts.port
        except ValueError:
            continue
        for name, port in place.ports.items():
            if port == number and parts.hostname in (place.address, place.host):
                return parts.scheme, parts.hostname != place.address, name
    return None
