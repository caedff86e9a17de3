"""PostgreSQL as operators run it: behind PgBouncer, with a standby, with any password."""

import asyncio
from contextlib import asynccontextmanager, closing

import pytest

from opentwine.schemas.errors import BadInput, Unavailable
from opentwine.store.db import Database, migrate, notifications
from opentwine.store.db.address import connection_parameters
from support.outside import pgbouncer, replicated_postgres, sql
from support.waiting import eventually


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://h1:5432,h2:5433/db", {"host": "h1,h2", "port": "5432,5433", "dbname": "db"}),
        ("postgres://tw:a,b@[::1]:1,h2/db", {"host": "::1,h2", "port": "1,", "password": "a,b"}),
        ("postgresql://tw@/db?host=h1:1&host=h2:2", {"host": "h1,h2", "port": "1,2"}),
        ("postgresql+psycopg://tw:a/b+c%zz=@h/db", {"host": "h", "password": "a/b+c%zz="}),
        ("postgresql://t%40w:a%20b%40@h", {"user": "t@w", "password": "a b@"}),
        ("postgresql://%2Frun%2Fpg/db", {"host": "/run/pg"}),
        (
            "postgresql:///db?host=/run/pg&options=-c+a%3D1",
            {"host": "/run/pg", "options": "-c a=1"},
        ),
        ("postgresql://h/db", {"target_session_attrs": "read-write"}),
        ("postgresql://h/db?target_session_attrs=any", {"target_session_attrs": "any"}),
    ],
)
def test_a_url_is_read_as_libpq_or_release_0_1_read_it(url, expected):
    assert connection_parameters(url).items() >= expected.items()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("host=h password=hunter2", "must look like"),
        ("postgresql://tw:hunter2@h:port/db", "must look like"),
        ("postgresql://tw:hunter2@[::1/db", "must look like"),
        ("postgresql://tw:hunter2@h/db?ssl_mode=require", 'option "ssl_mode"'),
    ],
)
def test_a_wrong_url_is_refused_without_showing_its_password(url, cause):
    with pytest.raises(BadInput, match=cause) as refused:
        Database(url)
    assert "hunter2" not in str(refused.value)


@asynccontextmanager
async def listener(database):
    """Yields a function that returns once a notification has gone through the database."""
    listening, heard = notifications.Notifications(database, ["news"]), []
    listening.on("news", heard.append)

    async def hears(word):
        async def send():
            await database.call(lambda tx: tx.notify("news", [word]))
            return word in heard

        await eventually(send, ignoring=Unavailable)

    running = asyncio.create_task(listening.run())
    try:
        yield hears
    finally:
        running.cancel()


async def test_pgbouncer_in_session_mode_migrates_keeps_our_settings_and_notifies(
    postgres, claims, tmp_path
):
    postgres.ensure_database("pooled")
    port = claims.port()
    url = postgres.url("pooled").replace(f":{postgres.port}/", f":{port}/")
    with pgbouncer(tmp_path, port, postgres), closing(Database(url)) as database:
        migrate.upgrade(url)
        migrate.require_current(database)
        assert (
            database.run(lambda tx: tx.value("SHOW idle_in_transaction_session_timeout")) == "30s"
        )
        async with listener(database) as hears:
            await hears("hello")


def test_an_option_in_the_url_wins_over_ours(postgres):
    with closing(Database(f"{postgres.url()}?options=-c%20jit%3Don")) as database:
        assert database.run(lambda tx: tx.value("SHOW jit")) == "on"


async def test_a_password_with_a_space_listens_and_a_failure_to_listen_is_a_warning(
    postgres, caplog
):
    sql(postgres.url(), "CREATE ROLE spaced NOLOGIN PASSWORD 'two words+'")
    url = f"postgresql://spaced:two%20words+@127.0.0.1:{postgres.port}/postgres"
    with closing(Database(url)) as database:
        async with listener(database) as hears:
            (warning,) = await eventually(lambda: caplog.records)
            assert warning.levelname == "WARNING" and "not permitted to log in" in warning.message
            sql(postgres.url(), "ALTER ROLE spaced LOGIN")
            await hears("hello")


async def test_a_primary_that_turns_read_only_is_left_for_the_new_one(
    tmp_path, claims, monkeypatch
):
    """A switchover that ends no connection, so that only the error tells of it."""
    monkeypatch.setattr(notifications, "_PRIMARY_CHECK_PERIOD", 0.1)

    def write(tx):
        return tx.value("INSERT INTO ports VALUES (inet_server_port()) RETURNING port")

    with (
        replicated_postgres(tmp_path, claims) as (primary, standby, url),
        closing(Database(url)) as database,
    ):
        sql(primary.url(), "CREATE TABLE ports (port int)")
        async with listener(database) as hears:
            await hears("before")
            assert database.run(write) == primary.port

            sql(primary.url(), "ALTER SYSTEM SET default_transaction_read_only = on")
            sql(primary.url(), "SELECT pg_reload_conf()")
            await eventually(
                lambda: database.run(lambda tx: tx.value("SHOW transaction_read_only")) == "on"
            )
            with pytest.raises(Unavailable, match="read-only"):
                database.run(write)

            sql(standby.url(), "SELECT pg_promote()")
            assert database.run(write) == standby.port
            await hears("after")
