"""`tw` against a real region."""

import json
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from opentwine.sdk import Client
from support.stack import TW
from support.waiting import wait_until

TALKS = ["sh", "-c", 'echo "task ${task.index} says $WORD"; exec sleep 600']


def job(name, **fields):
    update = {"min_healthy": 0, "max_unavailable": 3} | fields.pop("update", {})
    basics = {"kind": "job", "name": name, "command": TALKS, "env": {"WORD": "one"}}
    return basics | {"update": update} | fields


def apply(stack, *documents, flags=(), **options):
    return stack.tw("apply", "-", *flags, input=json.dumps(documents), **options)


@pytest.fixture
def client(stack):
    """Deletes this module's jobs afterwards."""
    with Client(stack.env["TW_URL"], stack.env["TW_TOKEN"]) as opened:
        yield opened
        for each in opened.jobs.list(prefix="cli-", deleted=True):
            opened.jobs.delete(each.name, volumes=True)


@contextmanager
def running(stack, tmp_path, *args, input=""):
    """`tw` in the background, and a function that waits until it has printed something."""
    path = tmp_path / f"{args[0]}.out"
    with path.open("w") as out:
        streams = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out}
        process = subprocess.Popen([TW, *args], env=stack.client_environment(), **streams)
    process.stdin.write(input.encode())
    process.stdin.close()
    try:
        yield process, lambda text: wait_until(lambda: text in path.read_text(), timeout=120)
    finally:
        process.kill()
        process.wait()
        print(path.read_text())


