"""Init steps, sidecars and scratch folders, through a real agent."""

import os
import signal
import sys

import pytest

from support.agent_rig import is_alive
from support.images import busybox_image, mounts_under, needs_containers, needs_private_network
from support.waiting import wait_until

WAIT = "sleep 1000 & wait"
NOTES = "${volumes.data}/notes"


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_image(tmp_path_factory.mktemp("busybox")).name


@pytest.fixture(params=["process", pytest.param("container", marks=needs_containers())])
def job(request):
    """The fields of a job with each driver."""
    fields = {"volumes": {"data": {"path": "/data"}}, "scratch": {"tmp": "/shared"}}
    if request.param == "container":
        fields |= {"image": request.getfixturevalue("busybox"), "resources": {"cpu": 1}}
    return fields


def part(name, script, **fields):
    return {"name": name, "command": ["sh", "-c", script], "resources": {"cpu": 1}, **fields}


def noting(name):
    """A script that notes when it starts and when it is asked to stop."""
    return f"trap 'echo {name}-stop >>{NOTES}; exit 0' TERM; echo {name} >>{NOTES}; {WAIT}"


def notes_of(task):
    path = task.rig.folder / "volumes" / f"{task.job}.0.0" / "data" / "notes"
    return path.read_text().split() if path.exists() else []


def status_of(task, name):
    return next((each for each in task.report.get("parts", ()) if each["name"] == name), {})


def until_part(task, name, **fields):
    return wait_until(lambda: status_of(task, name), holds=lambda s: fields.items() <= s.items())


def test_steps_run_in_order_and_sidecars_surround_the_main_process(agent, job):
    second = "cat ${scratch.tmp}/made note >>" + NOTES + "; echo $A $B"
    task = agent.run(
        noting("main"),
        env={"A": "job", "B": "job"},
        files={"note": {"text": "file\n"}},
        init=[
            part("first", "echo made >${scratch.tmp}/made"),
            part("second", second, env={"B": "own"}),
        ],
        sidecars=[part(name, f"echo I am {name}; {noting(name)}") for name in "ab"],
        **job,
    )
    report = task.until(state="running", healthy=True)
    wait_until(lambda: len(notes_of(task)) == 5)
    assert [each["state"] for each in report["parts"]] == ["succeeded"] * 2 + ["running"] * 2

    report = task.stop().until(state="exited", exit_code=0)

    notes = notes_of(task)
    assert notes[:2] == ["made", "file"] and notes[5:] == ["main-stop", "b-stop", "a-stop"]
    assert [each["state"] for each in report["parts"]] == ["succeeded"] * 2 + ["stopped"] * 2
    task.tear_down()
    assert not task.work.parent.exists() and mounts_under(task.work.parent) == []
    logs = [task.logs(part=name) for name in (None, "second", "b")]
    assert logs == ["", "job own\n", "I am b\n"]


def test_a_sidecar_and_the_main_process_restart_without_each_other(agent, job):
    task = agent.run(
        WAIT, init=[part("once", f"echo once >>{NOTES}")], sidecars=[part("side", WAIT)], **job
    )
    main, side = task.until(state="running")["pid"], status_of(task, "side")["pid"]

    os.kill(side, signal.SIGKILL)
    side = until_part(task, "side", state="running", restarts=1, exit_code=137)["pid"]
    assert (task.report["pid"], task.report["restarts"], task.report["healthy"]) == (main, 0, True)

    os.kill(main, signal.SIGKILL)
    task.until(state="running", restarts=1)
    assert status_of(task, "side")["pid"] == side and notes_of(task) == ["once"]
    task.stop(kill_after=0).until(state="exited")
    assert not is_alive(side)
    task.tear_down()


def test_a_failing_step_is_tried_again_and_nothing_after_it_starts(agent):
    task = agent.run(
        WAIT,
        init=[part("good", "echo >>ran"), part("bad", "test -e mended || exit 3")],
        sidecars=[part("side", WAIT)],
    )
    reason = "It cannot start: its init step bad exited with code 3."
    task.until(state="backoff", cannot_start=True, reason=reason)
    wait_until(lambda: status_of(task, "bad")["restarts"])
    assert status_of(task, "side")["state"] == "waiting"

    (task.work / "mended").touch()

    task.until(state="running", healthy=True, restarts=0, cannot_start=False)
    assert task.read("ran") == "\n"
    task.tear_down()


def test_a_batch_task_fails_with_its_step_and_ends_in_spite_of_its_sidecar(agent):
    failing = agent.run("echo ran", type="batch", init=[part("bad", "exit 3")])
    stubborn = part("side", f"trap '' TERM; echo >ready; {WAIT}", stop={"timeout": "100ms"})
    script = "until test -e ready; do sleep 0.05; done; exit 7"
    ending = agent.run(script, type="batch", sidecars=[stubborn])

    failing.until(state="exited", exit_code=3, saying="its init step bad exited with code 3")
    assert status_of(failing, "bad")["state"] == "failed" and failing.logs() == ""
    ending.until(state="exited", exit_code=7)
    assert status_of(ending, "side")["exit_code"] == 137


