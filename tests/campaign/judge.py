"""Reads the diary and says where a promise was broken. It knows nothing that the product says."""

from dataclasses import dataclass, field

# A stop can reach its task this long after it was approved, when faults lie in its way. What
# happened within that time may not have been known at the approval.
DOUBT = 30.0


@dataclass(frozen=True)
class Promise:
    count: int
    max_unavailable: int


@dataclass
class Verdict:
    # Stops after which no more tasks were down than the budget allows, for whatever reason.
    within: int = 0
    # More were down, but a recent fault that the gate need not have known of explains it.
    excused: int = 0
    findings: list[str] = field(default_factory=list)


def judge_budget(entries, job, promise, silences=()):
    """`silences` are the (host, from, until) in which a host may have been declared lost."""
    verdict = Verdict()
    up = {}  # By pid: tasks that are ready and have not been told to stop.
    stopped = set()
    troubled_at = {}  # By slot.
    fallen_at = {}  # Slots that are down through no plan's doing, and since when.
    freed_at = {}  # Slots whose stop kept to the budget, but need not have been charged to it.
    for entry in (entry for entry in entries if entry.job == job):
        slot = entry.index
        if entry.what == "ready":
            up[entry.pid] = slot
            freed_at.pop(slot, None)
            if fallen_at.pop(slot, None):
                troubled_at[slot] = entry.at
            if len(set(up.values())) >= promise.count:
                fallen_at.clear()
                freed_at.clear()
        elif entry.what == "sick":
            troubled_at[slot] = entry.at
        elif entry.what in ("exit", "dead"):
            up.pop(entry.pid, None)
            if entry.pid not in stopped and slot not in up.values():
                fallen_at.setdefault(slot, entry.at)
        elif entry.what == "term" and entry.pid not in stopped:
            stopped.add(entry.pid)
            if up.pop(entry.pid, None) is None or slot in up.values():
                continue
            since = entry.at - DOUBT
            # The gate stops a task that it takes to be down without asking the budget.
            maybe_free = troubled_at.get(slot, since) > since or any(
                host == entry.host and began < entry.at and ended > since
                for host, began, ended in silences
            )
            unforeseen = sum(at > since for at in (fallen_at | freed_at).values())
            down = promise.count - len(set(up.values()))
            if down <= promise.max_unavailable:
                verdict.within += 1
            elif maybe_free or down - unforeseen <= promise.max_unavailable:
                verdict.excused += 1
            else:
                verdict.findings.append(
                    f"{job}: the stop of task {slot} on {entry.host} at {entry.at:.2f} left {down} "
                    f"down, and the budget is {promise.max_unavailable}"
                )
            if maybe_free:
                (freed_at if down <= promise.max_unavailable else fallen_at)[slot] = entry.at
    return verdict


def duplicates(entries):
    return [
        f"{entry.job}: task {entry.index} started on {entry.host} at {entry.at:.2f} "
        "while another process held its slot"
        for entry in entries
        if entry.what == "duplicate"
    ]
