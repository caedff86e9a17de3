"""Settings that are refused, the settings' manual, and the example alerts."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from opentwine.schemas.errors import BadInput
from opentwine.schemas.settings import Settings
from opentwine.store.db import Database
from opentwine.workers import server
from opentwine.workers.dev.environments import control_plane_environment
from opentwine.workers.settings import read_settings
from support.certificates import self_signed

ROOT = Path(__file__).parents[2]


def check(**settings):
    given = Settings(database_url="", **settings)
    server.check_tls(given, given.listen, given.gateway_listen)


@pytest.mark.parametrize("address", ["0.0.0.0:7700", ":7700", "[::]:7700", "tw.example.com:7700"])
@pytest.mark.parametrize("listener", ["listen", "gateway_listen"])
def test_beyond_loopback_a_server_needs_tls_or_to_be_told(listener, address, tmp_path):
    with pytest.raises(BadInput, match="TW_ALLOW_PLAINTEXT"):
        check(**{listener: address})
    certificate, key = self_signed(tmp_path, "tw")
    check(**{listener: address}, tls_cert=certificate, tls_key=key)
    check(**{listener: address}, allow_plaintext=True)


def test_unusable_tls_files_are_named(tmp_path):
    (certificate, _), (_, other_key) = self_signed(tmp_path, "a"), self_signed(tmp_path, "b")
    for key, cause in [
        (None, "set both"),
        (tmp_path / "absent.key", "cannot read .*absent.key"),
        (other_key, "not a PEM certificate and its"),
    ]:
        with pytest.raises(BadInput, match=cause):
            check(tls_cert=certificate, tls_key=key)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("TW_BRAKE_SHARE", "40", "TW_BRAKE_SHARE: .*less than or equal to 1"),
        ("TW_DATABASE_CONNECTIONS", "0", "TW_DATABASE_CONNECTIONS: .*greater than"),
        ("TW_HEARTBEAT_INTERVAL", "0", "TW_HEARTBEAT_INTERVAL: .*greater than 0"),
        ("TW_HEARTBEAT_INTERVAL", "30s", "^TW_SUSPECT_AFTER must be at least twice"),
        ("TW_LOST_AFTER", "60", "TW_LOST_AFTER: 60 has no unit"),
    ],
)
def test_a_setting_out_of_range_is_named(monkeypatch, name, value, cause):
    monkeypatch.setenv("TW_DATABASE_URL", "postgresql://tw@127.0.0.1/tw")
    monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=cause):
        read_settings()


def test_a_dev_stack_judges_a_setting_beside_its_own_defaults(monkeypatch):
    monkeypatch.setenv("TW_SUSPECT_AFTER", "4s")
    assert control_plane_environment()["TW_HEARTBEAT_INTERVAL"] == "1s"
    monkeypatch.setenv("TW_SUSPECT_AFTER", "1s")
    with pytest.raises(BadInput, match="at least twice"):
        control_plane_environment()


def test_options_in_the_database_url_are_kept_beside_ours(database_url):
    url = f"{database_url}{'&' if '?' in database_url else '?'}options=-c%20work_mem%3D7MB"
    with closing(Database(url)) as database, database.transaction() as tx:
        assert (tx.value("SHOW work_mem"), tx.value("SHOW jit")) == ("7MB", "off")


def test_every_setting_is_in_the_manual():
    manual = "".join((ROOT / f"docs/{p}.md").read_text() for p in ("install", "single-sign-on"))
    assert [name for name in Settings.model_fields if f"`TW_{name.upper()}`" not in manual] == []


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_the_example_alerts_fire_when_they_should():
    rules = ROOT / "deploy/prometheus/alerts.yml"
    cases = Path(__file__).with_name("alert_cases.yml")
    for command in (["check", "rules", rules], ["test", "rules", cases]):
        done = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("given", "interval", "suspect_after"),
    [
        ({}, 15, 45),
        ({"lost_after": "1h"}, 15, 45),
        ({"lost_after": "40s"}, 10, 30),
        ({"suspect_after": "15s"}, 5, 15),
        ({"suspect_after": "5m"}, 15, 300),
        ({"heartbeat_interval": "10s", "lost_after": "5s"}, 10, 20),
    ],
)
def test_a_time_that_is_not_set_shrinks_with_the_next_longer_one(given, interval, suspect_after):
    settings = Settings(database_url="", **given)
    assert (settings.heartbeat_interval, settings.suspect_after) == (interval, suspect_after)
