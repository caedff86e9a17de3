"""What a broker knows of its hosts: when it last heard each, and what each uses. No I/O."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic import ValidationError

from ...schemas.messages.agent_api import Heartbeat, Usage
from ...schemas.messages.live import JobUsage, LiveData, LiveHost, LiveQuery, ReadHosts


@dataclass(slots=True, eq=False)
class Lease:
    """Begins with a full heartbeat, and lasts while the host's heartbeats come in time."""

    host: str
    # The agent's id, its boot id and its profile fault, as the database has them.
    identity: tuple[str, str, str | None]
    # By the monotonic clock.
    seen_at: float
    # `Usage` as JSON, or nothing.
    usage: bytes = b""
    # The database may not have the host as this lease does, so the agent must check in again.
    stale: bool = False

    def renew(self, beat: Heartbeat) -> bool:
        """False if the heartbeat shows that the host must check in again."""
        if _identity(beat) != self.identity:
            return False
        self.seen_at = time.monotonic()
        if beat.usage:
            self.usage = beat.usage.model_dump_json().encode()
        return not self.stale

    def parsed_usage(self) -> Usage | None:
        try:
            return Usage.model_validate_json(self.usage) if self.usage else None
        except ValidationError:
            return None


def _identity(beat: Heartbeat) -> tuple[str, str, str | None]:
    return beat.agent_id, beat.boot_id, beat.profile_fault


class Leases:
    def __init__(self) -> None:
        self._held: dict[str, Lease] = {}
        self._pending: list[Lease] = []
        # Hosts that the database may still have at this broker, with when they were last heard.
        self.ended: dict[str, float] = {}

    def get(self, host: str) -> Lease | None:
        return self._held.get(host)

    def hosts(self) -> list[str]:
        return list(self._held)

    @contextmanager
    def checking_in(self, beats: Collection[Heartbeat]) -> Iterator[list[Lease]]:
        """Surrounds the write of full heartbeats. Pass the leases that it confirms to `grant`.

        The leases exist during the write, so that `mark_stale` cannot miss them.
        """
        self._pending = [Lease(beat.host, _identity(beat), 0) for beat in beats]
        try:
            yield self._pending
        except Exception:
            # The write may have been committed all the same.
            for beat in beats:
                if beat.host not in self._held:
                    self.ended.setdefault(beat.host, 0)
            raise
        finally:
            self._pending = []

    def grant(self, lease: Lease) -> None:
        if earlier := self._held.get(lease.host):
            earlier.stale, lease.usage = True, earlier.usage
        self._held[lease.host] = lease
        self.ended.pop(lease.host, None)

    def end(self, lease: Lease) -> None:
        lease.stale = True
        if self._held.get(lease.host) is lease:
            del self._held[lease.host]
            self.ended[lease.host] = lease.seen_at

    def end_late(self, before: float) -> float:
        """Ends the leases last renewed before then. Returns a time since which all others were."""
        oldest = min([lease.seen_at for lease in self._held.values()], default=time.monotonic())
        if oldest >= before:
            return oldest
        for lease in [each for each in self._held.values() if each.seen_at < before]:
            self.end(lease)
        return self.end_late(before)

    def mark_stale(self, hosts: Collection[str] | None = None) -> None:
        held = self._held.values() if hosts is None else filter(None, map(self.get, hosts))
        for lease in (*held, *(p for p in self._pending if hosts is None or p.host in hosts)):
            lease.stale = True

    def answer(self, query: LiveQuery, hosts: Collection[str]) -> LiveData:
        """The part of the answer that concerns these hosts."""
        leases, now = list(filter(None, map(self.get, hosts))), time.monotonic()
        if isinstance(query, ReadHosts):
            found = {}
            for lease in leases:
                usage = lease.parsed_usage()
                if usage and not query.tasks:
                    usage.tasks, usage.oom_kills = [], None
                found[lease.host] = LiveHost(age=now - lease.seen_at, usage=usage)
            return LiveData(hosts=found)
        sums: dict[str, JobUsage] = defaultdict(JobUsage)
        for lease in leases:
            usage = lease.parsed_usage()
            tasks = {(task.job, task.index): task for task in usage.tasks} if usage else {}
            for key in tasks if query.tasks is None else tasks.keys() & query.tasks[lease.host]:
                sums[key[0]].add(1, tasks[key].cpu_milli, tasks[key].memory)
        return LiveData(jobs=sums)
