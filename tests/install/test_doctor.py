"""`tw doctor`, on installations whose files are in a temporary folder."""

import os
import time
from datetime import timedelta

import pytest

from opentwine.workers.install import certificates, units
from opentwine.workers.install.doctor import examine
from opentwine.workers.install.layout import Layout


@pytest.fixture
def layout(tmp_path, monkeypatch):
    monkeypatch.delenv("TW_DATABASE_URL", raising=False)
    made = Layout(tmp_path)
    for folder in (made.tls, made.units / "timers.target.wants", made.backups / "region"):
        folder.mkdir(parents=True)
    return made


def faults(layout):
    found = [each for each in examine(layout) if each.level != "ok"]
    assert all(each.remedy for each in found)
    return "\n".join(f"{each.level} {each.subject}: {each.sentence}" for each in found)


def write(file, mode=0o600, **values):
    file.write_text("".join(f"{name}={value}\n" for name, value in values.items()))
    file.chmod(mode)


def test_each_fault_of_a_server_is_named_with_its_remedy(layout, database_url, temporal, claims):
    authority = certificates.new_authority()
    certificates.issue(authority, ["tw"], timedelta(days=5)).save(layout.tls / "server")
    (layout.tls / "server.key").chmod(0o644)
    (layout.units / units.SERVER).write_text("[Service]\nProtectHome=yes\n")
    (layout.units / "timers.target.wants" / units.BACKUP_TIMER).touch()
    (dump := layout.backups / "region/2020-01-01T030000Z.dump").touch()
    os.utime(dump, (0, time.time() - 72 * 3600))
    write(
        layout.control_env,
        0o644,
        TW_DATABASE_URL=database_url,
        TW_SHARD_DATABASES=f'{{"shard-2": "postgresql://tw@127.0.0.1:{claims.port()}/tw"}}',
        TW_TEMPORAL_SERVER=temporal.address,
        TW_TEMPORAL_NAMESPACE="absent",
        TW_LISTEN=f"127.0.0.1:{claims.port()}",
        TW_TLS_CERT=layout.tls / "server.crt",
        TW_TLS_KEY=layout.tls / "server.key",
        TW_LOST_AFTR="2m",
    )
    found = faults(layout)
    for expected in [
        f"problem settings: other users can read {layout.control_env}. Run `chmod 600",
        "did you mean TW_LOST_AFTER",
        "without TW_SECRET_KEY",
        "expires in 3 days. Run `tw install server`.",
        "problem certificate: every user can read",
        "its file is not this release's",
        "it will not start at boot",
        "shard-2 is unavailable",
        "has no namespace absent",
        "problem server: https://127.0.0.1:",
        "is 72 hours old",
        "there is none in",
    ]:
        assert expected in found
    assert found.count("problem database") == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [("TW_URL=tw:7700\n", "not an address like"), ("\nTW_URL https://tw\n", "agent.env:2: write")],
)
def test_settings_that_cannot_be_read_are_a_finding(layout, text, says):
    layout.agent_env.write_text(text)
    assert says in faults(layout)


def test_a_host_that_has_not_joined_and_cannot_reach_its_server(layout, tmp_path, claims):
    url = f"https://127.0.0.1:{claims.port()}"
    write(layout.agent_env, TW_URL=url, TW_AGENT_DIR=tmp_path / "agent")
    found = faults(layout)
    assert "problem token: this host has not joined" in found
    assert f"problem server: {url} does not answer" in found
    assert "problem opentwine-agent.service: it is not installed. Run `tw install agent`." in found
