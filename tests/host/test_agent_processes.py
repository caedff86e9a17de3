"""Whatever a health check, a command, an action or a download starts is ended with it."""

import asyncio
import itertools
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from opentwine.host import actions
from opentwine.host.health import probe_command
from opentwine.host.profiles import commands as profile_commands
from opentwine.host.profiles.kernel import ProfileError
from opentwine.schemas.messages.host_steps import RunAction
from support.agent_rig import is_alive
from support.containers import ContainerHost
from support.images import busybox_image, needs_containers
from support.waiting import eventually, wait_until

_DURATIONS = itertools.count(600)


class Sleepers:
    """A `sleep` command whose processes can be told from every other on the machine."""

    def __init__(self):
        self._argv = ["sleep", f"{next(_DURATIONS)}.{os.getpid()}"]
        self.sleep = " ".join(self._argv)
        # Leaves its session, its parent and its environment, and ignores SIGTERM.
        self.daemon = f"(setsid env -i sh -c \"trap '' TERM; exec {self.sleep}\" &)"

    def __call__(self):
        found = psutil.process_iter(["cmdline"])
        return [process.pid for process in found if process.info["cmdline"] == self._argv]


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_image(tmp_path_factory.mktemp("busybox"))


@pytest.fixture(params=["process", pytest.param("container", marks=needs_containers())])
def driver(request, busybox):
    """The fields that make a job use this driver."""
    fields = {"resources": {"cpu": 1}, "stop": {"timeout": "0s"}}
    return fields | ({"image": busybox.name} if request.param == "container" else {})


def test_a_health_check_that_times_out_leaves_no_process(agent, driver):
    sleepers = Sleepers()
    check = ["sh", "-c", f"{sleepers.daemon}; timeout 120 {sleepers.sleep} || exit 1"]
    health = {"command": check, "timeout": "700ms", "interval": "10ms", "grace": "0s"}
    task = agent.run("exec sleep 600", health=health, **driver)
    first = wait_until(sleepers, interval=0.02)
    task.until("no answer within 700ms")
    wait_until(lambda: not any(map(is_alive, first)))
    wait_until(sleepers, interval=0.02)
    task.tear_down()
    wait_until(lambda: not sleepers())


def test_a_command_ends_with_its_first_process_and_takes_the_others_along(agent, driver):
    sleepers = Sleepers()
    task = agent.run("exec sleep 600", **driver)
    pid = task.until(state="running")["pid"]
    script = f"{sleepers.daemon}; {sleepers.sleep} & sleep 0.2; echo done; exit 3"
    answer = task.ask("exec", command=["sh", "-c", script]).finish()
    assert (answer.code, answer.text(), sleepers()) == (3, "done\n", [])
    assert is_alive(pid)
    task.tear_down()


def test_an_interrupted_command_gets_sigterm_and_does_not_run_its_next_line(agent, driver):
    sleepers = Sleepers()
    task = agent.run("exec sleep 600", **driver)
    task.until(state="running")
    script = f"trap 'echo trapped > seen; exit' TERM; {sleepers.sleep}; echo next > seen"
    command = task.ask("exec", command=["sh", "-c", script])
    wait_until(sleepers)
    agent.server.unwanted.add(command.id)
    wait_until(lambda: not sleepers())
    seen = wait_until(lambda: task.ask("exec", command=["cat", "seen"]).finish().text("stdout"))
    assert seen == "trapped\n"
    task.tear_down()


@needs_containers()
def test_a_killed_agent_leaves_its_tasks_and_nothing_else(new_agent, busybox):
    agent, sleepers = new_agent().start_agent(), Sleepers()
    command = ["sh", "-c", f"{sleepers.daemon}; {sleepers.sleep}"]
    pids = []
    for fields in ({}, {"image": busybox.name, "resources": {"cpu": 1}}):
        task = agent.run("exec sleep 600", health={"command": command, "timeout": "1h"}, **fields)
        pids.append(task.until(state="running")["pid"])
        task.ask("exec", command=command)
    with socket.create_server(("127.0.0.1", 0)) as hung_registry:
        agent.run("true", image=f"127.0.0.1:{hung_registry.getsockname()[1]}/web:1")
        wait_until(sleepers, holds=lambda found: len(found) == 8)

        def downloads():
            children = psutil.Process(agent.process.pid).children(recursive=True)
            return [child.pid for child in children if child.name() == "skopeo"]

        (download,) = wait_until(downloads, ignoring=psutil.Error)
        agent.kill_agent()
        wait_until(lambda: not sleepers() and not is_alive(download), timeout=8)
    assert all(map(is_alive, pids))


@needs_containers()
async def test_checks_that_time_out_leave_no_zombie_or_cgroup_in_a_container(tmp_path, busybox):
    host, sleepers = ContainerHost(tmp_path / "agent", busybox), Sleepers()
    plan = host.plan("exec sleep 600")
    try:
        handle = await host.start(plan)
        check = ["sh", "-c", f"{sleepers.sleep} || exit 1"]
        command = await host.driver.exec_command(plan, handle, check)
        probe = asyncio.create_task(probe_command(command))
        await eventually(sleepers)
        assert command.cgroup.exists()
        probe.cancel()
        await eventually(lambda: not command.cgroup.exists() and not command.pid_file.exists())
        assert psutil.Process(handle["pid"]).children() == []
        await asyncio.wait([probe])
    finally:
        await host.close()


def test_tasks_can_still_be_stopped_after_the_process_driver_is_turned_off(new_agent):
    agent = new_agent().start_agent()
    task = agent.run("exec sleep 600")
    pid = task.until(state="running")["pid"]
    agent.kill_agent()
    agent.env["TW_AGENT_DEV"] = "0"
    agent.start_agent()
    task.stop().until(state="exited")
    assert not is_alive(pid)


async def test_an_action_whose_monitor_is_killed_is_not_left_running(tmp_path, monkeypatch):

    monkeypatch.setattr(actions, "SHUTDOWN_SECONDS", 0)
    sleepers = Sleepers()
    (tmp_path / "patch").write_text(f"#!/bin/sh\nexec {sleepers.sleep}\n")
    (tmp_path / "patch").chmod(0o755)
    runner, request = actions.Actions(tmp_path, tmp_path, "boot"), RunAction(id="1", action="patch")
    await runner.run(request)
    monitor = psutil.Process((await eventually(sleepers))[0]).ppid()
    os.kill(monitor, signal.SIGKILL)
    await eventually(lambda: runner.run(request), holds=lambda now: now.state == "failed")
    assert not sleepers() and not Path(f"/proc/{monitor}").exists()


def test_a_profiles_command_that_hangs_is_killed_with_its_children(monkeypatch):
    monkeypatch.setattr(profile_commands, "_LONGEST_SECONDS", 0.3)
    sleepers = Sleepers()
    with pytest.raises(ProfileError, match="did not finish"):
        profile_commands.run("sh", "-c", f"{sleepers.sleep}; true")
    wait_until(lambda: not sleepers())
