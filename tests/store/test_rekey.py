"""Changing the secret key, in a region with three databases."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from pydantic import SecretStr, ValidationError
from sqlmodel import SQLModel

from opentwine.activities import job_commands, store_moves
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict, Forbidden, Unavailable
from opentwine.schemas.messages.regions import AddPeer
from opentwine.schemas.messages.steps import StepCall
from opentwine.schemas.settings import Settings
from opentwine.schemas.tables.control import Secret
from opentwine.schemas.tables.elastic import MetricSource
from opentwine.store.directory import key_holders, metric_sources, peers, subscriptions
from opentwine.store.shard import rekey, secrets, transfer
from opentwine.web.gateway.seals import Seals
from opentwine.web.signing import SigningKeys
from support.split_region import SplitRegion, three_databases
from support.waiting import wait_until


def settings(key, old=None):
    return Settings(database_url="", secret_key=key, old_secret_key=old)


OLD, NEW, BOTH = (settings(*keys).secret_key for keys in (["old"], ["new"], ["new", "old"]))
TEAMS = {"default": "shard-1", "shop": "shard-2", "bank": "shard-3"}
TOKEN = f"twt_{'1' * 12}_{'2' * 48}"
SOURCE, HOOK = "http://tw:hunter2@127.0.0.1:9", "json://127.0.0.1:9/hook"
EVERYTHING = [*(f"{team}-{n}" for team in TEAMS for n in (1, 2, 3)), TOKEN, HOOK, SOURCE]
# Release 0.1.0 wrote this for version 1 of default/legacy, with the key `old`.
SEALED_BY_0_1 = "8jFdOHTeHWxUd/DxZNBFPz/F6436PgGeQL9bR4y4oZuQCWAyrik="


@pytest.fixture
def region(new_database, monkeypatch, tmp_path):
    with three_databases(new_database) as database:
        region = SplitRegion(database, monkeypatch, tmp_path)
        for team, shard in TEAMS.items():
            if team != "default":
                region.entitle(team, shard)
            for version in (1, 2, 3):
                set_secret(region, OLD, team, "pin", f"{team}-{version}")
        peer = AddPeer(url="http://127.0.0.1:9", token=TOKEN)
        region.run(peers.add, SYSTEM, settings("old"), "west", peer)
        region.run(subscriptions.set_destination, SYSTEM, OLD, "chat", HOOK, "JSON")
        region.run(metric_sources.add, SYSTEM, OLD, "main", SOURCE)
        yield region


def set_secret(region, key, team, name, value):
    region.run(job_commands.set_secrets, SYSTEM, key, team, {name: value})


def read(region, key, team, name, version=1):
    return region.database.of_shard(TEAMS[team]).run(secrets.read_secret, key, team, name, version)


def read_everything(region, key):
    given = region.settings.model_copy(update={"secret_key": key})
    return [
        *(read(region, key, team, "pin", version) for team in TEAMS for version in (1, 2, 3)),
        region.run(peers.access_to, given, "west").token,
        region.run(subscriptions.url_of, key, "chat"),
        region.run(metric_sources.urls, key)["main"],
    ]


def step(region, key=BOTH):
    region.run(key_holders.retire_old_key, SYSTEM, key)
    return region.run(rekey.step, SYSTEM, key)


def someone_waits_for_a_lock(region):
    return region.sql("SELECT pid FROM pg_locks WHERE NOT granted")


def test_every_sealed_column_is_rekeyed():
    tables = SQLModel.metadata.tables
    sealed = {(t, c.name) for t in tables for c in tables[t].columns if "sealed" in c.name}
    assert sealed == {(column.table.__tablename__, column.name) for column in rekey.COLUMNS}


def test_everything_stays_readable_wherever_a_rekey_stops(region, monkeypatch):
    monkeypatch.setattr(rekey, "BATCH", 2)
    legacy = Secret(entitlement="default", name="legacy", version=1, sealed=SEALED_BY_0_1)
    region.run(lambda tx: tx.insert(Secret, [legacy]))
    steps = []
    while not steps or steps[-1].more:
        # A step that dies after the region's database has committed, and before the shards' have.
        region.run(key_holders.retire_old_key, SYSTEM, BOTH)
        with pytest.raises(KeyboardInterrupt), region.database.transaction() as tx:
            rekey.step(tx, SYSTEM, BOTH)
            tx.connection.commit()
            raise KeyboardInterrupt
        assert read_everything(region, BOTH) == EVERYTHING
        steps.append(step(region))

    assert len(steps) > 2
    assert read_everything(region, NEW) == EVERYTHING
    assert read(region, NEW, "default", "legacy") == "from 0.1.0"
    with pytest.raises(Unavailable, match="is not the key"):
        read(region, OLD, "bank", "pin")
    assert (step(region).encrypted, len(region.events("key.changed"))) == (0, 1)


def test_the_new_key_is_used_only_once_every_process_has_it(region):
    region.run(key_holders.check_in, "a", "the server", BOTH)
    region.run(key_holders.check_in, "b", "the late scheduler", OLD)
    set_secret(region, BOTH, "shop", "early", "1")
    with pytest.raises(Conflict, match=r"answered: the late scheduler\."):
        step(region)
    assert read(region, OLD, "shop", "early") == "1"

    region.skip(60)
    assert step(region).encrypted == len(EVERYTHING) + 1
    set_secret(region, BOTH, "shop", "late", "2")
    assert read(region, NEW, "shop", "late") == "2"
    with pytest.raises(Unavailable, match="has been replaced"):
        set_secret(region, OLD, "shop", "stale", "3")

    step(region, settings("old", "new").secret_key)
    assert read_everything(region, OLD) == EVERYTHING


def test_a_database_that_is_down_and_a_value_that_is_lost_are_named(region, monkeypatch):
    monkeypatch.setattr(rekey, "BATCH", 2)
    for name in ("a", "b", "c"):
        set_secret(region, SecretStr("forgotten"), "shop", name, "x")
    with region.down("shard-3"):
        while (done := step(region)).more:
            pass
    assert done.unavailable == ["shard-3"]
    assert done.unreadable == [f"secret shop/{name} version 1" for name in "abc"]

    while (done := step(region)).more:
        pass
    assert done.unavailable == []
    assert read_everything(region, NEW) == EVERYTHING


def test_a_rekey_waits_for_a_value_that_is_being_written_with_the_old_key(region):
    with ThreadPoolExecutor() as pool:
        with region.database.transaction() as tx:
            job_commands.set_secrets(tx, SYSTEM, BOTH, "bank", {"racing": "value"})
            rekeying = pool.submit(step, region)
            wait_until(lambda: rekeying.done() or someone_waits_for_a_lock(region))
        assert not rekeying.result().more
    assert read(region, NEW, "bank", "racing") == "value"


def test_a_rekey_waits_for_secrets_that_are_on_their_way_to_another_database(region, monkeypatch):
    region.move("shop", "shard-3")
    region.forget_signals("shard-migration")
    call, copied, real_copy = StepCall(kind=None, key="shop"), threading.Event(), transfer.copy

    def slow_copy(*arguments):
        real_copy(*arguments)
        copied.set()
        wait_until(lambda: rekeying.done() or someone_waits_for_a_lock(region))

    monkeypatch.setattr(transfer, "copy", slow_copy)
    region.run_step(store_moves.freeze_jobs, call)
    with ThreadPoolExecutor() as pool:
        rekeying = pool.submit(lambda: copied.wait(60) and step(region))
        region.run_step(store_moves.copy_to_new_database, call)
        assert not rekeying.result().more
    target = region.database.of_shard("shard-3")
    assert target.run(secrets.read_secret, NEW, "shop", "pin", 3) == "shop-3"


def test_a_sources_password_is_encrypted_once_there_is_a_key(database):
    def stored():
        return database.run(
            lambda tx: tx.value("SELECT string_agg(m::text, '') FROM metric_sources m")
        )

    urls = {"old": SOURCE, "open": "http://127.0.0.1:9/a@b"}
    rows = [{"name": name, "url": url} for name, url in urls.items()]
    database.run(lambda tx: tx.insert(MetricSource, rows))
    assert database.run(metric_sources.urls, None) == urls

    for _ in range(2):
        database.run(metric_sources.encrypt_passwords, OLD)
    assert "hunter2" not in stored()
    assert database.run(metric_sources.urls, OLD) == urls
    for key in (None, NEW):
        assert database.run(metric_sources.urls, key) == urls | {"old": None}

    database.run(metric_sources.add, SYSTEM, OLD, "new", SOURCE)
    database.run(metric_sources.add, SYSTEM, OLD, "old", "http://127.0.0.1:8")
    assert "hunter2" not in stored()
    assert database.run(metric_sources.urls, OLD) == urls | {
        "new": SOURCE,
        "old": "http://127.0.0.1:8",
    }


def test_task_tokens_pass_between_servers_at_each_stage():
    switched = SigningKeys(BOTH)
    switched.use(NEW)
    stages = [
        Seals(keys) for keys in (SigningKeys(OLD), SigningKeys(BOTH), switched, SigningKeys(NEW))
    ]
    for one, other in pairwise(stages):
        assert one.unseal(other.seal(b"t", "task"), "task") == b"t"
        assert other.unseal(one.seal(b"t", "task"), "task") == b"t"
    with pytest.raises(Forbidden):
        stages[-1].unseal(stages[0].seal(b"t", "task"), "task")


@pytest.mark.parametrize("key", [None, "old"])
def test_an_old_key_needs_a_new_one(key):
    with pytest.raises(ValidationError, match="needs a new, different key"):
        settings(key, "old")
