"""Which of a pool's hosts to give its profile next, and what each step of that switch does.

Invariants: a task starts only on a host that is `ready`. A host is ready only once its pool's
profile has been verified there, and it is never switched under a running task.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..schemas import names
from ..schemas.messages.host_steps import ProfileOutcome
from . import drains
from .gate.state import JobState, generation_after
from .ownership import UNVERIFIED, Ownership, PoolProfile
from .records import DrainRequest, Host

# The owner of the drain requests that quarantine hosts.
QUARANTINE = "profile/set_aside"
BATCH = 25
FAILURES_THAT_HALT = 3
# Each unanswered call takes at least five seconds.
MOST_SILENCES = 12
POLL = 10.0
# An agent gives a reboot 15 minutes, and a switch that fails may need two.
_REBOOT_TIMEOUT = 1900.0
_MOST_BATCHES = 20


@dataclass(frozen=True, slots=True)
class Setup:
    """The latest `ApplyProfile` for a host."""

    host: str
    generation: int = 0
    profile: str | None = None
    version: int = 0
    clear: bool = False
    # asked, verified, failed or void.
    state: str = "void"
    detail: str = ""
    # Calls that went unanswered while the host was sending heartbeats.
    silences: int = 0
    # The host may have a profile's kernel arguments, so its next switch may reboot it.
    has_kernel_args: bool = False
    # Until then, missing heartbeats are put down to that reboot.
    quiet_until: float = 0
    private: bool = False


@dataclass(frozen=True)
class Failures:
    # Host to reason, the latest last.
    hosts: Mapping[str, str] = field(default_factory=dict)
    # Why the profile is tried on no further host. Empty if it is.
    halted: str = ""


@dataclass(frozen=True)
class Candidate:
    """A host, and what the pool whose profile it should have asks of it."""

    host: Host
    ownership: Ownership
    setup: Setup
    target: PoolProfile
    failures: Failures = Failures()

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def needs_clearing(self) -> bool:
        """Whether another pool's files must be removed from the host first."""
        pool = self.ownership.pool
        return pool is not None and self.ownership.last_user not in (None, pool)

    @property
    def is_set_up(self) -> bool:
        return self.ownership.has(self.target) and (self.ownership.ready or not self.needs_clearing)

    @property
    def cannot_switch(self) -> bool:
        halted = bool(self.failures.halted) and self.setup.state != "asked"
        return halted or self.name in self.failures.hosts

    @property
    def is_urgent(self) -> bool:
        """Tasks wait for it, or its switch has begun."""
        return self.setup.state == "asked" or not self.ownership.ready

    @property
    def is_in_use(self) -> bool:
        return self.ownership.ready and self.host.tenants > 0


def owner_of(pool: str) -> str:
    return f"{names.PROFILE_ROLLOUT}/{pool}"


@dataclass
class Choice:
    batches: list[list[str]] = field(default_factory=list)
    make_ready: list[str] = field(default_factory=list)
    # The pool's drain request for each of these hosts. None ends it.
    requests: dict[str, DrainRequest | None] = field(default_factory=dict)
    # When to choose again. None: no host is left.
    again: float | None = None


def choose(
    pool: str,
    candidates: Iterable[Candidate],
    jobs: Mapping[str, Sequence[JobState]],
    *,
    room: int,
    keep: float,
    now: float,
) -> Choice:
    """Chooses among hosts that are in no switch. `jobs` has those with volumes on each host.

    `room` is how many more hosts may be taken out of use. A host that nobody uses keeps its
    profile for `keep` seconds, in case that is wanted again.
    """
    choice, owner = Choice(), owner_of(pool)
    urgent, queued, waits = [], [], []
    for each in candidates:
        request, ownership = each.host.drain_of(owner), each.ownership
        wanted: DrainRequest | None = None
        unused_until = (ownership.idle_since or 0) + keep if ownership.pool is None else 0
        if ownership.profile_pool != pool or each.host.lost:
            pass
        elif each.is_set_up or ownership.kind == "inventory":
            choice.make_ready += [] if each.is_set_up and ownership.ready else [each.name]
        elif each.cannot_switch:
            # An operator may reset a failure by ending its quarantine.
            waits.append(POLL)
            if not ownership.ready and each.host.tenants:
                # Cordon it, so that the tasks which wait for it are placed elsewhere.
                note = f"cannot be given {each.target.title}"
                wanted = replace(request or _request(owner, now), phase="closed", note=note)
        elif each.host.has_strays:
            waits.append(POLL)
        elif each.is_urgent or (request and request.is_active):
            urgent.append(each)
            wanted = request if request and request.is_active else None
        elif unused_until > now:
            waits.append(unused_until - now)
        else:
            waits.append(POLL)
            wanted = request if request and request.phase == "notice" and each.is_in_use else None
            trial = wanted or _request(owner, now)
            if refusal := drains.why_not_begin(each.name, trial, jobs.get(each.name, ()), now):
                wanted = replace(trial, note=refusal)
            elif each.host.state == "healthy" and not _has_other_drain(each.host, owner):
                queued.append(each)
        if wanted != request:
            choice.requests[each.name] = wanted
    # Empty hosts go first. They test the profile at no risk, and then take the tasks that move.
    queued.sort(key=lambda each: (each.host.tenants, each.name))
    chosen = urgent + queued[: max(0, room - sum(map(takes_room, urgent)))]
    # A host that must be drained goes alone, so that it holds up no other.
    choice.batches = [[each.name] for each in chosen if each.is_in_use]
    empty = [each.name for each in chosen if not each.is_in_use]
    choice.batches += [empty[at : at + BATCH] for at in range(0, len(empty), BATCH)]
    choice.batches, choice.again = choice.batches[:_MOST_BATCHES], min(waits, default=None)
    return choice


