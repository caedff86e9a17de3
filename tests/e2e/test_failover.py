"""Hosts that are cut off for real, each in a network namespace of its own."""

import os
import subprocess
import sys

import pytest

from support.waiting import holds_for, wait_until
from support.witness import Witness, pids

HOSTS = 4
TIMES = {"TW_HEARTBEAT_INTERVAL": "500ms", "TW_SUSPECT_AFTER": "4s", "TW_LOST_AFTER": "6s"}


@pytest.fixture(scope="module")
def region(new_module_stack):
    return new_module_stack(hosts=HOSTS, namespaces=True, env=TIMES)


def states(region):
    return {host["name"]: host["state"] for host in region.get("hosts")}


def wait_healthy(region):
    wait_until(lambda: states(region), holds=lambda found: set(found.values()) == {"healthy"})


def endpoints(region, job):
    return sorted(each["host"] for each in region.get(f"jobs/{job.name}/endpoints")["endpoints"])


def test_a_partitioned_host_loses_its_tasks_but_an_at_most_one_task_waits(region, tmp_path):
    lock = Witness(region, tmp_path, "lock", count=1, on_host_lost="wait")
    host = lock.deploy(1)["tasks"][0]["host"]
    web = Witness(region, tmp_path, "web", count=3, placement={"max_per_host": 1})
    assert host in [task["host"] for task in web.deploy(1)["tasks"]]
    assert region.tw("host", "fence", host, check=False).returncode == 1

    region.network.partition(host)
    web.wait(lambda s: s["healthy"] == 3 and host not in [task["host"] for task in s["tasks"]])
    assert host not in endpoints(region, web)
    lock.wait(lambda status: f"tw host fence {host}" in status["waiting"])
    assert (endpoints(region, lock), lock.starts(1)) == ([], [0])

    region.network.heal(host)
    wait_until(lambda: [line[3] for line in web.lines() if line[0] == "down"] == [host])
    lock.wait(lambda status: status["healthy"] == 1 and not status["waiting"])
    assert lock.starts(1) == [0]

    region.crash(host, power_off=True)
    lock.wait(lambda status: "fence" in status["waiting"])
    region.tw("host", "fence", host)
    lock.wait(lambda status: status["healthy"] == 1)
    region.start(host)
    wait_healthy(region)
    holds_for(lambda: [line[3] for line in lock.lines()].count(host) == 1, 2)


def test_tasks_keep_their_pids_and_stay_in_discovery_when_their_agent_restarts(region, tmp_path):
    job = Witness(region, tmp_path, "kept", count=1, on_host_lost="wait")
    before = job.deploy(1)
    host = before["tasks"][0]["host"]
    region.crash(host)
    assert endpoints(region, job) == [host]
    region.start(host)
    wait_healthy(region)
    assert pids(job.wait(lambda status: status["healthy"] == 1)) == pids(before)
    assert job.starts(1) == [0]


def test_the_brake_stops_failover_when_most_hosts_vanish_together(region, tmp_path):
    job = Witness(region, tmp_path, "braked", count=3)
    before = job.deploy(1)
    cut_off = [f"host-{n}" for n in range(1, HOSTS)]
    for host in cut_off:
        region.network.partition(host)
    wait_until(lambda: region.get("failover")["brake"])
    holds_for(lambda: "lost" not in states(region).values(), 5)
    for host in cut_off:
        region.network.heal(host)
    wait_healthy(region)
    wait_until(lambda: not region.get("failover")["brake"])
    assert pids(job.status()) == pids(before)


def test_a_second_agent_with_a_taken_name_is_refused(region, tmp_path):
    settings = {
        "TW_URL": region.env["TW_URL"],
        "TW_TOKEN": region.token("host", host="host-1"),
        "TW_AGENT_NAME": "host-1",
        "TW_AGENT_DIR": str(tmp_path),
        "TW_AGENT_DEV": "1",
        "PATH": os.environ["PATH"],
    }
    command = [sys.executable, "-P", "-m", "opentwine.workers.agent"]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "another agent has the name host-1" in done.stderr
