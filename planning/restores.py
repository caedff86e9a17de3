"""Whether hosts' reports show that the database is older than the fleet.

A host that reports a command of which the database has no record is *ahead*. Pausing the region on
that evidence protects a restored database. But a stolen host token can send the same report, so one
host is believed only if the database's own records support it.
"""

from dataclasses import dataclass

# Two hosts support each other if they are ahead within this many seconds.
AGREEMENT = 3600.0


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
