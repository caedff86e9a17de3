"""Says what is blocked because the database may have been restored from a backup."""

from collections.abc import Collection

from ...schemas.errors import Unavailable
from ..db import Transaction

# A dump keeps a row's values, but not its table's id or the transaction that wrote it.
IS_COPY = "EXISTS (SELECT FROM lineage WHERE mark != tableoid || '/' || xmin)"
_IS_PAUSED = f"(EXISTS (SELECT FROM recoveries WHERE open) OR {IS_COPY})"
_PAUSED = "the region is paused after a restore of its database; see `tw recovery status`"

# The payload is the id of a broker that it is not meant for, then hosts. No host means all.
CHECK_IN_CHANNEL = "opentwine_check_in"
# In place of a boot id, until the host has sent a full heartbeat.
UNCONFIRMED = "(unconfirmed)"


def is_paused(tx: Transaction) -> bool:
    return bool(tx.value(f"SELECT {_IS_PAUSED}"))


def why_job_is_blocked(tx: Transaction, job: str) -> str:
    """Empty if the gate may run.

    A stray found after a restore blocks its job and the jobs that refer to it. Any other stray is
    known only from one host's report, so it blocks its job only if the job has run on that host,
    or has never run.
    """
    paused, owner, strays = tx.tuples(
        f"""SELECT {_IS_PAUSED}, min(job), count(*) FROM strays s
        WHERE job = %(job)s AND (after_restore
                OR NOT EXISTS (SELECT FROM attempts WHERE job = s.job)
                OR EXISTS (SELECT FROM attempts WHERE (job, host) = (s.job, s.host)))
            OR (after_restore
                AND job IN (SELECT unnest(refers_to) FROM jobs WHERE name = %(job)s))""",
        job=job,
    )[0]
    if strays:
        tasks = "a stray task" if strays == 1 else f"{strays} stray tasks"
        return (
            f"held by {tasks} that the database has no record of; see `tw stray list`, "
            f"then `tw stray adopt {owner}` or `tw stray stop {owner}`"
        )
    return _PAUSED if paused else ""


def why_fleet_is_blocked(tx: Transaction) -> str:
    """Empty unless the region is paused. A stray blocks only the work on its own host."""
    why = "it waits until the fleet is accounted for; see `tw recovery status`"
    return why if is_paused(tx.region) else ""


def require_known_fleet(tx: Transaction) -> None:
    if why := why_fleet_is_blocked(tx):
        raise Unavailable(why)


def ask_for_full_heartbeats(tx: Transaction, names: Collection[str] | None = None) -> None:
    tx.execute(
        "UPDATE beats SET boot_id = %(mark)s WHERE %(all)s OR host = ANY(%(names)s)",
        mark=UNCONFIRMED,
        all=names is None,
        names=list(names or ()),
    )
    tell_brokers(tx, names)


def tell_brokers(tx: Transaction, hosts: Collection[str] | None, but: str = "-") -> None:
    """Has the brokers ask these hosts, or all, for a full heartbeat."""
    if hosts is None:
        tx.notify(CHECK_IN_CHANNEL, [but])
    else:
        tx.notify_names(CHECK_IN_CHANNEL, but, hosts)


def last_began_at(tx: Transaction) -> float | None:
    at: float | None = tx.region.value("SELECT max(began_at) FROM recoveries")
    return at
