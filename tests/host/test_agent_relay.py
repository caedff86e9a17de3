"""Logs, exec and probes, asked of a real agent."""

import base64
import sys

from support.agent_rig import is_alive
from support.waiting import wait_until

SLEEP = "exec sleep 600"


def test_logs_come_back_as_written_even_after_a_tear_down(agent):
    task = agent.run("echo 'a  b'; echo; echo oops >&2; printf 'é%030000d' 0", type="batch")
    task.until(state="exited")
    task.tear_down()
    assert task.logs(stream="stdout") == "a  b\n\né" + "0" * 30000
    assert task.logs(stream="stderr") == "oops\n"
    assert task.logs(stream="stdout", tail=1) == "é" + "0" * 30000
    assert "no logs" in agent.task(SLEEP).ask("logs").finish().error


def test_following_shows_new_output_until_the_attempt_ends(agent):
    script = "echo one; until test -e go; do sleep 0.05; done; seq 100000"
    task = agent.run(script, type="batch", logs={"max_size": "1Mi", "max_files": 10})
    following = task.ask("logs", follow=True)
    wait_until(lambda: following.text() == "one\n")
    (task.work / "go").touch()
    assert following.finish().text().split() == ["one", *map(str, range(1, 100001))]


def test_exec_has_the_tasks_environment_and_returns_output_and_code(agent):
    task = agent.run(SLEEP, env={"WHO": "task"})
    task.until(state="running")
    command = ["sh", "-c", "cat; echo $WHO $TW_TOKEN >&2; exit 5"]
    answer = task.ask("exec", command=command, stdin=base64.b64encode(b"in" * 300_000).decode())
    answer.finish()
    assert (answer.text("stdout"), answer.text("stderr")) == ("in" * 300_000, "task\n")
    assert answer.code == 5
    assert "no-such-program" in task.ask("exec", command=["no-such-program"]).finish().error
    task.stop().until(state="exited")
    assert "is not running" in task.ask("exec", command=["true"]).finish().error


def test_a_command_ends_at_its_time_limit_or_when_its_client_disconnects(agent):
    task = agent.run(SLEEP)
    task.until(state="running")
    assert "within 200ms" in task.ask("exec", command=["sleep", "600"], timeout=0.2).finish().error
    abandoned = task.ask("exec", command=["sh", "-c", f"echo $$; {SLEEP}"])
    pid = int(wait_until(abandoned.text))
    agent.server.unwanted.add(abandoned.id)
    wait_until(lambda: not is_alive(pid))


def test_a_command_does_not_outlive_its_task(agent):
    task = agent.run(SLEEP)
    task.until(state="running")
    command = task.ask("exec", command=["sh", "-c", f"echo $$; {SLEEP}"])
    pid = int(wait_until(command.text))
    task.stop()
    assert "the task ended" in command.finish().error
    wait_until(lambda: not is_alive(pid))


def test_a_probe_reaches_only_the_tasks_ports_and_follows_no_redirect(agent, claims):
    task = agent.run(
        command=[sys.executable, "-m", "http.server", "${ports.http}", "--bind", "127.0.0.1"],
        files={"state/safe": {"text": "yes"}},
        health={"tcp": "http"},
        launch={"ports": {"http": claims.port()}},
    )
    task.until(healthy=True)

    def probe(path, port="http"):
        return task.ask("http", port=port, path=path, timeout=60).finish()

    answer = probe("/state/safe")
    assert (answer.code, answer.text()) == (200, "yes")
    assert probe("/state").code == 301
    assert "has no port 'admin'" in probe("/", port="admin").error
