"""Starting, checking, stopping and removing tasks, through a real agent."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from support.agent_rig import TOKEN, is_alive
from support.waiting import holds_for, wait_until

SLEEP = "exec sleep 600"
WEB = [sys.executable, "-m", "http.server", "${ports.http}", "--bind", "${host.address}"]
VOLUME = {"data": {"path": "/data"}}


def test_a_task_runs_once_however_often_it_is_started(agent):
    task = agent.run(f"echo $$ >> starts; {SLEEP}").start()
    pid = task.until(state="running", healthy=True)["pid"]
    task.start()
    assert task.read("starts") == f"{pid}\n"
    task.stop().until(state="exited", exit_code=143, restarts=0)
    assert not is_alive(pid)


def test_a_task_gets_its_placeholders_files_and_secrets_and_nothing_of_the_agents(agent):
    peers = [{"index": i, "host": "h", "address": f"127.0.0.{i}", "ports": {}} for i in (1, 2)]
    task = agent.run(
        f"env > env.new; mv env.new env; {SLEEP}",
        index=3,
        env={"A": "${task.index} ${jobs.db.ports.pg} ${HOME} {{ x }}"},
        files={
            "etc/peers": {"text": "{{ tasks | join(',', 'address') }}\n", "template": True},
            "plain": {"text": "{{ x }} ${task.index}\n", "mode": "0755"},
        },
        secrets={"one": {"env": "ONE"}, "two": {"file": "two"}},
        launch={
            "tasks": peers,
            "jobs": {"db": {"address": "127.0.0.9", "ports": {"pg": 5432}, "tasks": []}},
            "secrets": {"one": "${task.index}", "two": "hush\n"},
        },
    )
    env = dict(line.split("=", 1) for line in task.read("env").splitlines())
    assert (env["A"], env["ONE"]) == ("3 5432 ${HOME} {{ x }}", "${task.index}")
    assert [name for name in env if name.startswith("TW_")] == ["TW_ENDPOINTS_FILE"]
    assert TOKEN not in str(env)
    assert task.read("etc/peers") == "127.0.0.1,127.0.0.2\n"
    assert task.read("plain") == "{{ x }} ${task.index}\n"
    assert task.read("two") == "hush\n"
    assert [(task.work / name).stat().st_mode & 0o777 for name in ("plain", "two")] == [
        0o755,
        0o400,
    ]


def test_a_crashed_service_starts_again_and_a_batch_task_does_not(agent):
    service = agent.run(f"test -e once || {{ touch once; exit 3; }}; {SLEEP}")
    batch = agent.run("echo ran >> runs; exit 4", type="batch")
    service.until(state="running", healthy=True, restarts=1, exit_code=3)
    batch.until(state="exited", exit_code=4, restarts=0)
    assert batch.start().read("runs") == "ran\n"


def test_a_crash_kills_the_tasks_other_processes(agent):
    task = agent.run("(setsid sleep 600 & echo $! > stray); exit 1", type="batch")
    task.until(state="exited", exit_code=1)
    assert not is_alive(int(task.read("stray")))


def test_a_stop_leaves_discovery_then_signals_then_kills_the_whole_tree(agent):
    task = agent.run(
        "trap 'date +%s.%N > signalled' USR1;"
        "(setsid env -i sh -c 'trap \"\" USR1; echo $$ > stray; exec sleep 600' &);"
        "while :; do sleep 0.05; done",
        stop={"signal": "USR1", "delay": "500ms", "timeout": "2s"},
    )
    stray = int(task.read("stray"))
    task.stop().until(state="exited", exit_code=137)
    left = next(report for report in task.history() if report["state"] == "stopping")
    assert not left["healthy"]
    # A serial is the time of its change, in microseconds.
    assert float(task.read("signalled")) - left["serial"] / 1e6 > 0.4
    assert not is_alive(stray)


def test_a_child_gets_its_grace_period_even_when_its_shell_dies_at_once(agent):
    child = "trap 'sleep 0.3; echo flushed > done; exit' TERM; echo > up; while :; do sleep 1; done"
    task = agent.run("sh child; true", files={"child": {"text": child}})
    task.read("up")
    task.stop().until(state="exited")
    assert (task.work / "done").exists()


def test_a_deadline_shortens_a_stop_that_is_under_way(agent):
    task = agent.run(f"trap '' TERM; echo > up; {SLEEP}", stop={"delay": "1h", "timeout": "1h"})
    task.read("up")
    task.stop().until(state="stopping")
    task.stop(kill_after=0.2).until(state="exited", exit_code=137)


def test_a_stop_that_overtakes_its_start_wins(agent):
    task = agent.task(SLEEP).stop()
    task.until(state="exited")
    task.start().tear_down()
    task.start()
    holds_for(lambda: not task.work.exists(), 0.3)
    assert {report["state"] for report in task.history()} == {"exited"}


def test_a_newer_attempt_takes_over_the_port_and_the_volume(agent, claims):
    common = {"ports": {"http": "auto"}, "volumes": VOLUME, "health": {"http": "/"}}
    common["launch"] = {"ports": {"http": claims.port()}}
    script = 'echo start >> ${volumes.data}/starts; exec "$@"'
    old = agent.run(command=["sh", "-c", script, "sh"], args=WEB, **common)
    old.until(healthy=True)
    new = agent.task(
        command=["sh", "-c", script, "sh"], args=WEB, job=old.job, generation=2, **common
    )
    assert new.step("MakeRootFilesystem") == {"error": None}
    assert old.report["healthy"]
    new.start().until(healthy=True, restarts=0)
    old.until(state="exited")
    starts = agent.folder / f"volumes/{old.job}.0.0/data/starts"
    new.tear_down()
    assert starts.read_text() == "start\nstart\n"
    assert not old.work.exists() and not new.work.exists()
    new.tear_down(delete_volume=0)
    assert not starts.parent.parent.exists()


def test_a_late_command_deletes_no_volume_that_is_in_use(agent):
    task = agent.run(
        f"echo > ${{volumes.data}}/rows; echo > up; {SLEEP}", generation=5, volumes=VOLUME
    )
    task.read("up")
    agent.task(job=task.job, generation=4).tear_down(delete_volume=0)
    assert (agent.folder / f"volumes/{task.job}.0.0/data/rows").exists()


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (
            {"files": {"a": {"text": "\n{{ host.nope }}", "template": True}}},
            "no attribute 'nope'",
        ),
        ({"env": {"A": "${jobs.db.address}"}}, "${jobs.db.address} has no value"),
        ({"secrets": {"key": {"env": "KEY"}}}, "the secret 'key' is not set"),
    ],
)
def test_an_attempt_that_cannot_be_prepared_leaves_the_older_one_running(agent, spec, reason):
    old = agent.run(SLEEP)
    pid = old.until(healthy=True)["pid"]
    new = agent.run(SLEEP, job=old.job, generation=2, **spec)
    new.until(reason, state="backoff")
    assert old.report["healthy"] and is_alive(pid)
    new.stop().until(state="exited")
    assert not is_alive(pid)


def test_a_missing_program_is_named(agent):
    reason = "cannot run 'no-such-program': No such file or directory"
    agent.run(command=["no-such-program"]).until(reason, state="backoff", cannot_start=True)
    agent.run(command=["no-such-program"], type="batch").until(
        reason, state="exited", exit_code=127
    )


def test_a_port_that_something_else_holds_is_reported(agent):
    with socket.create_server(("127.0.0.1", 0)) as other:
        task = agent.run(SLEEP, launch={"ports": {"http": other.getsockname()[1]}})
        task.until(state="exited", ports_in_use=["http"], exit_code=None)


def test_health_checks_say_why_they_fail(agent, claims):
    def run(script=None, health=None, **spec):
        health = {"grace": "0s", "interval": "100ms", "timeout": "5s", **health}
        return agent.run(script, health=health, launch={"ports": {"http": claims.port()}}, **spec)

    http = run(command=WEB, health={"http": "/ready%20now", "port": "http"})
    tcp = run(SLEEP, health={"tcp": "http"})
    command = run(SLEEP, health={"command": ["test", "-e", "ready-${task.index}"]})
    http.until("answered 404", healthy=False)
    tcp.until("connection refused", healthy=False)
    command.until("exited with code 1", healthy=False)
    for task, name in ((http, "ready now"), (command, "ready-0")):
        (task.work / name).touch()
        task.until(healthy=True, reason="")
        (task.work / name).unlink()
        task.until("health check fails", healthy=False, state="running", restarts=0)
    for task in (http, tcp, command):
        task.tear_down()


def test_a_task_that_stays_unhealthy_is_restarted_if_it_asks_to_be(agent):
    health = {"command": ["test", "-e", "well"], "grace": "500ms", "restart_after": "100ms"}
    task = agent.run(f"test -e once && touch well; touch once; {SLEEP}", health=health)
    assert task.until(healthy=True, exit_code=143)["restarts"] >= 1
    task.tear_down()


def test_a_task_whose_monitor_is_killed_is_not_left_running_beside_its_successor(agent):
    task = agent.run(f"echo $PPID > monitor; {SLEEP}")
    pid = task.until(healthy=True)["pid"]
    os.kill(int(task.read("monitor")), signal.SIGKILL)
    task.until(state="running", restarts=1)
    assert not is_alive(pid)


def test_the_endpoints_file_follows_the_jobs_that_a_task_discovers(agent):
    peer = {"index": 0, "host": "h", "address": "127.0.0.7", "ports": {"pg": 5432}}
    agent.server.endpoints["store"] = [peer]
    task = agent.run(f"echo $TW_ENDPOINTS_FILE > where; {SLEEP}", discover=["store"])
    path = Path(task.read("where").strip())
    wait_until(lambda: json.loads(path.read_text()) == {"store": [peer]})
    agent.server.endpoints["store"] = []
    wait_until(lambda: json.loads(path.read_text()) == {"store": []})


def test_on_a_shared_host_only_its_own_entitlement_discovers_a_private_job(agent):
    peer = {"index": 0, "host": "h", "address": "127.0.0.7", "ports": {"pg": 5432}}
    agent.server.private_to["vault"] = "bank"
    agent.server.endpoints |= {"vault": [peer], "public": [peer]}
    for entitlement, vault in (("bank", [peer]), ("shop", [])):
        script = f"echo $TW_ENDPOINTS_FILE > where; {SLEEP}"
        task = agent.run(script, discover=["vault", "public"], entitlement=entitlement)
        path = Path(task.read("where").strip())
        wait_until(path.read_text, holds=lambda text: json.loads(text)["public"])
        assert json.loads(path.read_text())["vault"] == vault


def test_a_busy_task_shows_in_the_usage_figures(agent):
    task = agent.run("(while :; do :; done) & wait")

    def figures():
        usages = [beat["usage"] for beat in agent.server.heartbeats if beat["usage"]]
        return [used for usage in usages for used in usage["tasks"] if used["job"] == task.job]

    wait_until(lambda: any(used["cpu_milli"] > 0 and used["memory"] > 0 for used in figures()))
    task.tear_down()


@pytest.mark.parametrize("prepared", [False, True], ids=["unknown", "prepared"])
def test_a_launch_that_the_server_refuses_is_the_attempts_reason_until_it_is_sent(agent, prepared):
    old = agent.run(SLEEP)
    pid = old.until(healthy=True)["pid"]
    task = agent.task(SLEEP, job=old.job, generation=2)
    if prepared:
        assert task.step("MakeRootFilesystem") == {"error": None}
    agent.server.launch_refusals[task.job] = "there is no secret 'key'"
    assert "no secret 'key'" in task.step("StartTasks")["error"]
    task.until("It cannot start: there is no secret 'key'.", state="preparing", cannot_start=True)
    assert is_alive(pid)
    del agent.server.launch_refusals[task.job]
    task.until(state="running", reason="", cannot_start=False)
    assert not is_alive(pid)


def test_a_refused_attempt_ends_when_it_is_stopped_or_no_longer_wanted(agent):
    stopped, unwanted = agent.task(SLEEP), agent.task(SLEEP)
    for task in (stopped, unwanted):
        agent.server.launch_refusals[task.job] = "no"
        task.step("StartTasks")
        task.until(cannot_start=True)
    stopped.stop().until(state="exited")
    del agent.server.launches[unwanted.key], agent.server.launch_refusals[unwanted.job]
    unwanted.until(state="exited", pid=None)


def test_reports_give_the_time_since_the_last_start_and_the_length_of_the_last_run(agent):
    task = agent.run(f"test -e once || {{ touch once; sleep 0.5; exit 3; }}; {SLEEP}")
    report = task.until(healthy=True, restarts=1)
    restart = next(earlier for earlier in task.history() if earlier["restarts"])
    # A serial is the time of its change, in microseconds.
    assert report["uptime"] == pytest.approx((report["serial"] - restart["serial"]) / 1e6, abs=0.3)
    assert report["uptime"] >= 1 and report["last_run_seconds"] > 0.1
    assert task.stop().until(state="exited")["uptime"] is None
