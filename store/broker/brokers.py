"""The running brokers, and which of them hears each host.

A heartbeat writes nothing. A host's row in `beats` names its broker, and each broker renews one row
of its own, whose `heard_since` says that it has heard every one of its hosts since then. When a
host is late, the broker detaches it and writes down when it last heard it. So `SEEN_AT` is never
later than a host's last heartbeat, and is exact for a host that has fallen silent.
"""

import time
from collections.abc import Collection, Mapping

from ...schemas.errors import Unavailable
from ...schemas.messages.agent_api import BrokerAddress
from ...schemas.settings import Settings
from ...schemas.tables import fleet
from ..db import Transaction

# The payload is a route, then hosts.
WAKE_CHANNEL = "opentwine_wake"
# A broker renews its row every second, so one that is this late is dead or stalled.
_STALLED_SECONDS = 3.0

# SQL for when the host of the row `b` of `beats` is last known to have been heard.
SEEN_AT = "greatest(b.seen_at, (SELECT heard_since FROM brokers WHERE id = b.broker))"


def register(tx: Transaction, address: BrokerAddress) -> None:
    tx.insert(fleet.Broker, [address.model_dump() | {"renewed_at": tx.now}])


def renew(tx: Transaction, broker: str, renewals: int, heard_since: float) -> bool:
    """`heard_since` is by this process's monotonic clock.

    False if the row is not as the broker left it: it has expired, or the database was restored.
    """
    tx.skip_flush_to_disk()
    return bool(
        tx.execute(
            "UPDATE brokers SET renewals = renewals + 1, renewed_at = %(now)s, "
            "heard_since = %(heard)s WHERE (id, renewals) = (%(id)s, %(renewals)s)",
            now=tx.now,
            heard=heard_since + _clock_offset(tx),
            id=broker,
            renewals=renewals,
        )
    )


def _clock_offset(tx: Transaction) -> float:
    """The database's clock is read first, so a converted time can only be too early."""
    return tx.now - time.monotonic()


def hold(tx: Transaction, broker: str) -> None:
    """Keeps the broker from expiring while this transaction attaches hosts to it."""
    if not tx.value("SELECT true FROM brokers WHERE id = %(id)s FOR KEY SHARE", id=broker):
        raise Unavailable("this broker's lease has expired")


def detach(tx: Transaction, broker: str, last_heard: Mapping[str, float]) -> list[str]:
    """The times are by this process's monotonic clock. Returns the hosts that were attached."""
    if not last_heard:
        return []
    return tx.values(
        """UPDATE beats b SET broker = NULL, seen_at = greatest(b.seen_at, late.at + %(offset)s)
        FROM unnest(%(hosts)s::text[], %(times)s::float[]) late(host, at)
        WHERE b.host = ANY(%(hosts)s) AND b.host = late.host AND b.broker = %(id)s
        RETURNING b.host""",
        offset=_clock_offset(tx),
        hosts=list(last_heard),
        times=list(last_heard.values()),
        id=broker,
    )


def note_departures(tx: Transaction, left: Collection[str]) -> None:
    """Notes that hosts left these brokers. Live ones are skipped, to avoid blocking them."""
    if left:
        tx.execute(
            "UPDATE brokers SET last_left_at = %(now)s WHERE id IN (SELECT id FROM brokers "
            "WHERE id = ANY(%(ids)s) AND renewed_at < %(late)s FOR NO KEY UPDATE SKIP LOCKED)",
            now=tx.now,
            ids=list(left),
            late=tx.now - _STALLED_SECONDS,
        )


def expire(tx: Transaction, before: float, lease: float) -> None:
    """Detaches the hosts of brokers whose leases ended before then, and forgets those brokers.

    A host's silence counts from the end of its broker's lease, since nobody was listening to it.
    If another of that broker's hosts has reconnected since, it counts from then: a silent host may
    only be waiting for its turn.
    """
    for dead in tx.rows(
        "DELETE FROM brokers WHERE id IN (SELECT id FROM brokers "
        "WHERE greatest(renewed_at + %(lease)s, last_left_at) < %(before)s "
        "FOR UPDATE SKIP LOCKED) RETURNING *",
        lease=lease,
        before=before,
    ):
        tx.execute(
            "UPDATE beats SET broker = NULL, seen_at = greatest(seen_at, %(heard)s), "
            "excused_until = %(end)s WHERE broker = %(id)s",
            heard=dead.heard_since,
            end=max(dead.renewed_at + lease, dead.last_left_at),
            id=dead.id,
        )


def alive(tx: Transaction, settings: Settings) -> list[BrokerAddress]:
    """Those in servers have no `url`. Of two with one `url`, the older has been restarted."""
    return tx.select(
        BrokerAddress,
        "SELECT DISTINCT ON (coalesce(nullif(url, ''), id)) id, url, datacenter FROM brokers "
        "WHERE renewed_at > %(since)s ORDER BY coalesce(nullif(url, ''), id), renewed_at DESC",
        since=tx.now - settings.broker_lease,
    )


def advertised(tx: Transaction, settings: Settings) -> list[BrokerAddress]:
    return [each for each in alive(tx, settings) if each.url]


def of_hosts(tx: Transaction, settings: Settings, hosts: Collection[str]) -> dict[str, list[str]]:
    """Those of these hosts that a live broker hears, by broker."""
    rows = tx.tuples(
        "SELECT broker, array_agg(host) FROM beats WHERE host = ANY(%(hosts)s) GROUP BY broker",
        hosts=list(hosts),
    )
    live = {each.id for each in alive(tx, settings)}
    return {broker: names for broker, names in rows if broker in live}


def wake(tx: Transaction, hosts: Collection[str], route: str) -> None:
    """Has these hosts' agents poll their queues. Call it before each activity on a host.

    If a wake-up is lost, the activity is not picked up in time. Its retry then brings another.
    """
    tx.notify_names(WAKE_CHANNEL, route, hosts)
