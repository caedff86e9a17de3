"""Maintenances through a whole stack. The tests share it, and the last ones use its hosts up."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from opentwine.formats.documents import read_documents
from opentwine.sdk import Client, Controller, approve
from opentwine.sdk.worker import Gateway, serve_controller
from support.waiting import eventually, holds_for, wait_until

NAP = {"command": ["sleep", "3600"], "stop": {"delay": "0s"}}
STAYS = {"volumes": {"data": {"path": "/data"}}, "placement": {"max_per_host": 1}}
QUICK = {"max_unavailable": 1, "min_healthy": "0s"}


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=6, env={"TW_HISTORY_LIMIT": "60", "TW_LOST_AFTER": "5s"})


@pytest.fixture
def client(stack):
    with Client(stack.env["TW_URL"], stack.env["TW_TOKEN"]) as client:
        yield client
        for maintenance in client.maintenances.list(open_only=True):
            client.maintenances.cancel(maintenance.name)
        for job in client.jobs.list():
            client.jobs.delete(job.name, volumes=True)
        wait_until(lambda: not [*client.jobs.list()])


def deploy(client, name, count, **fields):
    client.jobs.apply({"kind": "job", "name": name, "count": count, "update": QUICK} | NAP | fields)
    assert client.jobs.wait(name, 120).healthy == count


def hosts_of(client, job):
    return [task.host for task in client.jobs.status(job).tasks]


def turns(client, name):
    return {turn.host: turn.state for turn in client.maintenances.status(name).hosts}


def define_action(stack, script):
    (stack.folder / "actions/patch-and-reboot").write_text(f"#!/bin/sh\n{script}\n")


def maintenance_file(**fields):
    return json.dumps({"kind": "maintenance", **fields})


@contextlib.contextmanager
def sampling(look):
    """Yields the list of what `look` returns, again and again, while the block runs."""
    samples, stop = [], threading.Event()

    def sample():
        while not stop.wait(0.05):
            samples.append(look())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
        assert thread.is_alive() and samples
    finally:
        stop.set()
        thread.join()


async def test_a_wave_outlives_the_control_plane_and_acts_once_on_each_empty_host(
    stack, client, tmp_path
):
    deploy(client, "db", 2, **STAYS)
    deploy(client, "web", 2)
    homes, log, release = hosts_of(client, "db"), tmp_path / "log", tmp_path / "release"
    define_action(stack, f"echo ran >> {log}; until [ -e {release} ]; do sleep 0.1; done")
    document = maintenance_file(name="patch", hosts=homes, run="patch-and-reboot")
    assert "job db: of its tasks, 2 stop in place" in stack.tw("plan", "-", input=document).stdout
    stack.tw("apply", "-", "--detach", input=document)

    wait_until(log.exists)
    (away,) = [host for host, state in turns(client, "patch").items() if state == "away"]
    assert client.hosts.status(away).state == "maintenance"
    assert [(task.job, task.state) for task in client.hosts.status(away).tasks] == [
        ("db", "stopped")
    ]
    workflow = (await stack.temporal_client(direct=True)).get_workflow_handle(
        f"maintain-host/patch/{away}"
    )

    async def has_continued_as_new():
        started = (await workflow.fetch_history()).events[0]
        return started.workflow_execution_started_event_attributes.continued_execution_run_id

    await eventually(has_continued_as_new)
    parts = ("postgres", "temporal", "scheduler")
    for part in parts:
        stack.crash(part)
    release.touch()
    for part in parts:
        stack.start(part)

    assert "unchanged" in stack.tw("apply", "-", input=document).stdout
    assert client.maintenances.status("patch").counts == {"done": 2}
    assert log.read_text() == "ran\n" * 2
    assert hosts_of(client, "db") == homes
    assert [client.jobs.summary(job).healthy for job in ("db", "web")] == [2, 2]


def test_two_drains_and_a_rollout_share_one_budget_until_a_deadline(stack, client):
    deploy(client, "db", 3, **STAYS)
    first, second, _ = hosts_of(client, "db")
    assert "drained" in stack.tw("host", "drain", first).stdout
    client.maintenances.drain([second])
    release = {"kind": "job", "name": "db", "count": 3, "update": QUICK, "env": {"RELEASE": "2"}}
    client.jobs.apply(release | NAP | STAYS)

    wait_until(lambda: len([*client.jobs.operations("db")]) == 2)
    waiting = stack.tw("host", "drain", second, "--timeout", "1s", check=False)
    assert waiting.returncode == 1 and "the budget is used up" in waiting.stderr
    states = {host["name"]: host["state"] for host in stack.tw_json("host", "list")}
    assert (states[first], states[second]) == ("drained", "draining")
    assert client.jobs.summary("db").healthy == 2

    stack.tw("host", "drain", second, "--deadline", "1s")
    assert client.jobs.summary("db").healthy == 1
    assert len([*client.events.list(job="db", kind="operations.forced")]) == 1
    assert stack.tw("host", "undrain", first, second).stdout.count("open to tasks") == 2
    done = client.jobs.wait("db", 120)
    assert (done.healthy, done.rollout.state) == (3, "succeeded")


async def test_a_controller_gets_notice_and_chooses_what_its_task_does(stack, client):
    class Stays(Controller):
        notices = ()

        def decide(self, request):
            self.notices = request.notices or self.notices
            return approve(request.pending, actions={n.id: "leave" for n in request.notices})

    controller, gateway = Stays(), Gateway.from_environment(stack.env)
    serving = asyncio.create_task(serve_controller(controller, "stays", gateway=gateway))
    try:
        await asyncio.to_thread(deploy, client, "cache", 1, controller={"name": "stays"})
        (task,) = client.jobs.status("cache").tasks
        fields = {"name": "switch", "hosts": [task.host], "impact": "network"}
        later = maintenance_file(**fields, start="2100-01-01T00:00:00Z")
        assert "starts at 2100-01-01" in stack.tw("apply", "-", input=later).stdout
        (notice,) = await eventually(lambda: controller.notices)
        assert (notice.tasks, notice.start.year, notice.impact) == ([0], 2100, "network")

        applied = await asyncio.to_thread(stack.tw, "apply", "-", input=maintenance_file(**fields))
        assert "waits for a person" in applied.stdout
        stack.tw("maintenance", "done", "switch", "--host", task.host)
        await eventually(lambda: client.maintenances.status("switch").state == "done")
        assert [(t.host, t.pid) for t in client.jobs.status("cache").tasks] == [
            (task.host, task.pid)
        ]
        client.jobs.delete("cache")
        await eventually(lambda: not [*client.jobs.list()])
    finally:
        serving.cancel()


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_no_redis_is_stopped_for_a_maintenance_while_a_replica_syncs(client):
    path = Path(__file__).parents[2] / "examples/redis.yaml"
    spec = read_documents(path.read_bytes(), path.name)[0].document()
    client.jobs.apply(spec | {"update": {"max_unavailable": 2, "min_healthy": "0s"}})
    client.jobs.wait("redis", 120)
    tasks = client.jobs.status("redis").tasks

    def redis(index, *words):
        where = ["-h", tasks[index].address, "-p", str(tasks[index].ports["redis"])]
        done = subprocess.run(["redis-cli", *where, *words], capture_output=True, text=True)
        return done.stdout.strip()

    wait_until(lambda: redis(0, "info").count("state=online") == 2)
    redis(0, "eval", "for i=1,1000 do redis.call('set',i,i) end", "0")
    # The primary puts off sending its data, so the replica syncs until the test says so.
    redis(0, "config", "set", "repl-diskless-sync-delay", "600")
    redis(2, "replicaof", "no", "one")
    redis(2, "set", "diverged", "1")
    redis(2, "replicaof", tasks[0].address, str(tasks[0].ports["redis"]))
    wait_until(lambda: "state=wait_bgsave" in redis(0, "info"))

    client.maintenances.apply({"name": "fix", "hosts": [tasks[0].host], "run": "noop"})
    wait_until(lambda: client.maintenances.status("fix").reason, holds=lambda r: "syncing" in r)
    pids = [task.pid for task in tasks]
    holds_for(lambda: [task.pid for task in client.jobs.status("redis").tasks] == pids, 1.5)

    redis(0, "config", "set", "repl-diskless-sync-delay", "0")
    wait_until(lambda: client.maintenances.status("fix"), holds=lambda m: m.state == "done")
    assert "role:slave" in redis(0, "info")
    wait_until(lambda: [redis(index, "dbsize") for index in range(3)] == ["1000"] * 3)


def test_a_data_center_is_retired_under_load_with_every_job_within_its_budget(stack, client):
    echo = "import socket,sys\ns=socket.create_server((sys.argv[1],int(sys.argv[2])))\n"
    echo += "while True: s.accept()[0].close()"
    serves = {
        "command": ["python3", "-Sc", echo, "${host.address}", "${ports.tcp}"],
        "ports": {"tcp": "auto"},
        "health": {"tcp": "tcp", "interval": "200ms"},
    }
    deploy(client, "front", 6, **serves)
    deploy(client, "cache", 3, **serves, volumes={"data": {"path": "/data", "movable": True}})
    deploy(client, "db", 3, **serves, **STAYS)
    doomed = {host.name for host in client.hosts.list(datacenter="dc-3")}
    assert all(doomed & set(hosts_of(client, job)) for job in ("front", "cache", "db"))
    known = {job: set() for job in ("front", "cache", "db")}

    def answering():
        for job, seen in known.items():
            tasks = client.jobs.status(job).tasks
            seen |= {(task.address, task.ports["tcp"]) for task in tasks if task.pid}
        return {job: sum(map(answers, seen)) for job, seen in known.items()}

    with sampling(answering) as samples:
        leave = {"selector": {"datacenter": "dc-3"}, "impact": "host_loss", "max_parallel": 2}
        client.maintenances.apply({"name": "leave", **leave})
        wait_until(lambda: not doomed & {*hosts_of(client, "front"), *hosts_of(client, "cache")})
        (stuck,) = [task for task in client.jobs.status("db").tasks if task.host in doomed]
        advice = f"tw job replace db --task {stuck.index} --discard-volume"
        assert advice in stack.tw("maintenance", "status", "leave").stdout
        assert stuck.healthy
        stack.tw(*advice.split()[1:])
        wait_until(lambda: client.maintenances.status("leave"), holds=lambda m: m.state == "done")
    fewest = {job: min(sample[job] for sample in samples) for job in known}
    assert fewest["front"] == 6 and fewest["cache"] >= 2 and fewest["db"] >= 2
    assert {host.name for host in client.hosts.list(state="retired")} == doomed
    assert answering() == {"front": 6, "cache": 3, "db": 3}


def answers(address):
    with contextlib.suppress(OSError), socket.create_connection(address, 5):
        return True
    return False


def test_hosts_that_never_return_are_flagged_halt_the_wave_and_can_be_retired(
    stack, client, tmp_path
):
    log = tmp_path / "log"
    log.touch()
    define_action(stack, f"echo ran >> {log}; exec sleep 3600")
    fields = {"run": "patch-and-reboot", "duration": "1s", "max_parallel": 2}
    client.maintenances.apply({"name": "bad", "hosts": ["host-1", "host-2", "host-4"], **fields})
    wait_until(lambda: log.read_text() == "ran\n" * 2)
    for host in ("host-1", "host-4"):
        stack.crash(host, power_off=True)

    wait_until(lambda: client.maintenances.status("bad"), holds=lambda m: m.state == "halted")
    assert turns(client, "bad") == {"host-1": "missing", "host-4": "missing", "host-2": "waiting"}
    wait_until(lambda: client.hosts.status("host-1").state == "lost")
    stack.tw("host", "retire", "host-1")
    wait_until(lambda: turns(client, "bad")["host-1"] == "retired")

    define_action(stack, f"echo fixed >> {log}")
    stack.start("host-4")
    stack.tw("maintenance", "resume", "bad")
    wait_until(lambda: client.maintenances.status("bad"), holds=lambda m: m.state == "done")
    assert turns(client, "bad") == {"host-1": "retired", "host-4": "done", "host-2": "done"}
    assert log.read_text() == "ran\nran\nfixed\n"
