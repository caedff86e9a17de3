"""A shard's PostgreSQL is frozen with SIGSTOP, so that it neither answers nor refuses."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Event

import psutil
import pytest

from opentwine.activities import heartbeats
from opentwine.schemas.errors import Unavailable
from opentwine.schemas.messages.agent_api import Heartbeat
from opentwine.store.db import Database, hangs, migrate
from support import freezing
from support.split_region import SplitRegion
from support.waiting import wait_until


@pytest.fixture(scope="module")
def server(new_postgres):
    with new_postgres() as made:
        migrate.upgrade(made.url(), "shard-2")
        yield made


@pytest.fixture
def database(server, database_url, monkeypatch):
    monkeypatch.setattr(hangs, "_SLOW_STATEMENT", 0.2)
    with closing(Database(database_url, shards={"shard-2": server.url()})) as opened:
        yield opened


def frozen(server):
    pid = int((server.folder / "data/postmaster.pid").read_text().split()[0])
    return freezing.frozen(psutil.Process(pid), with_children=True)


def answers(store):
    with suppress(Unavailable):
        return store.run(lambda tx: tx.value("SELECT true"))
    return False


def test_reports_for_other_shards_are_written_and_no_transaction_stays_stuck(
    server, database, monkeypatch, tmp_path
):
    region, own = SplitRegion(database, monkeypatch, tmp_path), database.stores["shard-2"]
    region.check_books = region.exchange  # The check reads a third database.
    region.add_hosts(2)
    region.entitle("shop", "shard-2")
    region.apply("web", entitlement="shop")
    region.apply("db")
    beats = []
    for job in ("web", "db"):
        (task,) = region.status(job).tasks
        crash = {"job": job, "index": 0, "generation": task.generation, "state": "backoff"}
        attempts = [crash | {"serial": 999}]
        beats.append(Heartbeat(host=task.host, agent_id=task.host, boot_id="1", attempts=attempts))

    has_begun, is_frozen = Event(), Event()

    def under_way(tx):
        tx.at("shard-2").value("SELECT 1")
        has_begun.set()
        is_frozen.wait()
        tx.at("shard-2").value("SELECT 2")

    with ThreadPoolExecutor() as threads:
        stuck = threads.submit(database.run, under_way)
        has_begun.wait(60)
        assert answers(own)  # This leaves an idle connection in the pool.
        with frozen(server):
            is_frozen.set()
            assert threads.submit(database.run, heartbeats.record_reports, beats).result(60)
            assert region.status("db").tasks[0].state == "restarting"
            assert isinstance(stuck.exception(60), Unavailable)
            # From now on nothing waits for it, since no connection to it is tried.
            with monkeypatch.context() as patch:
                patch.setattr(own, "engine", None)
                patch.setattr(own, "_down_until", 0)
                assert database.run(heartbeats.record_reports, beats)
    wait_until(lambda: answers(own))


def test_a_slow_statement_is_not_taken_for_a_hang(database):
    assert database.stores["shard-2"].run(lambda tx: tx.value("SELECT true FROM pg_sleep(0.8)"))
