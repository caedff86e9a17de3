"""Which hosts of a maintenance go next, and when each is handed over and taken back.

A host's turn runs waiting, draining, away, returning, restarting, done. It is flagged `failed` if
its action or its profile check fails, and `missing` if it does not come back.

Invariants: no more than `max_parallel` hosts are between draining and done, all of them in one
fault domain, but for a missing one that turns up; and no host is away while anything on it may run
or would be lost.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..schemas.taskcontrol import Impact

State = Literal[
    "waiting",
    "draining",
    "away",
    "returning",
    "restarting",
    "failed",
    "missing",
    "done",
    "retired",
    "cancelled",
]
UNDER_WAY: tuple[State, ...] = ("draining", "away", "returning", "restarting")
FLAGGED: tuple[State, ...] = ("failed", "missing")
OVER: tuple[State, ...] = ("done", "retired", "cancelled")

# For an action whose maintenance gives no duration.
ACTION_SECONDS = 1800.0
_HALT_FAILURES, _HALT_SHARE = 2, 0.05


@dataclass(slots=True)
class Turn:
    host: str
    domain: str = ""
    state: State = "waiting"
    since: float = 0
    reason: str = ""
    remaining: int = 0
    tries: int = 0
    worked: bool = False
    awaited: list[str] = field(default_factory=list)

    def become(self, state: State, now: float, reason: str = "") -> None:
        self.state, self.since, self.reason = state, now, reason


@dataclass(slots=True)
class Sight:
    """What is known of a host now."""

    state: str = "healthy"
    state_since: float = 0
    fenced: bool = False
    agentless: bool = False
    seen_at: float = 0
    profile_fault: str = ""
    # How many slots are in the way of a hand-over, and a sentence on the worst of them.
    remaining: int = 0
    obstacle: str = ""
    # Some of them are exiting already.
    emptying: bool = False
    # Tasks that were healthy here when its drain began, and are not now.
    down: list[str] = field(default_factory=list)
    # Why it would not empty if its drain began now.
    blocker: str = ""
    # For each job, its tasks here that would stay and be down.
    stays: Mapping[str, int] = field(default_factory=dict)

    @property
    def silent(self) -> bool:
        return self.state != "healthy"


@dataclass(frozen=True, slots=True)
class Rules:
    name: str
    now: float
    # How long past its time a host may be silent, or a drain stand still.
    patience: float
    impact: Impact = "runtime_state"
    max_parallel: int = 1
    run: str | None = None
    duration: float | None = None
    deadline: float | None = None
    drain: bool = False
    # Paused or halted: hosts come back, but none goes.
    held: bool = False
    cancelling: bool = False

    @property
    def overdue(self) -> bool:
        return self.deadline is not None and self.now >= self.deadline and not self.held

    @property
    def destroys_state(self) -> bool:
        return self.impact in ("full_state", "host_loss")

    @property
    def time_away(self) -> float | None:
        """None: until a person hands the host back."""
        return ACTION_SECONDS if self.run and self.duration is None else self.duration


def fault_domain(datacenter: str, power_domain: str, rack: str) -> str:
    return "/".join(filter(None, (datacenter, power_domain or rack)))


def hold_phase(state: State, rules: Rules) -> str:
    if state == "waiting":
        return "closed" if rules.impact == "host_loss" else "notice"
    if state in ("away", "returning", "failed"):
        return "handed_over"
    # No longer handed over, a missing host is judged like any silent one, and its tasks fail over.
    return {"draining": "draining", "missing": "closed"}.get(state, "ended")


def advance(turn: Turn, host: Sight, rules: Rules) -> None:
    """Takes a turn that has begun as far as it can go now."""
    while True:
        before = turn.state
        _step(turn, host, rules)
        if turn.state == before:
            return


def _step(turn: Turn, host: Sight, rules: Rules) -> None:
    if turn.state in OVER or turn.state == "waiting":
        return
    if turn.state == "restarting":
        _restarting(turn, host, rules)
    elif host.state == "retired":
        turn.become("retired", rules.now)
    elif rules.cancelling and turn.state in ("draining", *FLAGGED):
        turn.become("cancelled", rules.now)
    elif turn.state == "draining":
        _draining(turn, host, rules)
    elif turn.state == "away":
        _away(turn, host, rules)
    elif turn.state == "returning":
        _returning(turn, host, rules)
    elif turn.state == "missing" and not host.silent:
        # Its tasks may run again by now, so work that was not seen to end needs a new drain. Other
        # hosts have taken its turn, so it is held once more only if it is unfit.
        back: State = "returning" if host.profile_fault else "restarting"
        turn.become(back if turn.worked else "waiting", rules.now)


def unreachable(name: str, host: Sight, rules: Rules) -> str:
    """Why the host cannot be handed over, however empty it seems."""
    if host.state == "lost" and not host.fenced:
        return (
            "it is lost, so it cannot be confirmed empty. "
            f"Once it is surely off, run `tw host fence {name}`"
        )
    if rules.run and host.silent:
        return (
            f"it is not answering, so it cannot run {rules.run}. "
            f"If it is gone for good, run `tw host retire {name}`"
        )
    return ""


def _draining(turn: Turn, host: Sight, rules: Rules) -> None:
    turn.remaining = host.remaining
    turn.reason = unreachable(turn.host, host, rules) or host.obstacle
    if turn.reason or host.remaining:
        return
    if rules.held:
        turn.reason = "it is empty, and is handed over once the maintenance is resumed"
    else:
        turn.worked = False
        turn.become("away", rules.now)


def _is_missing(host: Sight, due: float, rules: Rules) -> bool:
    # The health checker's verdict, unlike the time of the last heartbeat, allows for our downtime.
    return host.silent and rules.now > max(due, host.state_since) + rules.patience


def _flag_missing(turn: Turn, rules: Rules) -> None:
    advice = f"If it is gone for good, run `tw host retire {turn.host}`"
    turn.become("missing", rules.now, f"it has not come back. {advice}")


def _away(turn: Turn, host: Sight, rules: Rules) -> None:
    due = None if rules.time_away is None else turn.since + rules.time_away
    if not rules.run:
        is_up = due is not None and rules.now >= due
        turn.worked |= is_up or rules.cancelling or rules.impact == "host_loss"
    missing = due is not None and _is_missing(host, due, rules)
    if rules.impact == "host_loss" and (turn.worked or missing):
        turn.become("restarting", rules.now)
    elif turn.worked:
        turn.become("returning", rules.now)
    elif missing:
        _flag_missing(turn, rules)
    elif rules.run:
        late = ", for longer than expected" if due is not None and rules.now > due else ""
        turn.reason = f"runs {rules.run}{late}" + ("; it is not answering" if host.silent else "")
    elif due is not None:
        turn.reason = "is handed back when its duration has passed"
    elif rules.drain:
        turn.reason = f"is drained until `tw host undrain {turn.host}`"
    else:
        command = f"tw maintenance done {rules.name} --host {turn.host}"
        turn.reason = f"is ready for the work. Afterwards run `{command}`"


def _returning(turn: Turn, host: Sight, rules: Rules) -> None:
    # A drained host was never told to do anything, so the heartbeat that it has will do.
    heard = host.agentless or rules.drain or host.seen_at > turn.since
    if host.state == "expected" and rules.drain:
        turn.become("done", rules.now)
    elif host.silent or not heard:
        turn.reason = "waits for its heartbeat"
        if _is_missing(host, turn.since, rules):
            _flag_missing(turn, rules)
    elif host.profile_fault:
        turn.reason = f"its profile does not hold: {host.profile_fault}"
        if rules.now > turn.since + rules.patience:
            turn.become("failed", rules.now, turn.reason)
    else:
        turn.become("restarting", rules.now)


def _restarting(turn: Turn, host: Sight, rules: Rules) -> None:
    retiring = rules.impact == "host_loss" or host.state == "retired"
    given_up = rules.overdue and rules.now > turn.since + rules.patience
    if not host.down or given_up or rules.drain or rules.cancelling:
        turn.become("retired" if retiring else "done", rules.now)
    elif not retiring and _is_missing(host, turn.since, rules):
        _flag_missing(turn, rules)
    else:
        more = f" and {len(host.down) - 3} more" if len(host.down) > 3 else ""
        turn.reason = f"waits for {', '.join(host.down[:3])}{more} to be healthy again"


def occupying(turns: Iterable[Turn]) -> list[Turn]:
    """Those that count against `max_parallel`. A failed host is still handed over."""
    return [turn for turn in turns if turn.state in (*UNDER_WAY, "failed")]


def pinned_domain(turns: Iterable[Turn], hosts: Mapping[str, Sight]) -> str | None:
    """The domain that must be finished before another begins."""
    for turn in occupying(turns):
        if turn.state != "failed" or hosts[turn.host].down:
            return turn.domain
    return None


def choose(
    waiting: Sequence[Turn],
    begun: Sequence[Turn],
    hosts: Mapping[str, Sight],
    budgets: Mapping[str, int],
    rules: Rules,
    last_domain: str | None = None,
) -> list[Turn]:
    """The hosts to drain now. Those that are known to get stuck go after all the others."""
    if rules.drain:
        return list(waiting)
    busy = occupying(begun)
    free = [turn for turn in waiting if not hosts[turn.host].blocker]
    # Past the deadline a blocked host need not wait for the other domains.
    pool = sorted(
        waiting if rules.overdue or not free else free,
        key=lambda t: (bool(hosts[t.host].blocker), t.domain != last_domain, t.domain, t.host),
    )
    domain = pinned_domain(begun, hosts)
    down: Counter[str] = Counter()
    for turn in busy:
        down.update(hosts[turn.host].stays)
    chosen: list[Turn] = []
    for turn in pool:
        if len(busy) + len(chosen) >= rules.max_parallel:
            break
        stays = hosts[turn.host].stays
        # It would only sit there half stopped, waiting for a budget that the others have used.
        clashes = any(down[job] and down[job] + n > budgets[job] for job, n in stays.items())
        if domain in (None, turn.domain) and (rules.overdue or not clashes):
            domain = turn.domain
            down.update(stays)
            chosen.append(turn)
    return chosen


def gridlocked(
    turns: Sequence[Turn], hosts: Mapping[str, Sight], rules: Rules, progress_at: float
) -> list[Turn]:
    """Hosts that must give way: each may hold tasks down that another's tasks are waiting for."""
    busy = [turn for turn in turns if turn.state in UNDER_WAY]
    is_still = all(turn.state == "draining" and not hosts[turn.host].emptying for turn in busy)
    if rules.drain or rules.held or rules.overdue or rules.now < progress_at + rules.patience:
        return []
    holders = [turn for turn in busy if hosts[turn.host].down and turn.remaining]
    if not is_still or len(holders) < 2:
        return []
    keeper = min(holders, key=lambda turn: (turn.remaining, turn.host))
    return [turn for turn in busy if turn is not keeper]


def should_halt(failures: int, hosts_tried: int) -> bool:
    """One bad host is chance. Several, and more than a few in a hundred, point to the work."""
    return failures >= _HALT_FAILURES and failures > _HALT_SHARE * hosts_tried
