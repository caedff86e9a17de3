"""Says what is blocked because the database may have been restored from a backup."""

from collections.abc import Collection

from ...planning.records import Job
from ...planning.restores import Stray
from ...schemas.errors import Unavailable
from ..db import Transaction

# A dump keeps a row's values, but not its table's id or the transaction that wrote it.
IS_COPY = "EXISTS (SELECT FROM lineage WHERE mark != tableoid || '/' || xmin)"
_IS_PAUSED = f"(EXISTS (SELECT FROM recoveries WHERE open) OR {IS_COPY})"


# The payload is the id of a broker that it is not meant for, then hosts. No host means all.
CHECK_IN_CHANNEL = "opentwine_check_in"
# In place of a boot id, until the host has sent a full heartbeat.
UNCONFIRMED = "(unconfirmed)"


def is_paused(tx: Transaction) -> bool:
    return bool(tx.value(f"SELECT {_IS_PAUSED}"))


def strays_concerning(tx: Transaction, job: Job) -> tuple[list[Stray], bool]:
    """Those of the job and of the jobs that it refers to, and whether the region is paused."""
    # Every round of the gate needs both, so they are read in one query.
    strays, paused = tx.tuples(
        f"""SELECT json_agg(json_build_array(job, after_restore,
                EXISTS (SELECT FROM attempts WHERE job = s.job),
                EXISTS (SELECT FROM attempts WHERE (job, host) = (s.job, s.host)))), {_IS_PAUSED}
        FROM strays s WHERE job = ANY(%(jobs)s)""",
        jobs=[job.name, *job.refers_to],
    )[0]
    return [Stray(*each) for each in strays or ()], paused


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
