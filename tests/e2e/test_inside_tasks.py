"""`tw exec -t`, `tw debug`, `tw cp` and `tw job top`, for plain processes and for containers.

The stack has two servers, and its host prefers the one that the client does not use.
"""

import contextlib
import hashlib
import os
import random
import signal
import subprocess
import threading
from functools import partial

import psutil
import psycopg
import pytest

from opentwine.schemas.errors import Conflict, Forbidden, NotFound, Refusal, Unauthenticated
from opentwine.sdk import Client
from support import images
from support.services import client_of, roll_out, run_in, tasks_of
from support.stack import TW
from support.terminal import Keyboard
from support.waiting import wait_until

pytestmark = images.needs_containers()

MIB = 2**20
NAP = {
    "command": ["sh", "-c", "trap exit TERM; while :; do sleep 600 & wait; done"],
    "env": {"WHO": "the task"},
    "resources": {"cpu": 0.5, "memory": "64Mi"},
}
both_kinds = pytest.mark.parametrize("job", ["plain", "boxed"])


@pytest.fixture(scope="module")
def stack(new_module_stack):
    made = new_module_stack(hosts=1, servers=2, env={"TW_SUSPECT_AFTER": "60s"})
    agent = psutil.Process(made.pids()["host-1"])
    made.env["TW_URL"] = agent.environ()["TW_URL"].split(",")[-1]
    return made


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return images.busybox_image(tmp_path_factory.mktemp("busybox")).name


@pytest.fixture(scope="module")
def client(stack, busybox, tmp_path_factory):
    # This image has one program, and neither a shell nor tar.
    files = images.layer(
        *images.program("sleep"),
        images.folder("data", uid=1000, gid=1000),
        images.link("data/root", "/"),
        images.entry("private", "only for root", mode=0o600),
    )
    bare = images.build_image(tmp_path_factory.mktemp("bare"), files, User="1000:1000")
    with client_of(stack) as opened:
        roll_out(
            opened,
            NAP | {"name": "plain"},
            NAP | {"name": "boxed", "image": busybox, "workdir": "/home"},
            {"name": "bare", "image": bare.name, "command": ["sleep", "600"]},
        )
        yield opened


def events(client, job, kind):
    return [event for event in client.events.list(job=job) if event.kind == kind]


def is_running(marker):
    return any(marker in (each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))


def output_of(stream):
    return b"".join(data for _, data in stream).decode()


@both_kinds
def test_a_terminal_passes_keys_sizes_signals_and_the_exit_code(stack, client, job):
    with Keyboard(stack, "exec", job, "-t", "--", "sh", "-c", "stty size; exec sh") as user:
        user.sees("30 100\r\n")
        assert user.modes() != user.first_modes
        user.type('echo "$WHO on $TERM" </dev/tty\r')
        user.sees("the task on vt220")
        user.type(
            """sh -c 'trap "stty size" WINCH; echo wai""ting; while sleep .1; do :; done'\r"""
        )
        user.sees("waiting")
        user.resize(41, 133)
        user.sees("41 133")
        user.type("\x03")
        user.sees("^C")
        user.type("exit 7\r")
        assert user.exit_code() == 7
        assert user.modes() == user.first_modes
    assert any(event.data.get("terminal") for event in events(client, job, "task.exec"))


@both_kinds
def test_ending_the_client_restores_its_terminal_and_ends_all_that_it_started(stack, client, job):
    marker = str(random.randrange(10**8, 10**9))
    script = f"trap '' HUP TERM; sleep {marker} & echo started; wait"
    with Keyboard(stack, "exec", job, "-t", "--", "sh", "-c", script) as user:
        user.sees("started")
        wait_until(lambda: is_running(marker))
        user.process.terminate()
        assert user.exit_code() == 128 + signal.SIGTERM
        assert user.modes() == user.first_modes
    wait_until(lambda: not is_running(marker))


@both_kinds
def test_a_terminal_takes_piped_input_and_names_a_missing_program(stack, client, job):
    done = stack.tw("exec", job, "-t", "--", "sh", input="tty; seq 20000\n")
    assert "/dev/pts/" in done.stdout and "\n20000\n" in done.stdout
    failed = stack.tw("exec", job, "-t", "--", "no-such-program", check=False)
    assert failed.returncode != 0 and "no-such-program" in failed.stdout + failed.stderr


