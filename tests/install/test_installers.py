"""The installers' plans, for a machine whose files are in a temporary folder.

No step that would change this machine is run. tests/guest/walk_install.py runs them in a guest.
"""

import json
import shlex
import subprocess
from datetime import timedelta

import pytest

from opentwine.schemas.errors import BadInput, Conflict
from opentwine.store.directory import tokens
from opentwine.workers.install import agent, certificates, env_files, server, units
from opentwine.workers.install.layout import Layout
from support.stack import TW, clean_environment

OWN = {
    "TW_DATABASE_URL": "postgresql://tw:hunter2@127.0.0.1/tw",
    "TW_TEMPORAL_SERVER": "127.0.0.1:1",
}


@pytest.fixture
def layout(tmp_path):
    made = Layout(tmp_path)
    for folder in (made.tls, made.units / "multi-user.target.wants"):
        folder.mkdir(parents=True)
    return made


def installation(layout, changes=None, **options):
    options.setdefault("addresses", ["tw.example.com"])
    return server.Installation(layout, server.Request(changes or {}, **options))


def steps(planned):
    return "\n".join(step.description for step in planned.make_plan().steps)


def write_files(planned):
    for step in planned.make_plan().steps:
        if step.description.startswith("write "):
            step.run()


def enable(layout, unit):
    (layout.units / "multi-user.target.wants" / unit).symlink_to(f"../{units.file_of(unit)}")


def certify(layout, names, days):
    authority = certificates.new_authority()
    authority.save(layout.tls / "ca")
    certificates.issue(authority, names, timedelta(days=days)).save(layout.tls / "server")


def test_a_second_run_keeps_the_key_and_writes_nothing(layout):
    write_files(first := installation(layout, {"TW_REGION": "east"}))
    again = installation(layout)
    assert again.values == first.values and len(again.values["TW_SECRET_KEY"]) == 64
    assert "write " not in steps(again)
    assert layout.control_env.stat().st_mode & 0o777 == 0o600
    with pytest.raises(BadInput, match="also set TW_OLD_SECRET_KEY"):
        installation(layout, {"TW_SECRET_KEY": "new"})
    rekey = {"TW_SECRET_KEY": "new", "TW_OLD_SECRET_KEY": first.values["TW_SECRET_KEY"]}
    assert "(TW_SECRET_KEY, TW_OLD_SECRET_KEY)" in steps(installation(layout, rekey))


def test_ones_own_stores_are_checked_before_any_change_and_no_secret_is_shown(layout):
    planned = installation(layout, OWN)
    plan = steps(planned)
    assert plan.index("check your PostgreSQL") < plan.index("check Temporal") < plan.index("make ")
    assert "embedded" not in plan and "opentwine-postgres" not in plan
    assert "hunter2" not in plan and planned.values["TW_SECRET_KEY"] not in plan


def test_switching_to_ones_own_temporal_and_back(layout):
    write_files(first := installation(layout))
    own = installation(layout, {"TW_TEMPORAL_SERVER": "127.0.0.1:1"})
    assert not [name for name in own.values if "TEMPORAL_TLS" in name]
    assert "stop and remove opentwine-temporal.socket" in steps(own)
    write_files(own)
    assert "7703" in layout.control_env.with_suffix(".env.previous").read_text()
    assert installation(layout, {"TW_TEMPORAL_SERVER": "embedded"}).values == first.values


def test_an_installation_made_by_hand_keeps_its_settings_and_its_services(layout):
    text = "# Ours.\nTW_DATABASE_URL=postgresql://tw@db/tw?sslmode=require\nTW_SECRET_KEY=k\n"
    layout.control_env.write_text(text)
    (layout.units / units.SERVER).write_text("[Service]\nProtectHome=yes\n")
    for unit in (services := [units.scheduler_of("shard-2"), units.scheduler_of("shard-3")]):
        enable(layout, unit)
    write_files(upgrade := installation(layout))
    assert (layout.control_env.read_text(), upgrade.services) == (text, services)
    assert not upgrade.embeds_temporal and upgrade.backs_up
    assert "ProtectHome=tmpfs" in (layout.units / units.SERVER).read_text()


def test_backups_that_were_turned_off_stay_off(layout):
    write_files(installation(layout, backups=False))
    assert "every night" not in steps(installation(layout))
    assert "every night" in steps(installation(layout, backups=True))


def test_an_interrupted_installation_still_turns_backups_on(layout):
    write_files(installation(layout))
    assert "every night" in steps(installation(layout))


@pytest.mark.parametrize(
    ("addresses", "days", "names"),
    [
        ([], 800, None),
        (["A.example"], 800, None),
        ([], 30, "a.example, localhost, 127.0.0.1"),
        (["fd00::1"], 800, "fd00::1, a.example, localhost, 127.0.0.1"),
    ],
)
def test_a_certificate_is_renewed_for_a_new_name_or_near_its_end(layout, addresses, days, names):
    certify(layout, ["a.example", "localhost", "127.0.0.1"], days)
    plan = steps(installation(layout, addresses=addresses)).splitlines()
    made = [line for line in plan if line.startswith("make a certificate")]
    assert made == ([f"make a certificate for {names}"] if names else [])


def test_hosts_are_told_a_name_from_ones_own_certificate_that_they_can_reach(layout):
    own = layout.config / "own"
    names = ["localhost", "127.0.0.1", "tw.example.com"]
    certificates.issue(certificates.new_authority(), names).save(own)
    files = {"TW_TLS_CERT": f"{own}.crt", "TW_TLS_KEY": f"{own}.key"}
    planned = installation(layout, files, addresses=[])
    assert planned.names[0] == "tw.example.com" and "make a certificate" not in steps(planned)


