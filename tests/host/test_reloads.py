"""A real agent reloads processes and containers."""

import pytest

from support import images
from support.waiting import wait_until

HUP = {"on_change": {"signal": "HUP"}}
# The child would die of the signal, if it were sent to more than the first process.
SHOW_ON_HUP = "trap 'cat a b' HUP; sleep 600 & echo up; while kill -0 $!; do sleep 0.05; done"


def give(task, version, texts, **launch):
    stored = task.rig.server.launches[task.key]
    for path, text in texts.items():
        stored["spec"]["files"][path]["text"] = text
    stored.update(launch, files_version={"spec": version})
    assert task.step("ReloadTasks") == {"error": None}


def start(agent, script, files, launch=(), **spec):
    launch = {"files_version": {"spec": "1"}, **dict(launch)}
    task = agent.run(script, files=files, launch=launch, **spec)
    task.until(healthy=True, loaded={"spec": "1"})
    return task


def test_files_that_change_together_give_one_signal_and_survive_the_agent(new_agent):
    agent = new_agent().start_agent()
    task = start(agent, SHOW_ON_HUP, {"a": {"text": "", **HUP}, "b": {"text": "", **HUP}})
    pid = task.report["pid"]
    give(task, "2", {"a": "a2\n", "b": "b2\n"})
    task.until(loaded={"spec": "2"})
    give(task, "3", {})
    task.until(loaded={"spec": "3"})
    agent.kill_agent()
    agent.start_agent()
    give(task, "4", {"b": "b4\n"})
    task.until(loaded={"spec": "4"}, pid=pid, restarts=0)
    wait_until(task.logs, holds=lambda text: text.split() == ["up", "a2", "b2", "a2", "b4"])


def test_a_failed_command_is_reported_and_going_back_runs_it_again(agent):
    action = {"command": ["sh", "-c", "cat conf >>tried; grep -q good conf"]}
    task = start(agent, "sleep 600", {"conf": {"text": "good\n", "on_change": action}})
    give(task, "2", {"conf": "bad\n"})
    task.until(reload_error="its on_change command failed: the command exited with code 1")
    give(task, "1", {"conf": "good\n"})
    assert "reload_error" not in task.until(loaded={"spec": "1"}, restarts=0)
    assert task.read("tried").endswith("bad\ngood\n")


def test_a_reload_is_not_done_until_the_health_check_passes_again(agent):
    health = {"command": ["grep", "-q", "good", "conf"], "interval": "1h", "timeout": "30s"}
    files = {"conf": {"text": "good", "on_change": "ignore"}}
    task = start(agent, "sleep 600", files, health=health)
    give(task, "2", {"conf": "bad"})
    report = wait_until(lambda: task.report, holds=lambda report: "reload_error" in report)
    assert "health check fails after the reload" in report["reload_error"]
    assert report["loaded"]["spec"] == "1"


def test_a_task_that_keeps_crashing_starts_with_the_new_files(agent):
    files = {"conf": {"text": "bad", **HUP}}
    launch = {"files_version": {"spec": "1"}}
    task = agent.run("grep -q good conf && exec sleep 600", files=files, launch=launch)
    task.until(state="backoff")
    give(task, "2", {"conf": "good"})
    task.until(healthy=True, loaded={"spec": "2"})


@images.needs_containers()
@pytest.mark.parametrize("folder", ["/etc/app", "/data"], ids=["in its root", "in a volume"])
def test_a_read_only_container_is_given_a_new_file_and_secret(agent, tmp_path, folder):
    image = images.busybox_image(tmp_path / "image")
    digest = agent.call("FetchImage", job="any", image=image.name)["digest"]
    task = start(
        agent,
        f"cd {folder}; echo mine 2>/dev/null >a; {SHOW_ON_HUP}",
        {f"{folder}/a": {"text": "a1\n", **HUP}},
        {"image_digest": digest, "secrets": {"key": "b1\n"}, "volume_id": 1},
        image=image.name,
        user="1000",
        read_only=True,
        stop={"timeout": 0},
        secrets={"key": {"file": f"{folder}/b", **HUP}},
        volumes={"data": {"path": "/data"}},
    )
    for version in "23":
        give(task, version, {f"{folder}/a": f"a{version}\n"}, secrets={"key": f"b{version}\n"})
        task.until(loaded={"spec": version}, restarts=0)
    wait_until(task.logs, holds=lambda text: text.split() == ["up", "a2", "b2", "a3", "b3"])
    task.tear_down()


@images.needs_containers()
def test_a_sidecar_sees_the_new_file_and_only_the_main_process_is_signalled(agent, tmp_path):
    image = images.busybox_image(tmp_path / "image")
    digest = agent.call("FetchImage", job="any", image=image.name)["digest"]
    copy = "trap exit HUP; while :; do cp /conf /shared/a; sleep 0.1; done"
    task = start(
        agent,
        "until grep new /shared/a; do sleep 0.1; done; exec sleep 600",
        {"/conf": {"text": "old\n", **HUP}},
        {"image_digest": digest},
        image=image.name,
        scratch={"shared": "/shared"},
        sidecars=[{"name": "copy", "command": ["sh", "-c", copy], "stop": {"timeout": 0}}],
        stop={"timeout": 0},
    )
    give(task, "2", {"/conf": "new\n"})
    wait_until(lambda: "new" in task.logs())
    assert task.until(loaded={"spec": "2"})["parts"][0]["restarts"] == 0
    task.tear_down()
