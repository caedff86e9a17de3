"""Which of a pool's hosts to empty, switch and hand over next.

A task starts only on a host that is `ready`. A host is ready only once its user's profile has been
verified there, and is never switched under a running task.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

MOST_IN_FLIGHT = 200
MOST_UNHURRIED = 25
FAILURES_THAT_HALT = 3
# A drain that keeps tasks down or other hosts waiting for this long is given up, and tried again
# after the rest. Both double each time, so that a slow controller still gets through in the end.
DRAIN_PATIENCE, DRAIN_REST = 900.0, 3600.0
_MOST_DOUBLINGS = 4
_POLL = 10.0
# Nothing announces that an earlier user's tasks have been torn down.
_TEARDOWN_POLL = 0.5


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    # It has the pool's profile as that is now.
    matches: bool = False
    # What another entitlement left there has to go first.
    needs_clearing: bool = False
    ready: bool = True
    # Tasks, reservations and volumes, system tasks aside.
    tenants: int = 0
    # Since when nobody may start tasks there: it is free or on offer.
    unused_since: float | None = None
    healthy: bool = True
    lost: bool = False
    # In maintenance, recalled or set aside.
    held_by_others: bool = False
    handed_over: bool = False
    tearing_down: bool = False
    failed: bool = False
    asked: bool = False
    # This pool's hold on it: "", "closed" or "draining".
    hold: str = ""
    held_since: float = 0
    emptied: bool = False
    # Tasks have stopped in place for the hold.
    keeps_down: bool = False
    # How often its drain has been given up, and when last.
    passed_over: int = 0
    passed_over_at: float = 0
    # It has changed hands, and only the hold is left.
    gone: bool = False

    def is_stalled(self, now: float) -> bool:
        patience = DRAIN_PATIENCE * 2 ** min(self.passed_over, _MOST_DOUBLINGS)
        is_emptying = self.hold == "draining" and self.ready and not self.emptied
        return is_emptying and now > self.held_since + patience

    def is_resting(self, now: float) -> bool:
        rest = DRAIN_REST * 2 ** min(self.passed_over - 1, _MOST_DOUBLINGS)
        return bool(self.passed_over and self.tenants and now < self.passed_over_at + rest)


@dataclass
class Steps:
    switch: list[str] = field(default_factory=list)
    make_ready: list[str] = field(default_factory=list)
    drain: list[str] = field(default_factory=list)
    # Closed, so that the tasks which wait for them look elsewhere.
    turn_away: list[str] = field(default_factory=list)
    end_hold: list[str] = field(default_factory=list)
    # Their holds end too, although they have not been switched.
    pass_over: list[str] = field(default_factory=list)
    again: float | None = None

    def look_within(self, seconds: float) -> None:
        self.again = seconds if self.again is None else min(self.again, seconds)


def batch_size(pool_hosts: int) -> int:
    """How many hosts are taken out of use at once for a changed profile."""
    return max(1, min(pool_hosts // 10, MOST_UNHURRIED))


def halts(failed: int, verified: int) -> bool:
    """Whether the fault is more likely the profile's than some hosts'."""
    return failed >= FAILURES_THAT_HALT and failed * 4 >= verified


def may_set_aside(aside: int, hosts: int) -> bool:
    """About a third of the fleet at most, whatever fails."""
    return aside < (hosts + 1) // 3


def next_steps(
    candidates: Iterable[Candidate], *, batch: int, halted: bool, keep: float, now: float
) -> Steps:
    """`keep`: how long an unused host keeps the profile that it has."""
    steps, unhurried, stalled, under_way = Steps(), [], [], 0
    for host in candidates:
        if host.gone or host.lost:
            steps.end_hold += [host.name] if host.hold else []
        elif host.matches and (host.ready or not host.needs_clearing):
            steps.make_ready += [] if host.ready else [host.name]
            steps.end_hold += [host.name] if host.hold else []
        elif host.failed or (halted and not host.asked):
            _give_up(steps, host)
        elif host.hold == "closed":
            steps.end_hold.append(host.name)
            steps.look_within(0)
        elif host.is_stalled(now):
            stalled.append(host)
            steps.look_within(_POLL)
        elif host.asked or not host.ready or host.hold:
            under_way += bool(host.hold) or not host.tenants
            _carry_on(steps, host)
        elif host.unused_since is not None and host.unused_since + keep > now:
            steps.look_within(host.unused_since + keep - now)
        else:
            steps.look_within(_POLL)
            is_free = host.healthy and not host.held_by_others and not host.is_resting(now)
            unhurried += [host] if is_free else []
    steps.pass_over = [host.name for host in stalled if host.keeps_down or unhurried]
    # Empty hosts first: they try the profile at no cost, and then take the tasks that move.
    unhurried.sort(key=lambda host: (host.tenants, host.name))
    for host in unhurried[: max(0, batch - under_way)]:
        if host.tenants:
            steps.drain.append(host.name)
        else:
            _carry_on(steps, host)
    return steps


def _give_up(steps: Steps, host: Candidate) -> None:
    awaited = not host.ready and host.tenants > 0
    if host.hold and not (awaited and host.hold == "closed"):
        steps.end_hold.append(host.name)
    if awaited and host.hold != "closed":
        steps.turn_away.append(host.name)
    # An operator may forgive a failure by ending its hold.
    steps.look_within(_POLL)


def _carry_on(steps: Steps, host: Candidate) -> None:
    steps.look_within(_POLL)
    in_use = host.ready and host.tenants > 0 and not host.emptied
    if in_use or not host.healthy or host.handed_over:
        return
    if host.tearing_down:
        steps.look_within(_TEARDOWN_POLL)
    else:
        steps.switch.append(host.name)