def test_input_and_output_of_any_size_pass_in_bounded_memory(stack, client):
    pids = [pid for name, pid in stack.pids().items() if name.startswith(("server", "host"))]
    command = [TW, "exec", "boxed", "--stdin", "--", "cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    block, blocks, sent = random.randbytes(MIB), 200, []

    def send():
        for _ in range(blocks):
            sent.append(tw.stdin.write(block))
        tw.stdin.close()

    def memory():
        return [psutil.Process(pid).memory_info().rss for pid in (*pids, tw.pid)]

    with subprocess.Popen(command, env=stack.client_environment(), **pipes) as tw:
        threading.Thread(target=send, daemon=True).start()
        assert tw.stdout.read(MIB) == block
        before = memory()
        for received in range(2, blocks + 1):
            assert tw.stdout.read(MIB) == block
            assert len(sent) < received + 10
            if received == blocks - 20:
                assert max(new - old for new, old in zip(memory(), before, strict=True)) < 50 * MIB
        assert (tw.stdout.read(), tw.wait()) == (b"", 0)


def test_a_command_that_reads_nothing_blocks_the_sender_and_ends_with_its_client(client):
    marker, written = str(random.randrange(10**8, 10**9)), 0
    with client.tasks.open("plain", 0, ["sleep", marker], timeout=2) as stream:
        while stream.write(bytes(MIB)):
            written += 1
        with pytest.raises(Refusal, match="did not finish within 2s"):
            output_of(stream)
    assert written <= 3
    wait_until(lambda: not is_running(marker))


def test_input_that_was_cut_short_does_not_look_complete(client):
    script = "echo reading; cat >part && touch complete; echo $0"
    with client.tasks.open("plain", 0, ["sh", "-c", script, "cut-short"]) as stream:
        next(iter(stream))
        stream.write(b"half")
    wait_until(lambda: not is_running("cut-short"))
    assert "complete" not in run_in(client, "plain", "ls")


@pytest.mark.parametrize(("job", "folder"), [("plain", "."), ("boxed", "."), ("bare", "/data")])
def test_files_and_folders_are_copied_there_and_back(stack, client, tmp_path, job, folder):
    content = random.randbytes(9 * MIB + 1)
    (tmp_path / "site/deep").mkdir(parents=True)
    (tmp_path / "site/deep/big file").write_bytes(content)
    (tmp_path / "site/link").symlink_to("deep/big file")
    stack.tw("cp", "site", f"{job}:{folder}", cwd=tmp_path)
    if job != "bare":
        assert hashlib.sha256(content).hexdigest() in run_in(client, job, "sha256sum", "site/link")
    stack.tw("cp", f"{job}:{folder}/site", "back", "--task", 0, cwd=tmp_path)
    assert (tmp_path / "back/link").is_symlink()
    assert (tmp_path / "back/link").read_bytes() == content
    assert {e.data["direction"] for e in events(client, job, "task.copy")} == {"upload", "download"}


def test_a_copy_stays_in_the_container_and_has_only_the_rights_of_its_user(client, tmp_path):
    (tmp_path / "note").write_bytes(bytes(5 * MIB))
    client.tasks.upload("bare", 0, tmp_path / "note", "/../data/root/data/moved")
    pid = tasks_of(client, "bare")[0].pid
    assert os.stat(f"/proc/{pid}/root/data/moved").st_uid == 1000
    for path, cause in [("/private", "Permission denied"), (f"/data/root{tmp_path}", "No such")]:
        with pytest.raises(Refusal, match=f"in the task: {path}: {cause}"):
            client.tasks.download("bare", 0, path, tmp_path / "taken")
    with pytest.raises(Refusal, match="in the task: /note: Permission denied"):
        client.tasks.upload("bare", 0, tmp_path / "note", "/")
    assert os.listdir(tmp_path) == ["note"]


@pytest.mark.parametrize("paths", [("a", "b"), ("plain:a", "boxed:b"), ("missing", "plain:")])
def test_a_copy_with_bad_paths_exits_with_2(stack, tmp_path, paths):
    assert stack.tw("cp", *paths, check=False, cwd=tmp_path).returncode == 2


@pytest.mark.parametrize("kind", ["plain", "boxed"])
def test_debug_opens_a_copy_of_a_crashing_task_and_removes_it(stack, client, busybox, kind):
    job = f"crashing-{kind}"
    spec = NAP | {
        "kind": "job",
        "name": job,
        "command": ["sh", "-c", "test -e $DATA/repaired && exec sleep 600"],
        "env": {"DATA": "${volumes.data}"},
        "files": {"app.conf": {"text": "from the job"}},
        "volumes": {"data": {"path": "/data", "size": "1Mi"}},
        "stop": {"timeout": "100ms"},
    }
    client.jobs.apply(spec | ({"image": busybox} if kind == "boxed" else {}))
    wait_until(lambda: any(task.restarts for task in tasks_of(client, job)))
    with Keyboard(stack, "debug", job, "--task", 0, "-t", "--", "sh") as user:
        user.type("cat app.conf; touch $DATA/repaired; stty size\r")
        user.sees("from the job30 100")
        wait_until(lambda: "while `tw debug` is open" in tasks_of(client, job)[0].reason)
        with (
            client.tasks.open(job, 0, ["true"], debug=True) as second,
            pytest.raises(Refusal, match="open already"),
        ):
            output_of(second)
        assert tasks_of(client, job)[0].state == "restarting"
        user.type("exit 3\r")
        assert user.exit_code() == 3
    assert not list(stack.folder.glob("hosts/*/attempts/*/parts/*"))
    wait_until(lambda: tasks_of(client, job)[0].healthy)
    assert len(events(client, job, "task.debug")) == 2


def test_a_copy_of_a_task_that_cannot_start_ends_when_the_job_is_stopped(stack, client, busybox):
    job = {"kind": "job", "name": "typo", "image": busybox, "command": ["no-such-program"]}
    client.jobs.apply(job)
    wait_until(lambda: any("cannot start" in task.reason for task in tasks_of(client, "typo")))
    assert stack.tw("debug", "typo", "-i", "--", "cat", input="through").stdout == "through"
    marker = str(random.randrange(10**8, 10**9))
    with client.tasks.open("typo", 0, ["sleep", marker], debug=True) as stream:
        wait_until(lambda: is_running(marker))
        client.jobs.stop("typo")
        with pytest.raises(Refusal, match="it was stopped, and its copy with it"):
            output_of(stream)
    assert not is_running(marker)
    assert not [mount for mount in images.mounts_under(stack.folder) if "_debug" in str(mount)]


def test_streams_are_for_those_who_may_exec_and_end_with_their_token(stack, client, tmp_path):
    client.entitlements.apply({"name": "rival", "share": "default"})
    logged = len(list(client.events.list(job="plain")))
    for token, refusal in [
        (client.tokens.create("reader").token, Forbidden),
        (client.tokens.create("host", host="host-1").token, Forbidden),
        (client.tokens.create("operator", entitlement="rival").token, (Forbidden, NotFound)),
        ("twt_wrong", Unauthenticated),
    ]:
        with Client(stack.env["TW_URL"], token) as other:
            for act in (
                partial(other.tasks.open, "plain", 0, ["true"]),
                partial(other.tasks.open, "plain", 0, ["true"], debug=True),
                partial(other.tasks.download, "plain", 0, ".", tmp_path),
                partial(other.tasks.upload, "plain", 0, tmp_path, "."),
            ):
                with pytest.raises(refusal):
                    act()
    assert len(list(client.events.list(job="plain"))) == logged
    made = client.tokens.create("operator")
    with (
        Client(stack.env["TW_URL"], made.token) as operator,
        operator.tasks.open("plain", 0, ["cat"]) as stream,
    ):
        client.tokens.revoke(made.id)
        with pytest.raises(Unauthenticated):
            output_of(stream)


def test_a_task_with_added_capabilities_is_entered_only_by_an_admin(stack, client, busybox):
    roll_out(client, NAP | {"name": "raw", "image": busybox, "capabilities": {"add": ["NET_RAW"]}})
    token = client.tokens.create("operator").token
    for options in ([], ["-t"]):
        failed = stack.tw("exec", "raw", *options, "--", "true", token=token, check=False)
        assert failed.returncode == 1 and "only an admin" in failed.stderr
    client.jobs.stop("raw")


@contextlib.contextmanager
def another_server(stack, claims, **settings):
    """Yields the port of a server that no agent knows. Settings may refer to `{port}`."""
    port = claims.port()
    env = psutil.Process(stack.pids()["server"]).environ()
    env |= {"TW_LISTEN": f"127.0.0.1:{port}", "TW_GATEWAY_LISTEN": f"127.0.0.1:{claims.port()}"}
    env |= {name: value.format(port=port) for name, value in settings.items()}
    with psutil.Popen([TW, "server"], env=env) as server:
        try:
            wait_until(lambda: any(c.laddr[1] == port for c in server.net_connections()))
            yield port
        finally:
            server.terminate()


def test_a_server_that_agents_do_not_list_is_reached_by_its_own_url(stack, client, claims):
    with another_server(stack, claims, TW_SERVER_URL="http://127.0.0.1:{port}") as port:
        env = {"TW_URL": f"http://127.0.0.1:{port}"}
        assert "/dev/pts/" in stack.tw("exec", "plain", "-t", "--", "tty", env=env).stdout


def test_an_agent_without_streams_takes_short_input_and_is_named_otherwise(stack, client):
    url = psutil.Process(stack.pids()["server"]).environ()["TW_DATABASE_URL"]
    with psycopg.connect(url, autocommit=True) as database:
        (features,) = database.execute("SELECT features FROM hosts").fetchone()
        database.execute("UPDATE hosts SET features = '{}'")
        try:
            assert stack.tw("exec", "plain", "-i", "--", "cat", input="short").stdout == "short"
            failed = stack.tw("exec", "plain", "-i", "--", "cat", input="x" * 2 * MIB, check=False)
            assert failed.returncode == 1 and "host-1 is too old" in failed.stderr
            with pytest.raises(Conflict, match="host-1 is too old"):
                client.tasks.usage_history("plain", 0)
        finally:
            database.execute("UPDATE hosts SET features = %s", [features])


def test_usage_and_oom_kills_are_in_top_in_the_history_and_in_prometheus(stack, client, busybox):
    hold = "head -c 20000000 /dev/zero >/dev/shm/held; while :; do :; done"
    small = {"image": busybox, "resources": {"cpu": 0.1, "memory": "48Mi"}}
    roll_out(client, small | {"name": "busy", "command": ["sh", "-c", hold]})
    greedy = small | {"kind": "job", "name": "greedy", "command": ["tail", "/dev/zero"]}
    client.jobs.apply(greedy | {"resources": {"cpu": 0.5, "memory": "16Mi"}})
    wait_until(lambda: any((t.memory or 0) > 19 * MIB for t in client.tasks.usage("busy")))
    wait_until(lambda: any((t.oom_kills or 0) >= 2 for t in client.tasks.usage("greedy")))
    (top,) = stack.tw_json("job", "top", "busy")
    assert (top["index"], top["oom_kills"], top["memory_requested"]) == (0, 0, 48 * MIB)
    assert 0 < top["cpu"] < 0.3 and 19 * MIB < top["memory"] < 48 * MIB
    assert "of 48Mi" in stack.tw("job", "top", "busy").stdout
    assert client.tasks.usage_history("busy", 0)[-1].memory > 19 * MIB

    def exported(http, **query):
        lines = http.get("/metrics", params=query).text.splitlines()
        return dict(line.split() for line in lines if line.startswith("opentwine_task_"))

    labels = '{{entitlement="default",host="host-1",job_name="{}",task="0"}}'.format
    figures = exported(stack.http)
    assert float(figures["opentwine_task_memory_bytes" + labels("busy")]) > 19 * MIB
    assert float(figures["opentwine_task_cpu_cores" + labels("busy")]) < 0.3
    assert float(figures["opentwine_task_oom_kills_total" + labels("greedy")]) >= 2
    assert "busy" not in str(exported(stack.http, jobs="gre"))
    client.entitlements.apply({"name": "other", "share": "default"})
    for token in (None, client.tokens.create("reader", entitlement="other").token):
        with stack.http_as(token) as stranger:
            assert "busy" not in str(exported(stranger))
    for job in ("busy", "greedy"):
        client.jobs.stop(job)
