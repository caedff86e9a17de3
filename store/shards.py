"""Which scheduler serves which entitlement."""

from .database import Transaction

# A shard that has not been heard from for this long gets no new entitlement.
ALIVE = 15.0


def check_in(tx: Transaction, shard: str) -> None:
    tx.upsert("shards", ["name"], [{"name": shard, "seen_at": tx.now}])
    for name in tx.values(
        "SELECT name FROM entitlements WHERE shard IS NULL ORDER BY name FOR NO KEY UPDATE SKIP LOCKED"
    ):
        tx.update("entitlements", ["name"], [{"name": name, "shard": least_loaded(tx)}])


def least_loaded(tx: Transaction) -> str | None:
    shard: str | None = tx.value(
        """SELECT s.name FROM shards s LEFT JOIN entitlements e ON e.shard = s.name
        WHERE s.seen_at > %(since)s GROUP BY s.name
        ORDER BY coalesce(sum(e.hosts_used), 0) + count(e.name), s.name LIMIT 1""",
        since=tx.now - ALIVE,
    )
    return shard


def fleet_changed_at(tx: Transaction) -> int:
    return int(tx.value("SELECT coalesce(max(changed), 0) FROM hosts"))
