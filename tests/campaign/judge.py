"""Says where a promise was broken.

It takes from the product only when each stop was approved. What ran comes from the diary.
"""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple


@dataclass(frozen=True)
class Promise:
    count: int
    max_unavailable: int


class Approval(NamedTuple):
    at: float
    job: str
    index: int
    # restart, move or stop.
    kind: str
    cause: str
    # Seconds from the start of its round until `at`, when the approval was written.
    took: float = 0


class Silence(NamedTuple):
    """A host could not reach the control plane."""

    host: str
    began: float
    ended: float
    # Its agent may have needed until then to find the control plane again.
    at_most_until: float


class Restore(NamedTuple):
    asked_at: float
    index: int
    # When its backup was asked for.
    backup_at: float


@dataclass
class Verdict:
    # Stops that left no more tasks down than the budget allows.
    within: int = 0
    # Stops of a task that was down already, or whose replacement was up.
    free: int = 0
    # Beyond the budget, unless the gate had yet to hear of something. Each has its evidence.
    doubtful: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)


def judge_budget(entries, approvals, job, promise, *, doubt, silences=()):
    """Judges each stop as of its approval. The gate must know what is `doubt` seconds old."""
    judge = _Judge(job, promise, doubt, silences)
    for each in sorted([*entries, *approvals], key=attrgetter("at")):
        if each.job == job:
            (judge.approve if isinstance(each, Approval) else judge.observe)(each)
    return judge.verdict


class _Judge:
    def __init__(self, job, promise, doubt, silences):
        self.verdict = Verdict()
        self._job, self._promise, self._doubt, self._silences = job, promise, doubt, silences
        # By pid: the processes that no stop concerns yet, and the `ready` of those that are up.
        self._wanted, self._up = {}, {}
        self._may_stop, self._sick_at = set(), {}
        # By slot: when it went down through no plan's doing.
        self._failed_at = {}
        # By slot: approvals that no SIGTERM has followed. One may be for a task yet to start.
        self._unused = Counter()
        # Slots beyond these are surge tasks.
        self._members = set(range(promise.count))

    def observe(self, entry):
        if entry.what == "start":
            self._wanted[entry.pid] = entry
        elif entry.what == "ready" and entry.pid not in self._may_stop:
            self._up[entry.pid] = entry
            self._failed_at.pop(entry.index, None)
        elif entry.what == "sick":
            self._sick_at[entry.pid] = entry.at
        elif entry.what in ("term", "exit", "dead"):
            if entry.what == "term":
                self._check_approved(entry)
            self._wanted.pop(entry.pid, None)
            if self._up.pop(entry.pid, None):
                self._failed_at[entry.index] = entry.at

    def _check_approved(self, term):
        if term.pid not in self._may_stop and not self._unused[term.index]:
            self.verdict.findings.append(
                f"{self._job}: task {term.index} was told to stop at {term.at:.2f} with no approval"
            )
        self._may_stop.add(term.pid)
        self._unused -= Counter([term.index])

    def approve(self, stop):
        """From now on the task counts as down, however late the stop reaches it."""
        slot = stop.index
        hit = [each for each in self._up.values() if each.index == slot]
        for each in [*hit, *(each for each in self._wanted.values() if each.index == slot)]:
            self._may_stop.add(each.pid)
            self._wanted.pop(each.pid, None)
            self._up.pop(each.pid, None)
        self._unused[slot] = 1 if hit else self._unused[slot] + 1
        self._failed_at.pop(slot, None)
        if self._is_replaced(stop) or not hit or self._is_silent(hit[-1].host, stop.at):
            self.verdict.free += 1
        else:
            self._charge(stop, hit[-1])

    def _is_replaced(self, stop):
        surge = sorted({each.index for each in self._up.values()} - self._members)
        if stop.index in self._members and stop.kind != "restart" and surge:
            self._members ^= {stop.index, surge[0]}
        return stop.index not in self._members and stop.kind != "restart"

    def _is_silent(self, host, now):
        return any(s.host == host and s.began + self._doubt < now < s.ended for s in self._silences)

    def _charge(self, stop, task):
        now, budget = stop.at, self._promise.max_unavailable
        up = {each.index for each in self._up.values() if not self._is_silent(each.host, now)}
        down = self._promise.count - len(up)
        if down <= budget:
            self.verdict.within += 1
            return
        said = (
            f"{self._job}: the {stop.kind} of task {stop.index} on {task.host} ({stop.cause}), "
            f"approved at {now:.2f}, left only {sorted(up)} up, and the budget is {budget}"
        )
        silent_since = {
            each.index: silence.began
            for each in self._up.values()
            for silence in self._silences
            if silence.host == each.host and silence.began < now < silence.ended
        }
        unheard = [
            f"task {slot} had failed {now - at:.2f}s before"
            for slot, at in sorted((self._failed_at | silent_since).items())
            if now - stop.took - at < self._doubt and slot not in up
        ]
        if why := self._why_taken_for_down(task, now):
            self.verdict.doubtful.append(f"{said}, but {why}")
        elif down - len(unheard) <= budget:
            took = f", in a round of {stop.took:.2f}s" if stop.took else ""
            self.verdict.doubtful.append(f"{said}, but {' and '.join(unheard)}{took}")
        else:
            self.verdict.findings.append(said)

    def _why_taken_for_down(self, task, now):
        """The gate stops a task that it takes to be down without asking the budget."""
        reasons = [("it had become ready", task.at)]
        reasons.append(("it was hit or failed a check", self._sick_at.get(task.pid, float("-inf"))))
        reasons += [
            ("its host was out of touch until", min(each.at_most_until, now))
            for each in self._silences
            if each.host == task.host and each.began + self._doubt < min(each.at_most_until, now)
        ]
        what, at = max(reasons, key=lambda reason: reason[1])
        return f"{what} {now - at:.2f}s before" if now - at < self._doubt else ""


def told(entries, what, meaning):
    """Tasks find some breaches themselves, and say so in the diary."""
    return [
        f"{entry.job}: task {entry.index} started on {entry.host} at {entry.at:.2f} {meaning}"
        for entry in entries
        if entry.what == what
    ]


def lost_volumes(entries, restores):
    """A restore explains one loss, and only that of the writes since its backup."""
    unused, findings = sorted(restores), []
    for entry in (each for each in entries if each.what == "lost"):
        since = float(entry.release)
        causes = [each for each in unused if each.index == entry.index and each.asked_at < entry.at]
        unused = [each for each in unused if each not in causes]
        if not causes or causes[-1].backup_at > since:
            findings += told([entry], "lost", f"without what it had written at {since:.2f}")
    return findings


def hosts_with_two_owners(entries, pool_of):
    living, findings = {}, []
    for entry in entries:
        if entry.what == "start":
            findings += [
                f"{entry.job} started on {entry.host} at {entry.at:.2f}, where {other.job} ran"
                for other in living.values()
                if other.host == entry.host and pool_of(other.job) != pool_of(entry.job)
            ]
            living[entry.pid] = entry
        elif entry.what in ("exit", "dead"):
            living.pop(entry.pid, None)
    return findings
