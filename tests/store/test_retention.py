"""What is deleted when it is old, and what never is."""

from opentwine.schemas.settings import Settings
from opentwine.store.db import retention
from opentwine.store.views.loans import host_hours
from support.tables import table_named

SETTINGS = Settings(database_url="", keep_events="10d", keep_history="2d")
DAY = 86_400


def test_only_old_records_that_nothing_needs_are_deleted(database):
    with database.transaction() as tx:
        old, recent = tx.now - 3 * DAY, tx.now - DAY
        tx.insert(table_named("events"), [{"kind": "ancient", "at": 1}, {"kind": "old", "at": old}])
        tx.insert(table_named("tasks"), [{"job": "j", "index": 0, "generation": 4}])
        attempts = [
            (1, "exited", old),
            (2, "running", old),
            (3, "exited", recent),
            (4, "exited", old),
        ]
        for generation, state, at in attempts:
            slot = {"job": "j", "index": 0, "host": "h", "created_at": old}
            tx.insert(
                table_named("attempts"),
                [slot | {"generation": generation, "state": state, "changed_at": at}],
            )
        for name, at in (("old", old), ("recent", recent)):
            tx.insert(
                table_named("submissions"),
                [{"request_id": name, "workflow_id": "", "created_at": at}],
            )
            for phase in ("ended", "draining"):
                hold = {"host": "h", "cause": "x", "starts_at": old, "ends_at": at, "phase": phase}
                tx.insert(table_named("drain_requests"), [hold | {"owner": f"{name} {phase}"}])
        tx.insert(
            table_named("shards"), [{"name": name, "seen_at": old} for name in ("empty", "in-use")]
        )
        tx.execute("UPDATE entitlements SET shard = 'in-use'")
        tx.insert(
            table_named("global_rollouts"), [{"job": "j", "entitlement": "e", "ended_at": old}] * 2
        )

    assert database.run(retention.prune, SETTINGS) is False

    def left(column, table):
        return database.run(lambda tx: tx.values(f"SELECT {column} FROM {table} ORDER BY 1"))

    assert left("kind", "events") == ["old"]
    assert left("generation", "attempts") == [2, 3, 4]
    assert left("request_id", "submissions") == ["recent"]
    assert left("owner", "drain_requests") == ["old draining", "recent draining", "recent ended"]
    assert left("name", "shards") == ["in-use"]
    assert left("id", "global_rollouts") == [2]


def test_a_backlog_is_deleted_in_batches(database):
    backlog = [{"kind": "x", "at": 1}] * (retention.BATCH + 1)
    database.run(lambda tx: tx.insert(table_named("events"), backlog))
    assert [database.run(retention.prune, SETTINGS) for _ in range(2)] == [True, False]
    assert database.run(lambda tx: tx.value("SELECT count(*) FROM events")) == 0


def test_old_loans_go_and_their_hours_stay(database):
    def hours(tx):
        return [round(host_hours(tx, "a").lent), round(host_hours(tx, "b").borrowed)]

    with database.transaction() as tx:
        tx.insert(table_named("host_time"), [{"entitlement": "a"}, {"entitlement": "b"}])
        for lender, days_ago in (("a", 30), ("a", 20), (None, 20), ("a", 1)):
            ended = tx.now - days_ago * DAY
            loan = {"host": "h", "lender": lender, "borrower": "b", "ended_at": ended}
            tx.insert(table_named("loans"), [loan | {"started_at": ended - 3600}])
        assert hours(tx) == [3, 4]
    database.run(retention.prune, SETTINGS)
    assert database.run(hours) == [3, 4]
    assert database.run(lambda tx: tx.value("SELECT count(*) FROM loans")) == 1