def _request(owner: str, now: float) -> DrainRequest:
    return DrainRequest(
        0, "profile", phase="notice", owner=owner, starts_at=now, stops_allowed=False
    )


def _has_other_drain(host: Host, owner: str) -> bool:
    return any(each.owner != owner and each.phase != "notice" for each in host.drains)


def takes_room(each: Candidate) -> bool:
    """Whether the host counts against `room`. One that is new to the pool does not."""
    drained = each.host.drain_of(owner_of(each.ownership.profile_pool))
    return not each.host.lost and (each.ownership.ready or bool(drained) or not each.host.tenants)


def batch_size(pool: str, pool_hosts: int) -> int:
    """How many hosts are taken out of use at once for a changed profile."""
    return BATCH if pool == names.FREE_POOL else max(1, min(pool_hosts // 10, BATCH))


def stays_in_switch(each: Candidate, pool: str) -> bool:
    """`pool` chose the host. Since then it may have been set up, lost or given to another pool."""
    is_wanted = each.is_urgent or each.ownership.profile_pool == pool
    must_wait = each.host.lost or each.host.has_strays
    return is_wanted and not (each.is_set_up or each.cannot_switch or must_wait)


def drain(
    each: Candidate, workflow: str, jobs: Sequence[JobState], now: float, *, others_wait: bool
) -> DrainRequest:
    """The drain request for a host that is in use. It is not active if the drain was given up."""
    owner = owner_of(each.ownership.profile_pool)
    request = replace(each.host.drain_of(owner) or _request(owner, now), workflow=workflow)
    if not request.is_active:
        return drains.begin(request, now)
    return drains.check(each.name, request, jobs, now, others_wait=others_wait)


def is_empty(each: Candidate, jobs: Sequence[JobState]) -> bool:
    if not each.is_in_use:
        return True
    request = each.host.drain_of(owner_of(each.ownership.profile_pool))
    if request is None or not request.is_active:
        return False
    return not drains.obstacles(each.host, request, jobs, system_tasks=False)


def why_not_yet(each: Candidate, jobs: Sequence[JobState]) -> str:
    """Why an empty host cannot be asked to apply the profile at this moment."""
    if each.host.state != "healthy":
        return "it is not answering"
    if any(request.phase == "handed_over" for request in each.host.drains):
        return "it is in maintenance"
    pool = each.ownership.profile_pool
    for job in jobs:
        belongs = job.spec.placement.whole_fleet or job.pools[job.job.entitlement] == pool
        placed = (p for p in job.placements.values() if p.host == each.name and p.shape)
        runs_for_another_pool = not belongs and any(not p.tenant for p in placed)
        if runs_for_another_pool or any(cleanup.host == each.name for cleanup in job.cleanups):
            return "its earlier tasks are being cleaned up"
    return ""


def request(each: Candidate, now: float, *, kernel_args: bool) -> tuple[Setup, Ownership]:
    """Returns the host's records for a new request, or unchanged if the open one still applies."""
    setup, target = each.setup, each.target
    wanted = ("asked", target.profile, target.version, each.needs_clearing)
    if (setup.state, setup.profile, setup.version, setup.clear) == wanted:
        return setup, each.ownership
    reboots = setup.has_kernel_args or kernel_args
    setup = Setup(
        each.name,
        generation_after(setup.generation, now),
        target.profile,
        target.version,
        each.needs_clearing,
        "asked",
        has_kernel_args=reboots,
        quiet_until=now + _REBOOT_TIMEOUT if reboots else 0,
        private=setup.private,
    )
    unused = each.ownership.pool is None
    return setup, replace(each.ownership, profile_version=UNVERIFIED, ready=unused)


def after_reply(setup: Setup, outcome: ProfileOutcome) -> Setup:
    # PostgreSQL's text cannot hold every character that an agent may send.
    detail = "".join(filter(str.isprintable, " ".join(outcome.detail.split())))
    if outcome.state == "working":
        return replace(setup, detail=detail, silences=0)
    return replace(
        setup, state=outcome.state, detail=detail, private=outcome.private, quiet_until=0
    )


def after_silence(setup: Setup, host: Host, why: str) -> Setup:
    """A host that is down or cut off is left to the health check."""
    if host.silent:
        return setup
    return replace(setup, detail=f"its agent {why}", silences=setup.silences + 1)


def after_success(each: Candidate) -> Ownership:
    setup = each.setup
    ownership = replace(each.ownership, profile=setup.profile, profile_version=setup.version)
    if setup.clear:
        ownership.last_user = None
    is_set_up = replace(each, ownership=ownership).is_set_up
    return made_ready(each.target, ownership) if is_set_up else ownership


def setup_after_success(each: Candidate, *, kernel_args: bool) -> Setup:
    """A host has no kernel arguments once it has verified a current profile that has none."""
    is_current = each.setup.version == each.target.version
    return (
        replace(each.setup, has_kernel_args=False) if is_current and not kernel_args else each.setup
    )


def made_ready(target: PoolProfile, ownership: Ownership) -> Ownership:
    user = ownership.last_user if ownership.ready else ownership.pool
    return replace(
        ownership,
        profile=target.profile,
        profile_version=target.version,
        huge_pages=target.huge_pages,
        ready=True,
        last_user=user,
    )


def after_failure(each: Candidate) -> Ownership:
    """The host has gone back to its earlier values, so the tasks that were stopped start again."""
    ownership = each.ownership
    request = each.host.drain_of(owner_of(ownership.profile_pool))
    was_drained = request is not None and request.is_active and each.host.tenants > 0
    return replace(
        ownership, ready=ownership.ready or (was_drained and ownership.last_user == ownership.pool)
    )


def halts(failed: int, verified: int) -> bool:
    """Whether so many hosts have failed that the profile itself is probably at fault."""
    return failed >= FAILURES_THAT_HALT and failed * 4 >= verified


def why_halted(profile: str | None, failures: Mapping[str, str], one_halted: bool) -> str:
    if len(failures) < FAILURES_THAT_HALT or not one_halted:
        return ""
    host = next(reversed(list(failures)))
    return (
        f"profile {profile} is halted after failing on {len(failures)} hosts ({host}: "
        f"{failures[host]}). Correct it, or run `tw profile retry {profile}`"
    )


@dataclass(frozen=True)
class Record:
    """How a profile has fared, and how many hosts are quarantined for any profile."""

    # Its current version. None if there is no such profile.
    version: int | None
    failures: Failures
    verified: int
    quarantined: int
    # They need be counted only up to `hosts_needed_to_quarantine`.
    healthy_hosts: int


@dataclass(frozen=True)
class Failure:
    quarantine: DrainRequest | None
    halts: bool


def hosts_needed_to_quarantine(count: int) -> int:
    """At most about a third of the fleet is quarantined, whatever fails."""
    return 3 * count - 1


def describe_switch(setup: Setup) -> str:
    return f"profile {setup.profile}" if setup.profile else "restoring its own settings"


def judge_failure(setup: Setup, record: Record, now: float) -> Failure | None:
    """None if the profile has been changed since, so that the failure does not count."""
    profile, earlier = setup.profile, record.failures
    if profile and setup.version != record.version:
        return None
    has_room = record.healthy_hosts >= hosts_needed_to_quarantine(record.quarantined + 1)
    quarantine = None
    # A host that cannot even restore its own settings is of no use to anyone.
    if profile is None or (has_room and not earlier.halted):
        note = f"set aside, as {describe_switch(setup)} failed: {setup.detail}"
        quarantine = DrainRequest(
            0, "profile", phase="closed", owner=QUARANTINE, starts_at=now, note=note
        )
    failed = len({*earlier.hosts, setup.host})
    return Failure(quarantine, halts=profile is not None and halts(failed, record.verified))
