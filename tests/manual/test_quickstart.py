"""Types the quickstart's commands into a real stack, as a newcomer would."""

import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support.manual import ROOT, block_with
from support.services import client_of, tasks_of
from support.stack import TW
from support.waiting import wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "examples", made / "examples")
    return made


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        yield opened


def commands(words):
    """The arguments of each `tw` command in the quickstart's block with these words."""
    lines = block_with(words, "docs/quickstart.md", "sh").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines]


@contextmanager
def until_ctrl_c(stack, folder, arguments):
    with subprocess.Popen(
        [TW, *arguments], env=stack.client_environment(), cwd=folder, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def healthy_hosts(client, job):
    return [task.host for task in tasks_of(client, job) if task.healthy]


def test_deploy_change_and_break_a_job(stack, client, folder):
    for arguments in commands("tw endpoints"):
        stack.tw(*arguments, cwd=folder)
    file = folder / "examples/web.yaml"
    file.write_text(file.read_text().replace('RELEASE: "1"', 'RELEASE: "2"'))
    for arguments in commands("tw plan"):
        stack.tw(*arguments, cwd=folder)
    assert client.jobs.summary("web").revision == 3

    def on(host, arguments):
        # A user's stack is in the default folder, and needs no --dir.
        where = ["--dir", stack.folder] if arguments[0] == "dev" else []
        stack.tw(*(host if word == "HOST" else word for word in arguments), *where)

    def all_are_off(host):
        hosts = healthy_hosts(client, "web")
        return len(hosts) == 6 and host not in hosts

    drain, undrain, crash, follow, start = commands("tw host drain")
    drained = healthy_hosts(client, "web")[0]
    on(drained, drain)
    wait_until(lambda: all_are_off(drained))
    on(drained, undrain)
    crashed = healthy_hosts(client, "web")[0]
    on(crashed, crash)
    with until_ctrl_c(stack, folder, follow) as events:
        assert any(crashed.encode() in line and b"lost" in line for line in events.stdout)
    wait_until(lambda: all_are_off(crashed))
    on(crashed, start)


def test_nothing_restarts_until_the_controller_runs(stack, client, folder):
    apply, restart, status, controller = commands("tw controller")
    stack.tw(*apply, cwd=folder)
    before = {task.pid for task in tasks_of(client, "store")}
    stack.tw(*restart)
    wait_until(lambda: "not answering" in stack.tw(*status).stdout)
    assert {task.pid for task in tasks_of(client, "store")} == before

    def all_restarted():
        tasks = tasks_of(client, "store")
        return all(task.healthy and task.pid not in before for task in tasks)

    with until_ctrl_c(stack, folder, controller):
        wait_until(all_restarted)


def test_the_python_client_s_example(stack):
    example = block_with("tw.jobs.apply", "docs/api.md")
    printed = subprocess.check_output(
        [sys.executable, "-c", example], env=stack.client_environment(), text=True
    )
    assert [line.split()[0] for line in printed.splitlines()] == ["running", "0", "1", "2"]
