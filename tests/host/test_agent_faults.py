"""An agent that is killed, rebooted, cut off, refused, or out of disk."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.agent_rig import AgentRig, StandInServer, is_alive
from support.waiting import holds_for, wait_until

SLEEP = "exec sleep 600"
NOTE_STARTS = f"echo $$ >> starts; {SLEEP}"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def starts(task):
    return [int(pid) for pid in task.read("starts").split()]


def kill_once_recorded(agent, *tasks):
    for task in tasks:
        record = agent.folder / "slots" / f"{task.job}.0.json"
        wait_until(lambda: str(task.report["serial"]) in record.read_text())  # noqa: B023
    agent.kill_agent()


def test_a_restarted_agent_adopts_tasks_finishes_stops_and_learns_exit_codes(new_agent):
    agent = new_agent().start_agent()
    service = agent.run(NOTE_STARTS, health={"command": ["true"], "timeout": "20s"})
    writer = agent.run(
        "until test -e go; do sleep 0.05; done; seq 200000; echo > written; exit 7",
        type="batch",
        logs={"max_size": "64Ki", "max_files": 2},
    )
    stubborn = agent.run(f"trap '' TERM; echo > up; {SLEEP}", stop={"timeout": "3s"})
    before = service.until(healthy=True)
    writer.until(state="running")
    stubborn.read("up")
    stubborn.stop()
    kill_once_recorded(agent, service, writer)

    (writer.work / "go").touch()
    writer.read("written")
    seen = len(service.history())
    agent.start_agent()

    writer.until(state="exited", exit_code=7)
    stubborn.until(state="exited", exit_code=137)
    since = service.history()[seen:]
    assert since and all(r["healthy"] and r["pid"] == before["pid"] for r in since)
    assert since[0]["uptime"] > before["uptime"]
    assert service.report["serial"] > before["serial"]
    assert starts(service) == [before["pid"]]
    assert writer.logs(tail=2) == "199999\n200000\n"
    parts = list((agent.folder / "logs" / writer.work.parent.name).iterdir())
    assert len(parts) == 2 and all(part.stat().st_size <= 64 * 1024 for part in parts)


def test_without_a_server_tasks_restart_except_those_that_could_have_been_fenced(new_agent):
    agent = new_agent().start_agent()
    free = agent.run(NOTE_STARTS)
    kept, fenced = (agent.run(NOTE_STARTS, on_host_lost="wait") for _ in range(2))
    batch = agent.run(NOTE_STARTS, type="batch")
    for task in (free, kept, fenced, batch):
        task.until(state="running")
        starts(task)

    agent.server.down = True
    agent.kill_agent()
    os.kill(starts(kept)[0], signal.SIGKILL)
    agent.start_agent()
    wait_until(lambda: len(starts(kept)) == 2)  # An agent's crash does not count as a reboot.

    agent.cut_power()
    assert not is_alive(starts(free)[0])
    agent.start_agent()
    wait_until(lambda: len(starts(free)) == 2)
    agent.kill_agent()
    os.kill(starts(free)[1], signal.SIGKILL)
    agent.start_agent()  # The second agent of this boot has not checked in either.
    wait_until(lambda: len(starts(free)) == 3)
    holds_for(lambda: (len(starts(kept)), len(starts(fenced))) == (2, 1), 0.5)

    agent.server.unconfirmed = [fenced.job]
    agent.server.down = False
    wait_until(lambda: len(starts(kept)) == 3)
    holds_for(lambda: len(starts(fenced)) == 1, 0.5)

    agent.server.tear_down = [{"job": fenced.job, **fenced.id}]
    agent.server.unconfirmed = []
    fenced.until(state="exited", restarts=0)
    batch.until("host restarted", state="exited", exit_code=None)
    assert len(starts(batch)) == 1


def test_a_task_whose_record_is_lost_never_runs_twice(new_agent):
    agent = new_agent().start_agent()
    same, replaced = agent.run(NOTE_STARTS), agent.run(NOTE_STARTS)
    (kept,), (old,) = starts(same), starts(replaced)
    agent.kill_agent()
    for record in agent.folder.glob("slots/*.json"):
        record.write_text("{")
    agent.server.reports.clear()
    agent.start_agent()
    same.start().until(state="running", pid=kept)
    assert is_alive(old)
    agent.run(SLEEP, job=replaced.job, generation=2).until(state="running")
    assert not is_alive(old) and starts(same) == [kept]


def test_the_agent_fails_over_to_the_next_server(new_agent):
    agent = new_agent()
    with contextlib.closing(StandInServer(agent.server.gateway_port)) as first:
        agent.env["TW_URL"] = f"{first.url}, {agent.server.url}/"
        agent.start_agent()
        wait_until(lambda: first.heartbeats)
    agent.run(SLEEP).until(healthy=True)
    assert first.enrolments[0]["facts"]["cpu_milli"] == 1000 * len(os.sched_getaffinity(0))


def test_the_agent_fails_over_to_the_next_gateway(new_agent, temporal, claims):
    agent = new_agent(TW_TEMPORAL_ADDRESS=f"127.0.0.1:{claims.port()},{temporal.address}")
    agent.start_agent().run(SLEEP).until(healthy=True)


def test_a_refused_agent_says_why_and_never_polls(new_agent, temporal):
    agent = new_agent()
    agent.server.refusal = "another agent has that name"
    assert agent.start_agent().process.wait(90) == 1
    assert "another agent has that name" in agent.log.read_text()
    assert "Traceback" not in agent.log.read_text()
    assert temporal.last_poll(f"host/{agent.name}") == 0


def test_an_action_runs_once_and_outlasts_the_agent_and_a_reboot(new_agent, tmp_path):
    scripts = {
        "patch": f"env >> {tmp_path}/env; until test -e {tmp_path}/go; do sleep 0.05; done",
        "reboot": SLEEP,
        "broken": "echo no net >&2; exit 9",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    agent = new_agent(TW_AGENT_ACTIONS=str(tmp_path)).start_agent()

    def poll(action):
        return agent.call("RunAction", id=f"m/{action}", action=action)

    def outcome(action):
        return wait_until(lambda: poll(action), holds=lambda o: o["state"] != "running")

    assert outcome("broken") == {
        "state": "failed",
        "detail": "broken exited with code 9: no net",
    }
    assert "defines no action" in outcome("../patch")["detail"]
    assert poll("patch")["state"] == poll("reboot")["state"] == "running"
    assert agent.server.enrolments[0]["actions"] == sorted(scripts)
    agent.kill_agent()
    (tmp_path / "go").touch()
    agent.start_agent()
    assert outcome("patch")["state"] == "succeeded"
    assert poll("reboot")["state"] == "running"
    agent.cut_power()
    agent.start_agent()
    assert outcome("reboot")["state"] == outcome("patch")["state"] == "succeeded"
    env = (tmp_path / "env").read_text()
    assert env.count("\nPWD=") + env.startswith("PWD=") == 1 and "TW_" not in env


def test_a_dev_host_applies_a_profile_to_its_private_copy(agent):
    profile = {"name": "p", "transparent_hugepages": "never"}
    outcome = agent.call("ApplyProfile", generation=1, profile=profile)
    assert outcome == {"state": "verified", "detail": "", "private": True}
    setting = agent.folder / "profile/root/sys/kernel/mm/transparent_hugepage/enabled"
    applied = setting.read_text()
    setting.write_text("[always] madvise never\n")
    wait_until(lambda: setting.read_text() == applied)


@needs_root
def test_a_full_disk_is_named_and_crashed_tasks_still_restart(call_host, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        with contextlib.closing(AgentRig(disk / "state", call_host, tmp_path / "log")) as agent:
            task = agent.start_agent().run("yes")
            pid = task.until(healthy=True)["pid"]
            task.ask("exec", command=["true"]).finish()
            filling = ["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"]
            assert b"No space" in subprocess.run(filling, capture_output=True).stderr

            os.kill(pid, signal.SIGTERM)
            task.until(state="running", restarts=1, exit_code=143)
            late = agent.task(SLEEP, files={"settings": {"text": "x" * 50_000}})
            assert late.step("StartTasks") == {"error": "the host's disk is full"}
            late.until("the host's disk is full", state="backoff")

            task.step("StopTasks")
            task.until(state="exited")
            for big in (disk / "filler", *disk.glob("state/logs/*/*")):
                big.unlink()
            late.until(healthy=True)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@needs_root
def test_outside_the_dev_stack_a_process_is_unprivileged_and_cannot_read_the_agent(new_agent):
    # pytest's own folders are closed to other users.
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    try:
        agent = new_agent(folder / "state", TW_AGENT_DEV="0", TW_AGENT_PROCESS_DRIVER="1")
        task = agent.start_agent().run(
            f"id -u > ${{volumes.data}}/uid && cat key > /dev/stdout && echo > up; {SLEEP}",
            volumes={"data": {"path": "/data"}},
            secrets={"key": {"file": "key"}},
            launch={"secrets": {"key": "hush\n"}},
        )
        task.read("up")
        nobody = f"{pwd.getpwnam('nobody').pw_uid}\n"
        assert (agent.folder / f"volumes/{task.job}.0.0/data/uid").read_text() == nobody
        assert task.ask("exec", command=["id", "-u"]).finish().text() == nobody
        record = agent.folder / "slots" / f"{task.job}.0.json"
        assert record.exists()
        assert task.ask("exec", command=["test", "-r", str(record)]).finish().code == 1
        agent.cut_power()
    finally:
        shutil.rmtree(folder)


def test_the_process_driver_is_off_unless_it_is_turned_on(new_agent):
    agent = new_agent(TW_AGENT_DEV="0").start_agent()
    agent.run(SLEEP).until("process driver is off", state="backoff")
    assert "process" not in agent.server.enrolments[0]["drivers"]


def test_a_folder_of_the_first_format_is_still_read(new_agent):
    agent = new_agent()
    shutil.copytree(Path(__file__).with_name("agent_folder_1"), agent.folder)
    agent.start_agent().task(SLEEP, job="store", generation=3).until(healthy=True, restarts=1)
    wait_until((agent.folder / "volumes/store.0.1/data/seen").read_text, ignoring=OSError)
    agent.run(SLEEP, job="store", generation=2).until(state="exited", pid=None)
    assert agent.server.enrolments[0]["agent_id"] == (agent.folder / "agent_id").read_text().strip()
