"""The settings of shards' own stores, and migrating their databases."""

import json
import subprocess
from contextlib import closing

import pytest

from opentwine.schemas.errors import BadInput, Unavailable
from opentwine.schemas.settings import Settings
from opentwine.store.db import Database, migrate
from opentwine.workers.settings import read_settings
from support.stack import TW, clean_environment


def test_a_shard_inherits_each_temporal_setting_that_it_leaves_out():
    own = {"b": {"server": "t2:7233", "api_key": None}, "c": {"namespace": "c"}}
    settings = Settings(database_url="", temporal_api_key="key", shard_temporals=own)
    a, b, c = map(settings.for_shard, "abc")
    assert a == settings
    assert (b.temporal_server, b.temporal_namespace) == ("t2:7233", "default")
    assert (c.temporal_server, c.temporal_namespace) == (settings.temporal_server, "c")
    assert (b.temporal_api_key, c.temporal_api_key.get_secret_value()) == (None, "key")


def test_shards_with_the_same_server_and_namespace_have_one_temporal():
    own = {"c": {"namespace": "x"}, "b": {"namespace": "x"}, "d": {"namespace": "default"}}
    settings = Settings(database_url="", shard_temporals=own)
    assert [settings.temporal_of(shard) for shard in "abcd"] == ["", "b", "b", ""]
    assert [settings.route(shard) for shard in "ac"] == ["default@", "default@b"]
    assert Settings(database_url="").route("a") == "default"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("TW_SHARD_DATABASES", "shard-2=postgresql://db2/tw", "TW_SHARD_DATABASES is not JSON"),
        ("TW_SHARD_TEMPORALS", "{shard-2: {}}", "TW_SHARD_TEMPORALS is not JSON"),
        ("TW_SHARD_TEMPORALS", '{"b": {"address": "x"}}', "TW_SHARD_TEMPORALS: b: address: Extra"),
        ("TW_SHARD_TEMPORALS", '{"b": {"server": ""}}', "TW_SHARD_TEMPORALS: b: server: "),
    ],
)
def test_a_mistake_in_the_json_is_named(monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=cause):
        read_settings(database_url="")


def test_a_shards_database_is_down_until_it_is_migrated_which_a_dead_one_does_not_prevent(
    postgres, database_url, claims
):
    postgres.ensure_database("new_shard")
    dead = f"postgresql://tw@127.0.0.1:{claims.port()}/tw"
    shards = {"dead": dead, "new": postgres.url("new_shard")}
    with closing(Database(database_url, shards=shards)) as database:
        new = database.of_shard("new")
        migrate.check_when_reached(new)
        with pytest.raises(Unavailable, match=r"database of new .* run `tw migrate`"):
            new.run(lambda tx: tx.now)

        env = {"TW_DATABASE_URL": database_url, "TW_SHARD_DATABASES": json.dumps(shards)}
        done = subprocess.run(
            [TW, "migrate"], env=clean_environment() | env, capture_output=True, text=True
        )
        assert done.returncode == 1 and "the database of dead is unavailable" in done.stderr
        assert new.run(lambda tx: tx.value("SELECT count(*) FROM jobs")) == 0
