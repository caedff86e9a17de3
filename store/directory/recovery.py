"""What must stand still because the database may be older than the fleet."""

from collections.abc import Collection

from ...schemas.errors import Unavailable
from ..db import Transaction

# A dump keeps a row's values, but not its table's id or the transaction that wrote it.
IS_COPY = "EXISTS (SELECT FROM lineage WHERE mark != tableoid || '/' || xmin)"
_IS_PAUSED = f"(EXISTS (SELECT FROM recoveries WHERE open) OR {IS_COPY})"
_PAUSED = "the region is paused after a restore of its database; see `tw recovery status`"

# In place of a boot id: no heartbeat matches it, so the host is asked for a full one.
UNCONFIRMED = "(unconfirmed)"


def is_paused(tx: Transaction) -> bool:
    return bool(tx.value(f"SELECT {_IS_PAUSED}"))


def why_job_is_held(tx: Transaction, job: str) -> str:
    """Empty if the gate may work on it. A job waits for the jobs that it refers to as well."""
    paused, owner, strays = tx.tuples(
        f"""SELECT {_IS_PAUSED}, min(job), count(*) FROM strays WHERE job = %(job)s
            OR job IN (SELECT unnest(refers_to) FROM jobs WHERE name = %(job)s)""",
        job=job,
    )[0]
    if strays:
        tasks = "a stray task" if strays == 1 else f"{strays} stray tasks"
        return (
            f"held by {tasks} that the database has no record of; see `tw stray list`, "
            f"then `tw stray adopt {owner}` or `tw stray stop {owner}`"
        )
    return _PAUSED if paused else ""


def why_fleet_is_held(tx: Transaction) -> str:
    """Empty if a host can be trusted to be empty when the database says so."""
    unknown = tx.value(f"SELECT {_IS_PAUSED} OR EXISTS (SELECT FROM strays)")
    return "it waits until the fleet is accounted for; see `tw recovery status`" if unknown else ""


def require_known_fleet(tx: Transaction) -> None:
    if why := why_fleet_is_held(tx):
        raise Unavailable(why)


def ask_for_full_heartbeats(tx: Transaction, names: Collection[str] | None = None) -> None:
    tx.execute(
        "UPDATE beats SET boot_id = %(mark)s WHERE %(all)s OR host = ANY(%(names)s)",
        mark=UNCONFIRMED,
        all=names is None,
        names=list(names or ()),
    )


def last_began_at(tx: Transaction) -> float | None:
    at: float | None = tx.value("SELECT max(began_at) FROM recoveries")
    return at
