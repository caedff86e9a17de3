"""Containers and profiles through a real agent process."""

import pytest

from opentwine.host.containers import log_parts
from opentwine.host.logs import LogReader
from opentwine.schemas.task import Logs
from support.agent_rig import TOKEN, is_alive
from support.images import busybox_image, mounts_under, needs_containers
from support.waiting import wait_until

SERVICE = "trap 'exit 0' TERM; echo run >>/data/runs; cat /data/runs; sleep 1000 & wait"


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_image(tmp_path_factory.mktemp("busybox"), User="app")


def start_again(agent):
    """Waits for two heartbeats, so that the dead agent's open poll can no longer take a request."""
    beats = len(agent.server.heartbeats)
    agent.start_agent()
    wait_until(lambda: sum(bool(beat.get("usage")) for beat in agent.server.heartbeats[beats:]) > 1)


@needs_containers()
def test_a_container_outlives_its_agent_and_comes_back_after_a_boot(new_agent, busybox):
    agent = new_agent().start_agent()
    fetched = agent.call("FetchImage", job="db", image=busybox.name)
    assert fetched["digest"] == busybox.digest
    task = agent.task(
        SERVICE,
        image=busybox.name,
        volumes={"data": {"path": "/data"}},
        secrets={"key": {"file": "/run/key"}},
        health={"command": ["test", "-s", "/data/runs"], "interval": "500ms", "timeout": "30s"},
        on_host_lost="replace",
        launch={"image_digest": busybox.digest, "secrets": {"key": "hush"}},
    )
    assert task.step("MakeRootFilesystem") == {"error": None}
    pid = task.start().until(state="running", healthy=True)["pid"]

    agent.kill_agent()
    start_again(agent)
    inside = task.ask("exec", command=["sh", "-c", "cat /run/key; env"]).finish()
    assert (inside.code, inside.text()[:4]) == (0, "hush")
    assert TOKEN not in inside.text()
    assert (task.report["pid"], task.report["restarts"]) == (pid, 0)

    agent.cut_power()
    assert not is_alive(pid)
    start_again(agent)
    wait_until(task.logs, holds=lambda text: text == "run\n" * 3)
    task.stop().until(state="exited", exit_code=0)
    task.tear_down()
    assert mounts_under(agent.folder) == []


@needs_containers()
def test_running_out_of_memory_is_the_tasks_reason(agent, busybox):
    options = {"image": busybox.name, "type": "batch", "resources": {"cpu": 1, "memory": "32Mi"}}
    task = agent.run("exec dd if=/dev/zero of=/dev/null bs=200M", **options)
    task.until("ran out of memory", state="exited", exit_code=137)
    task.tear_down()


def test_a_dev_host_applies_a_profile_privately(agent):
    def apply(**request):
        return wait_until(
            lambda: agent.call("ApplyProfile", **request), holds=lambda o: o["state"] != "working"
        )

    outcome = apply(generation=1, profile={"name": "tuned", "sysctls": {"vm.swappiness": "3"}})
    assert (outcome["state"], outcome["private"]) == ("verified", True)
    copy = agent.folder / "profile/root/proc/sys/vm/swappiness"
    copy.write_text("99\n")
    wait_until(copy.read_text, holds=lambda text: text == "3\n")
    assert apply(generation=2)["state"] == "verified"


def test_a_follower_repeats_nothing_before_the_agent_has_rotated_the_log(tmp_path):
    log = tmp_path / "output.log"

    def rotate_as_conmon_does(text):
        (tmp_path / "new").write_text(f"time stdout F {text}\n")
        (tmp_path / "new").replace(log)

    for text in ("a", "b"):
        rotate_as_conmon_does(text)
        log_parts.keep_parts(log, Logs())
    reader = LogReader(tmp_path)
    assert reader.read() + reader.read() == [("stdout", b"a\n"), ("stdout", b"b\n")]
    rotate_as_conmon_does("c")
    assert reader.read() + reader.read() == [("stdout", b"c\n")]
    reader.close()
