"""`tw dev` from outside: what it starts, and that it leaves nothing behind."""

import signal
import socket

import psutil
import pytest

from opentwine.workers.dev.processes import is_alive
from support.waiting import wait_until

# The second sleep leaves its session and its parent, as a daemon would.
JOB = """
kind: job
name: sleeper
count: 1
command: [sh, -c, "(setsid sleep 3000 &); exec sleep 3001"]
"""


def deploy(stack):
    (stack.folder / "job.yaml").write_text(JOB)
    stack.tw("apply", stack.folder / "job.yaml")
    return running_task(stack)


def running_task(stack):
    def task():
        (found,) = stack.get("jobs/sleeper")["tasks"]
        assert found["state"] == "running" and psutil.pid_exists(found["pid"]), found
        return found["host"], psutil.Process(found["pid"])

    return wait_until(task)


def everything_in(stack):
    return psutil.Process(stack.process.pid).children(recursive=True)


def host_states(stack):
    return {host["name"]: host["state"] for host in stack.get("hosts")}


def test_a_ready_stack_has_six_healthy_hosts_and_keeps_its_folder_to_itself(stack):
    assert host_states(stack) == {f"host-{n}": "healthy" for n in range(1, 7)}
    assert (stack.folder / "env").stat().st_mode & 0o777 == 0o600
    assert stack.http.get(stack.env["TW_TEMPORAL_UI_URL"]).status_code == 200

    second = stack.tw("dev", "--dir", stack.folder, check=False)
    assert second.returncode == 1 and "already running" in second.stderr
    assert (stack.folder / "env").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["host-7"], "host-6"), (["postgres", "--power-off"], "--power-off is for hosts")],
)
def test_a_wrong_crash_is_refused(stack, arguments, cause):
    refused = stack.tw("dev", "crash", *arguments, "--dir", stack.folder, check=False)
    assert refused.returncode == 2 and cause in refused.stderr
    assert all(stack.pids().values())


def test_crash_says_when_there_is_no_stack(stack, tmp_path):
    refused = stack.tw("dev", "crash", "server", "--dir", tmp_path, check=False)
    assert refused.returncode == 1 and "no dev stack" in refused.stderr


def test_every_part_can_be_crashed_and_started(new_stack, tmp_path):
    fleet = tmp_path / "fleet.csv"
    fleet.write_text(
        "name,kind,datacenter,cpu,memory\nalpha,real,east,8,16Gi\n"
        "beta,simulated,west,0,1Gi\ngamma,inventory,west,0,1Gi\n"
    )
    stack = new_stack(fleet=fleet, shards=2, servers=2)
    assert host_states(stack) == dict.fromkeys(["alpha", "beta", "gamma"], "healthy")
    _, task = deploy(stack)

    before = stack.pids()
    assert set(before) == {
        *("postgres", "temporal", "server", "server-2", "scheduler", "scheduler-2"),
        *("simulated", "alpha"),
    }
    stack.tw("dev", "crash", "shard-2", "--dir", stack.folder)
    assert stack.pids() == before | {"scheduler-2": None}
    for name in before:
        stack.crash(name)
    assert not any(map(psutil.pid_exists, before.values()))
    for name in list(before)[:-1]:
        stack.start(name)
    stack.tw("dev", "--dir", stack.folder, "start", "alpha")
    assert all(stack.pids().values())
    assert running_task(stack) == ("alpha", task)

    stack.tw("dev", "crash", "alpha", "--power-off", "--dir", stack.folder)
    assert not is_alive(task)

    processes = everything_in(stack)
    assert stack.down(signal.SIGHUP) == 0
    assert not list(filter(is_alive, processes))


@pytest.mark.slow
def test_a_killed_stack_is_cleaned_up_and_a_stopped_one_leaves_nothing(new_stack):
    stack = new_stack(hosts=1)
    _, task = deploy(stack)
    env, orphans = stack.env, everything_in(stack)
    assert task in orphans
    stack.down(signal.SIGKILL)
    wait_until(lambda: not (stack.folder / "env").exists())

    stack.options = {}
    stack.up()
    assert not list(filter(is_alive, orphans))
    assert stack.env == env
    assert host_states(stack) == {"host-1": "healthy"}

    _, task = running_task(stack)
    processes = everything_in(stack)
    assert task in processes
    assert stack.down(signal.SIGINT) == 0
    assert not list(filter(is_alive, processes))
    assert not (stack.folder / "env").exists()


@pytest.mark.slow
def test_a_stack_stopped_while_starting_leaves_nothing(new_stack):
    stack = new_stack(hosts=1, wait=False)
    wait_until((stack.folder / "logs/temporal.log").exists)
    processes = wait_until(lambda: everything_in(stack))
    assert stack.down(signal.SIGTERM) == 0
    assert not list(filter(is_alive, processes))
    assert host_states(stack.up()) == {"host-1": "healthy"}


@pytest.mark.slow
def test_a_host_in_a_namespace_can_be_cut_off_and_come_back(new_stack):
    stack = new_stack(hosts=2, namespaces=True)
    unused_port = (stack.network.address_of("host-2"), 9)
    stack.network.partition("host-2")
    with pytest.raises(OSError, match=r"timed out|No route"):
        socket.create_connection(unused_port, timeout=1)
    wait_until(lambda: host_states(stack), holds=lambda now: now["host-2"] in ("suspect", "lost"))
    stack.network.heal("host-2")
    wait_until(lambda: host_states(stack), holds=lambda now: set(now.values()) == {"healthy"})