def test_a_sidecar_that_cannot_start_keeps_the_task_from_starting(agent):
    task = agent.run("echo ran", sidecars=[{"name": "side", "command": ["no-such-program"]}])

    task.until(state="backoff", saying="its sidecar side failed: cannot run 'no-such-program'")

    task.stop().until(state="exited")
    assert task.logs() == "" and status_of(task, "side")["state"] == "stopped"


def test_a_stop_ends_a_running_step(agent):
    task = agent.run("echo ran", init=[part("slow", WAIT), part("next", "true")])
    pid = until_part(task, "slow", state="running")["pid"]
    assert task.report["reason"] == "Running the init step slow."

    report = task.stop().until(state="exited")

    assert [each["state"] for each in report["parts"]] == ["stopped", "waiting"]
    assert not is_alive(pid) and task.logs() == ""


def test_parts_last_through_a_restart_of_the_agent_and_run_again_after_a_boot(new_agent, job):
    agent = new_agent().start_agent()
    gate = "until test -e ${volumes.data}/go; do sleep 0.05; done"
    in_step = agent.run(WAIT, init=[part("step", f"echo step >>{NOTES}; {gate}")], **job)
    sidecars = [part(name, f"cat note; {WAIT}") for name in ("kept", "killed")]
    running = agent.run(WAIT, sidecars=sidecars, files={"note": {"text": "file\n"}}, **job)
    until_part(in_step, "step", state="running")
    main = running.until(state="running")["pid"]
    kept, killed = (status_of(running, name)["pid"] for name in ("kept", "killed"))
    wait_until(lambda: notes_of(in_step) and running.logs(part="killed"))

    agent.kill_agent()
    os.kill(killed, signal.SIGKILL)
    agent.start_agent()

    until_part(running, "killed", state="running", restarts=1, exit_code=137)
    wait_until(lambda: running.logs(part="killed") == "file\nfile\n")
    assert (running.report["pid"], status_of(running, "kept")["pid"]) == (main, kept)
    (agent.folder / "volumes" / f"{in_step.job}.0.0" / "data" / "go").touch()
    in_step.until(state="running")
    assert notes_of(in_step) == ["step"]

    agent.cut_power()
    assert not is_alive(kept) and mounts_under(agent.folder) == []
    agent.start_agent()

    in_step.until(state="running", restarts=1)
    assert notes_of(in_step) == ["step", "step"]
    until_part(running, "kept", state="running", restarts=1)


@needs_containers()
@pytest.mark.parametrize(
    "network", ["host", pytest.param("private", marks=needs_private_network())]
)
def test_a_sidecar_with_another_image_serves_one_of_the_task_s_ports(
    agent, busybox, claims, tmp_path, network
):
    other = busybox_image(tmp_path, Env=["PATH=/bin", "WHO=other"]).name
    fetch = "until wget -qO- 127.0.0.1:${ports.web}/page; do sleep 0.05; done"
    task = agent.run(
        f"touch /data/mine && {fetch}; {WAIT}",
        image=busybox,
        user="app",
        read_only=True,
        network=network,
        volumes={"data": {"path": "/data"}},
        scratch={"run": "/run"},
        secrets={"key": {"file": "/run/secrets/key"}},
        init=[
            part("page", "touch /data/x; echo $WHO $(cat /run/secrets/key) >/run/page", image=other)
        ],
        sidecars=[part("web", "exec httpd -f -p ${ports.web} -h /run", image=other)],
        launch={"ports": {"web": claims.port()}, "secrets": {"key": "hidden"}},
    )
    wait_until(lambda: task.until(state="running") and task.logs() == "other hidden\n")

    # The port is in use when the main process restarts, but by its own sidecar.
    os.kill(task.report["pid"], signal.SIGKILL)
    task.until(state="running", restarts=1)

    assert task.ask("http", port="web", path="/page").finish().text() == "other hidden\n"
    task.stop(kill_after=0).tear_down()
    assert mounts_under(task.work.parent) == []


@needs_containers()
def test_a_plain_process_may_have_a_step_with_an_image(agent, busybox):
    step = part("make", "echo ${scratch.out} >/out/made", image=busybox)
    task = agent.run("cat ${scratch.out}/made", type="batch", scratch={"out": "/out"}, init=[step])

    task.until(state="exited", exit_code=0)

    assert task.logs() == "/out\n"
    task.tear_down()


def test_a_job_without_scratch_folders_keeps_text_that_looks_like_one(agent):
    task = agent.run(command=["echo", "${scratch.dir}"], type="batch")
    task.until(state="exited", exit_code=0)
    assert task.logs() == "${scratch.dir}\n"


def test_what_a_task_uses_includes_its_sidecars(agent):
    hog = [sys.executable, "-c", "import time; held = b'x' * 2**26; time.sleep(1000)"]
    task = agent.run(WAIT, sidecars=[{"name": "hog", "command": hog}])

    def memory():
        measured = [beat["usage"] for beat in agent.server.heartbeats if beat.get("usage")]
        return [t["memory"] for usage in measured for t in usage["tasks"] if t["job"] == task.job]

    wait_until(lambda: max(memory(), default=0) > 2**26)
    task.tear_down()