def on_a_terminal(stack, *args):
    ours, theirs = pty.openpty()
    env = stack.client_environment() | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([TW, *args], env=env, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return shown.decode()


def test_a_jobs_life_with_each_command_waiting_for_its_result(stack, client):
    name = "cli-life"

    def tasks():
        return [(task.state, task.revision) for task in client.jobs.status(name).tasks]

    first, second = job(name, count=2), job(name, count=2, env={"WORD": "two"})
    assert "revision 1 is rolled out" in apply(stack, first).stdout
    status = stack.tw_json("job", "status", name)
    assert (status["state"], status["count"], status["operations"]) == ("running", 2, [])
    assert all(task["healthy"] and task["pid"] and task["address"] for task in status["tasks"])
    assert "unchanged" in apply(stack, first).stdout

    plan = stack.tw("plan", "-", input=json.dumps(second)).stdout
    assert '~ env.WORD: "one" -> "two"' in plan and "would restart 2 tasks" in plan
    stale = apply(stack, second, flags=["--if-revision=7"], check=False)
    assert (stale.returncode, tasks()) == (1, [("running", 1)] * 2)
    apply(stack, second, flags=["--if-revision=1"])
    assert tasks() == [("running", 2)] * 2
    assert stack.tw("logs", name, "--task=1", "--previous").stdout == "task 1 says one\n"

    stack.tw("job", "revert", name)
    history = [(e["revision"], e["outcome"]) for e in stack.tw_json("job", "history", name)]
    assert history == [(3, "succeeded"), (2, "succeeded"), (1, "succeeded")]
    assert "unchanged" in stack.tw("apply", "-", input=stack.tw("job", "spec", name).stdout).stdout
    stack.tw("job", "scale", name, 3)
    assert tasks() == [("running", 3)] * 3
    before = [task.pid for task in client.jobs.status(name).tasks]
    stack.tw("job", "restart", name, "--task=1")
    after = [task.pid for task in client.jobs.status(name).tasks]
    assert [old != new for old, new in zip(before, after, strict=True)] == [False, True, False]
    assert stack.tw_json("job", "stop", name)["state"] == "stopped"
    assert stack.tw_json("job", "start", name)["healthy"] == 3
    stack.tw("job", "delete", name)
    gone = stack.tw("job", "status", name, check=False)
    assert (gone.returncode, gone.stderr) == (1, f"error: there is no job {name}\n")


def test_a_failed_rollout_is_followed_through_its_revert(stack, client):
    good = job("cli-bad", update={"auto_revert": True})
    apply(stack, good)
    update = good["update"] | {"progress_deadline": "1s"}
    done = apply(stack, good | {"command": ["false"], "update": update}, check=False)
    assert done.returncode == 1
    assert "revision 2 failed" in done.stderr and "reverted, as revision 3" in done.stderr
    assert client.jobs.summary("cli-bad").healthy == 1
    assert stack.tw("job", "wait", "cli-bad", check=False).returncode == 1


def test_a_canary_keeps_apply_waiting_and_logs_follow_the_new_tasks(stack, client, tmp_path):
    spec = job("cli-canary", count=2, update={"canary": 1})
    apply(stack, spec)
    changed = json.dumps(spec | {"env": {"WORD": "two"}})
    with (
        running(stack, tmp_path, "logs", "cli-canary", "--follow") as (_, logged),
        running(stack, tmp_path, "events", "--job=cli-canary", "--follow") as (_, happened),
    ):
        logged("[cli-canary/1] task 1 says one")
        with running(stack, tmp_path, "apply", "-", input=changed) as (applying, printed):
            printed("`tw job promote cli-canary`")
            gave_up = stack.tw("job", "wait", "cli-canary", "--timeout=0.2", check=False)
            assert (gave_up.returncode, applying.poll()) == (1, None)
            stack.tw("job", "promote", "cli-canary")
            assert applying.wait(120) == 0
        logged("[cli-canary/0] task 0 says two")
        logged("[cli-canary/1] task 1 says two")
        happened("revision 2 is rolled out")
    assert (tmp_path / "events.out").read_text().count("applied revision 2") == 1


def test_wait_tells_how_a_batch_job_ended(stack, client):
    ends = {"cli-ok": "sleep 1; echo fine", "cli-sad": "exit 7"}
    batch = {"kind": "job", "type": "batch"}
    apply(stack, *(batch | {"name": n, "command": ["sh", "-c", end]} for n, end in ends.items()))
    assert stack.tw_json("job", "wait", "cli-ok")["state"] == "succeeded"
    assert stack.tw("logs", "cli-ok", "--follow").stdout == "fine\n"
    assert stack.tw("job", "wait", "cli-sad", check=False).returncode == 1
    assert [(t.state, t.exit_code) for t in client.tasks.list("cli-sad")] == [("failed", 7)]


def test_a_file_is_checked_whole_before_anything_is_changed(stack, client):
    profile = {"kind": "profile", "name": "cli-profile"}
    team = {"kind": "entitlement", "name": "cli-team", "profile": "cli-profile"}
    guest = {"kind": "entitlement", "name": "cli-guest", "share": "cli-team"}
    idle = job("cli-idle", entitlement="cli-guest", count=0)
    needy = job("cli-needy", secrets={"absent": {"env": "A"}})
    refused = apply(stack, idle, guest, team, profile, needy, check=False)
    assert refused.returncode == 2 and "secret absent" in refused.stderr
    plans = stack.tw_json("plan", "-", input=json.dumps([idle, guest, team, profile]))
    assert [(plan["name"], plan["action"]) for plan in plans] == [
        (each["name"], "create") for each in (profile, team, guest, idle)
    ]
    assert "cli-profile" not in {each.name for each in client.profiles.list()}
    assert not list(client.events.list(text="cli-team"))

    apply(stack, idle, guest, team, profile)
    assert stack.tw_json("entitlement", "status", "cli-guest")["jobs"] == 1
    assert "cli-team" in stack.tw("profile", "status", "cli-profile").stdout
    stack.tw("job", "delete", "cli-idle")
    for kind, name in [("entitlement", "cli-guest"), ("entitlement", "cli-team")]:
        stack.tw(kind, "delete", name)
    stack.tw("profile", "delete", "cli-profile")


def test_a_secret_reaches_its_task_and_is_shown_nowhere(stack, client):
    said = stack.tw("secret", "set", "cli-pin", input="hunter-1\n").stdout
    apply(stack, job("cli-secret", secrets={"cli-pin": {"env": "PIN"}}))
    said += stack.tw("secret", "set", "cli-pin", "--json", input="hunter-2\n").stdout
    assert "has NOT changed" in stack.tw("secret", "rekey").stderr
    assert stack.tw("exec", "cli-secret", "--", "printenv", "PIN").stdout == "hunter-2\n"
    for path in ("secrets", "events", "jobs/cli-secret", "jobs/cli-secret/revisions/2"):
        said += json.dumps(stack.get(path))
    assert "cli-pin" in said and "hunter" not in said


def test_exec_passes_input_output_and_exit_code_and_is_on_the_record(stack, client):
    apply(stack, job("cli-exec"))
    script = "tr a-z A-Z; echo oops >&2; exit 42"
    words = ["exec", "cli-exec", "--task=0", "-i", "--", "sh", "-c", script]
    done = stack.tw(*words, input="loud", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (42, "LOUD", "oops\n")
    [event] = stack.tw_json("events", "--job=cli-exec", "--kind=task.exec")
    assert event["data"]["command"] == ["sh", "-c", script]
    assert event["author"] == client.tokens.whoami().name


def test_a_terminal_obeys_nothing_that_a_task_wrote(stack, client, tmp_path):
    nasty = "\x1b]0;owned\x07[/bold]"
    (file := tmp_path / "job.json").write_text(json.dumps(job("cli-tty", env={"WORD": nasty})))
    assert "revision 1 is rolled out" in on_a_terminal(stack, "apply", file)
    wait_until(lambda: nasty in stack.tw("logs", "cli-tty").stdout)
    stack.tw("exec", "cli-tty", "--", "true", nasty)
    for command in (["logs", "cli-tty"], ["events", "--job=cli-tty"]):
        shown = on_a_terminal(stack, *command)
        assert r"\x1b]0;owned\x07[/bold]" in shown and "\x1b]" not in shown


def test_endpoints_block_until_they_change_and_come_in_each_format(stack, client):
    apply(stack, job("cli-found", ports={"http": "auto"}))
    [first] = stack.tw_json("endpoints", "cli-found")
    place = f"{first['address']}:{first['ports']['http']}"
    [group] = stack.get("discovery/prometheus", job="cli-found")
    assert (group["targets"], group["labels"]["tw_job"]) == ([place], "cli-found")
    http = stack.get("discovery/traefik", job="cli-found", domain="example.com")["http"]
    assert http["services"]["cli-found_http"]["loadBalancer"] == {
        "servers": [{"url": f"http://{place}"}]
    }
    assert http["routers"]["cli-found_http"]["rule"] == "Host(`cli-found.example.com`)"

    version = client.discovery.endpoints("cli-found").version
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(client.discovery.endpoints, "cli-found", version=version, wait=200)
        client.jobs.scale("cli-found", 2)
        assert [peer.index for peer in blocked.result(100).endpoints] == [0, 1]


def test_apply_rides_out_restarts_of_the_server_and_the_database(new_stack, tmp_path):
    stack, go = new_stack(hosts=1), tmp_path / "go"
    health = {"command": ["test", "-e", str(go)], "interval": "200ms", "grace": "10m"}
    spec = json.dumps(job("patient", health=health))
    with running(stack, tmp_path, "apply", "-", input=spec) as (applying, printed):
        printed("to become healthy")
        stack.crash("postgres")
        printed("the database is unavailable")
        stack.crash("server")
        stack.start("postgres")
        stack.start("server")
        go.touch()
        assert applying.wait(120) == 0


def test_logs_of_a_crash_loop_keep_long_lines_whole_and_runs_apart(stack, client):
    script = """
        echo >> runs; n=$(wc -l < runs); echo "run $n"
        test $n = 3 || exit 1
        yes € | head -n 100000 | tr -d '\\n'; echo; exec sleep 600
    """
    apply(stack, job("cli-loop", command=["sh", "-c", script]), flags=["--detach"])
    wait_until(lambda: stack.tw("logs", "cli-loop").stdout.endswith("€\n"))
    plain = stack.tw("logs", "cli-loop").stdout.splitlines()
    assert plain[::2] == ["run 1", "run 2", "run 3"]
    assert plain[1].startswith("--- 20") and plain[1].endswith("It exited with code 1. ---")
    found = [*map(json.loads, stack.tw("logs", "cli-loop", "--json").stdout.splitlines())]
    assert [each["line"] for each in found] == ["run 1", "run 2", "run 3", "€" * 100_000]
    assert ["after_restart" in each for each in found] == [False, True, True, False]
    assert stack.tw("logs", "cli-loop", "--task=0", "--previous").stdout == "run 2\n"