def test_a_regions_data_never_gets_a_new_key(layout):
    (layout.postgres / "data").mkdir(parents=True)
    (layout.postgres / "data/PG_VERSION").write_text("17\n")
    with pytest.raises(Conflict, match="TW_SECRET_KEY is not here"):
        steps(installation(layout))
    assert "create the embedded" not in steps(installation(layout, {"TW_SECRET_KEY": "k"}))
    (layout.postgres / "data/PG_VERSION").write_text("9\n")
    with pytest.raises(Conflict, match="made by PostgreSQL 9"):
        steps(installation(layout, {"TW_SECRET_KEY": "k"}))


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"TW_REGOIN": "east"}, {}, "did you mean TW_REGION"),
        ({"TW_REGION": "East Coast"}, {}, "TW_REGION"),
        ({"TW_SECRET_KEY": "a\nTW_ALLOW_PLAINTEXT=1"}, {}, "one line"),
        ({"TW_SECRET_KEY": ""}, {}, "TW_SECRET_KEY cannot be removed"),
        ({"TW_DATABASE_URL": "mysql://db/tw"}, {}, "must look like postgresql://"),
        ({"TW_TEMPORAL_SERVER": "http://temporal:7233"}, {}, "must look like HOST:PORT"),
        ({"TW_TLS_CERT": "/etc/absent.crt"}, {}, "cannot read /etc/absent.crt"),
        ({"TW_TEMPORAL_TLS_CA": "/home/me/ca.crt"} | OWN, {}, "services cannot read"),
        ({"TW_SHARD": "Shard 2"}, {}, "TW_SHARD"),
        ({}, {"addresses": ["https://tw.example.com"]}, "not a host name"),
        ({}, {"addresses": ["10.0.0.256"]}, "not a host name"),
        ({}, {"addresses": ["0.0.0.0"]}, "not a host name"),
    ],
)
def test_bad_input_is_refused_while_planning(layout, changes, options, cause):
    with pytest.raises(BadInput, match=cause):
        steps(installation(layout, changes, **options))


def test_the_last_step_keeps_the_admin_token_and_prints_a_line_that_plans_a_join(
    layout, database, database_url
):
    certify(layout, ["tw.example.com"], 800)
    admins = set()
    for _ in range(2):
        plan = installation(layout, {"TW_DATABASE_URL": database_url}).make_plan()
        plan.steps[-1].run()
        admins.add(env_files.values_in(layout.admin_env)["TW_TOKEN"])
    assert [database.run(tokens.authenticate, each).role for each in admins] == ["admin"]
    assert layout.admin_env.stat().st_mode & 0o777 == 0o600

    line = shlex.split(plan.results["join_command"])
    assert database.run(tokens.authenticate, line[6], joining=True).role == "join"
    assert certificates.pem_of_word(line[8]) == (layout.tls / "ca.crt").read_text()
    command = [TW, *line[1:], "--name=db-1", "--dry-run", "--json"]
    planned = json.loads(subprocess.check_output(command, env=clean_environment()))
    assert planned["steps"][0] == "check that https://tw.example.com:7700 answers"


def test_uninstalling_removes_only_units(layout):
    assert server.plan_removal(layout).steps == []
    write_files(installation(layout))
    removed = [step.description for step in server.plan_removal(layout).steps]
    assert sorted(removed) == sorted(f"stop and remove {f.name}" for f in layout.units.glob("o*"))


@pytest.mark.parametrize("value", ["a b", "p#ss $HOME", '{"a": "b"}', "it's", 'a\\b"c', "é&?="])
def test_a_value_is_read_back_as_it_was_written(tmp_path, value):
    (file := tmp_path / "env").write_text("# A note.\nKEPT = 1\n\nTW_X=old\nGONE=1")
    file.write_text(env_files.rewritten(file, {"KEPT": "1", "TW_X": value}))
    assert file.read_text().startswith("# A note.\nKEPT = 1\n")
    assert env_files.values_in(file) == {"KEPT": "1", "TW_X": value}
    script = f'{file.read_text().splitlines()[-1]}; printf %s "$TW_X"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == value


def test_a_host_joins_once_and_keeps_its_name_and_facts(layout, tmp_path):
    changes = {"TW_URL": "https://127.0.0.1:1", "TW_AGENT_DIR": str(tmp_path / "agent")}
    authority = certificates.pem_of_word(
        certificates.as_word(certificates.new_authority().certificate)
    )
    facts = {"rack": "r1", "labels": {"a": "1"}}
    request = agent.Request(changes | {"TW_AGENT_NAME": "db-1"}, facts, "twt_join", authority)
    first = agent.Installation(layout, request)
    assert "join as db-1" in steps(first)
    write_files(first)
    assert "twt_join" not in layout.agent_env.read_text()
    assert layout.agent_ca.read_text() == authority

    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/token").write_text("twt_own\n")
    again = agent.Installation(layout, agent.Request(facts={"labels": {"b": "2"}}))
    assert "join as" not in steps(again)
    kept = again.settings.facts
    assert (kept.name, kept.rack, kept.labels) == ("db-1", "r1", {"a": "1", "b": "2"})


def test_a_new_host_needs_a_server_and_a_join_token(layout, tmp_path):
    request = agent.Request({"TW_URL": "https://127.0.0.1:1", "TW_AGENT_DIR": str(tmp_path)})
    with pytest.raises(BadInput, match="needs --url and --join-token"):
        agent.Installation(layout, request).make_plan()


def test_no_unit_hides_the_home_folder_in_the_way_that_breaks_libpq():
    for unit in units.OF_SERVER:
        assert "\nProtectHome=yes" not in units.text_of(unit)


def test_a_line_that_was_cut_short_is_refused():
    with pytest.raises(BadInput, match="copy the whole line"):
        certificates.pem_of_word("MIIB")
