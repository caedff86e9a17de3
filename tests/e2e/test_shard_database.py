"""A shard with a database of its own, which dies. The tests run in order, on one stack."""

import pytest

from support.services import client_of, logs_of, outcome, roll_out, tasks_of
from support.waiting import wait_until


def job(name, team, version=1, **fields):
    command = ["sh", "-c", f"echo version {version} $TOKEN; exec sleep 3600"]
    return {"kind": "job", "name": name, "entitlement": team, "command": command, **fields}


def vault(version):
    secrets, update = {"token": {"env": "TOKEN"}}, {"min_healthy": "300ms"}
    return job(
        "vault", "bank", version, count=2, ports={"http": "auto"}, secrets=secrets, update=update
    )


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=3, shards=2, separate_stores=True)


@pytest.fixture(scope="module")
def tw(stack):
    with client_of(stack) as client:
        for team, shard in (("shop", "shard-1"), ("bank", "shard-2")):
            client.entitlements.apply({"name": team, "quota": {"hosts": 1}})
            stack.tw("entitlement", "move", team, "--shard", shard)
        stack.tw("secret", "set", "token", "--entitlement", "bank", input="opal")
        roll_out(client, vault(1), job("web", "shop"))
        yield client


def pids(tw, name):
    return [task.pid for task in tasks_of(tw, name)]


def test_users_see_one_region(stack, tw):
    assert [each["name"] for each in stack.tw_json("job", "list")] == ["vault", "web"]
    wait_until(lambda: "version 1 opal" in logs_of(tw, "vault", 0))
    assert len(stack.get("jobs/vault/endpoints")["endpoints"]) == 2
    wait_until(lambda: "rollout.succeeded" in stack.tw("events", "--job", "vault", "--json").stdout)
    host = tasks_of(tw, "vault")[0].host
    for page in (
        "/",
        "/jobs",
        "/jobs/vault",
        "/jobs/vault/tasks/0",
        "/jobs/vault/revisions",
        f"/hosts/{host}",
    ):
        shown = stack.http.get(stack.env["TW_URL"] + page)
        assert (shown.status_code, "vault" in shown.text) == (200, True), page
    assert len(stack.tw_json("job", "stop", "vault", "--dry-run")["tasks"]) == 2


def test_a_stop_waits_for_a_client_in_another_database(stack, tw, tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"
    gate.touch()
    reload = f"until [ -e {gate} ]; do sleep 0.1; done; cat list >>{log}"
    listing = {"text": "{{ jobs.vault.healthy | length }}\n", "template": True}
    files = {"list": listing | {"on_change": {"command": ["sh", "-c", reload]}}}
    roll_out(tw, job("proxy", "shop", files=files))
    before = pids(tw, "vault")
    gate.unlink()
    stack.tw("job", "restart", "vault", "--task", "0", "--detach")
    wait_until(lambda: "waits for job proxy to reload" in tw.jobs.status("vault").waiting)
    gate.touch()
    wait_until(lambda: log.exists() and log.read_text().split()[-2:] == ["1", "2"])
    assert pids(tw, "vault")[0] != before[0]
    tw.jobs.delete("proxy")
    wait_until(lambda: "proxy" not in [each.name for each in tw.jobs.list()])


def test_with_its_database_dead_the_other_shard_works_and_lists_say_what_is_missing(stack, tw):
    before = pids(tw, "vault")
    stack.crash("postgres-shard-2")
    roll_out(tw, job("web", "shop", 2))
    listed = stack.tw("job", "list")
    assert "web" in listed.stdout and "vault" not in listed.stdout
    assert "leaves out the jobs of shard-2" in listed.stderr
    assert "leaves out the jobs of shard-2" in stack.http.get(stack.env["TW_URL"]).text
    refused = stack.tw("job", "status", "vault", check=False)
    assert (refused.returncode, "shard-2 is unavailable" in refused.stderr) == (1, True)
    stack.start("postgres-shard-2")
    wait_until(lambda: stack.tw("job", "status", "vault", check=False).returncode == 0)
    assert pids(tw, "vault") == before


def test_a_drain_moves_the_tasks_of_a_shards_own_database(stack, tw):
    tw.entitlements.apply({"name": "bank", "quota": {"hosts": 2}})
    host = tasks_of(tw, "vault")[0].host
    stack.tw("host", "drain", host)
    assert host not in {task.host for task in tasks_of(tw, "vault")}
    stack.tw("host", "undrain", host)


def test_a_move_in_mid_rollout_survives_its_scheduler_and_restarts_no_task(stack, tw):
    submitted = tw.jobs.apply(vault(2) | {"update": {"canary": 1, "min_healthy": "300ms"}})
    wait_until(lambda: tw.jobs.status("vault").state == "canary")
    before = pids(tw, "vault")
    tw.shards.move("bank", "shard-1")
    stack.crash("scheduler-2")
    stack.tw("entitlement", "move", "bank", "--shard", "shard-1")
    stack.crash("postgres-shard-2")
    assert pids(tw, "vault") == before
    tw.jobs.promote("vault")
    assert outcome(tw, submitted).state == "succeeded"
    assert len(set(pids(tw, "vault")) & set(before)) == 1
    wait_until(lambda: logs_of(tw, "vault").count("version 2 opal") == 2)
