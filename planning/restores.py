"""Whether hosts' reports show that the database is older than the fleet, and what that blocks.

A host that reports a command of which the database has no record is *ahead*. Pausing the region on
that evidence protects a restored database. But a stolen host token can send the same report, so one
host is believed only if the database's own records support it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

# Two hosts support each other if they are ahead within this many seconds.
AGREEMENT = 3600.0
_PAUSED = "the region is paused after a restore of its database; see `tw recovery status`"


@dataclass(frozen=True)
class Claim:
    host: str
    job: str
    # When the command was given, by its generation.
    given_at: float
    # When the host last checked in, as far as the database knows.
    seen_at: float | None


def is_believed(claim: Claim, *, hosts_ahead: int, listening_since: float, is_empty: bool) -> bool:
    """`listening_since` is when the last outage ended. An empty database has given no command.

    To a restored database, the time since its backup looks like an outage. So a true claim comes
    with the host's first check-in after an outage, and is about a command from before its end.
    """
    lost_in_outage = claim.seen_at is not None and claim.seen_at < claim.given_at < listening_since
    return hosts_ahead > 1 or lost_in_outage or is_empty


@dataclass(frozen=True)
class Stray:
    """A running attempt that the database has no record of."""

    job: str
    after_restore: bool
    # Whether the job has had an attempt anywhere, and on the stray's host.
    job_has_run: bool
    job_has_run_there: bool


def why_job_is_blocked(job: str, strays: Iterable[Stray], *, is_paused: bool) -> str:
    """Empty if the gate may run. `strays` are those of the job and of the jobs that it refers to.

    A stray found after a restore blocks all of these jobs. Any other is known only from one host's
    report, so it blocks just its own job, and only if that has run on the host or has never run.
    """
    blocking = [
        each.job
        for each in strays
        if each.after_restore
        or (each.job == job and (each.job_has_run_there or not each.job_has_run))
    ]
    if blocking:
        tasks = "a stray task" if len(blocking) == 1 else f"{len(blocking)} stray tasks"
        return (
            f"held by {tasks} that the database has no record of; see `tw stray list`, "
            f"then `tw stray adopt {min(blocking)}` or `tw stray stop {min(blocking)}`"
        )
    return _PAUSED if is_paused else ""
