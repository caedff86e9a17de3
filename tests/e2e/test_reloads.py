"""A real nginx is reloaded for its backends, its configuration and its secrets."""

import contextlib
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest

from support import images
from support.services import client_of, tasks_of
from support.waiting import wait_until

pytestmark = images.needs("nginx")

EXAMPLE = (Path(__file__).parents[2] / "examples/nginx.yaml").read_text()
# Left to itself, nginx would hide a stopped backend by trying the next one.
NO_RETRY = EXAMPLE.replace("proxy_pass ", "proxy_next_upstream off; proxy_pass ")
SECRETS = """secrets:
  first: {file: first.conf, on_change: {signal: HUP}}
  second: {file: second.conf, on_change: {signal: HUP}}
update: {min_healthy: 0, progress_deadline: 10s, auto_revert: true}
files:
"""
JOBS = NO_RETRY.replace("files:\n", SECRETS).replace(
    "location = /up", "include first.conf; include second.conf; location = /up"
)


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=2, env={"TW_SUSPECT_AFTER": "60s", "TW_LOST_AFTER": "120s"})


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        opened.secrets.set_many({"first": "#", "second": "#"})
        stack.tw("apply", "-", "--strict", input=JOBS)
        yield opened


@pytest.fixture
def url(client):
    """Of the proxy, which must come through every test without a restart."""
    [before] = tasks_of(client, "proxy")
    url = f"http://{before.address}:{before.ports['http']}"
    wait_until(lambda: get(url).status_code == 200)
    yield url
    [after] = tasks_of(client, "proxy")
    assert (after.pid, after.generation) == (before.pid, before.generation)


def get(url):
    return httpx.get(url, trust_env=False, timeout=30, verify=False)


@contextlib.contextmanager
def traffic(url):
    answers, done = Counter(), threading.Event()

    def send():
        while not done.wait(0.01):
            try:
                answers[get(url).status_code] += 1
            except httpx.HTTPError as error:
                answers[repr(error)] += 1

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield answers
    finally:
        done.set()
        sender.join()


def test_a_rollout_and_a_scale_in_of_the_backend_fail_no_request(stack, client, url):
    old = {task.pid for task in tasks_of(client, "backend")}
    with traffic(url) as answers:
        stack.tw("apply", "-", input=JOBS.replace("count: 3", "count: 3\nenv: {RELEASE: two}"))
        assert old.isdisjoint(task.pid for task in tasks_of(client, "backend"))
        client.jobs.scale("backend", 2)
        wait_until(lambda: len(tasks_of(client, "backend")) == 2)
    print(answers)
    assert set(answers) == {200}
    assert "task.clients_late" not in {event["kind"] for event in stack.get("events", limit=1000)}


def proxy_with(old, new):
    return JOBS.partition("---")[2].replace(old, new)


def test_a_new_configuration_is_planned_and_rolled_out_as_a_reload(stack, url):
    changed = proxy_with("return 200;", "return 200 new;")
    plan = stack.tw("plan", "-", input=changed).stdout
    assert "would reload 1 task: 0" in plan
    assert "no task restarts" in plan
    stack.tw("apply", "-", input=changed)
    assert get(f"{url}/up").text == "new"


def test_a_configuration_that_fails_its_health_check_is_reverted(stack, client, url):
    done = stack.tw("apply", "-", input=proxy_with("return 200;", "return 500;"), check=False)
    assert done.returncode == 1
    assert "answered 500" in done.stdout + done.stderr
    wait_until(lambda: client.jobs.history("proxy"), holds=is_reverted)
    assert get(f"{url}/up").status_code == 200


def is_reverted(history):
    newest = max(history, key=lambda entry: entry.revision)
    return newest.note.startswith("reverted") and newest.outcome == "succeeded"


def test_two_secrets_that_only_work_together_change_in_one_rollout(stack, client, url, tmp_path):
    (tmp_path / "a").write_text("set $word together;\n")
    (tmp_path / "b").write_text("location = /word { return 200 $word; }\n")
    refused = stack.tw("secret", "set-many", "first=a", "second=none", cwd=tmp_path, check=False)
    assert (refused.returncode, "secret second" in refused.stderr) == (2, True)
    revision = client.jobs.summary("proxy").revision
    done = stack.tw_json("secret", "set-many", "second=b", "first=a", cwd=tmp_path)
    assert [each["version"] for each in done["secrets"]] == [2, 2]
    assert [(each["job"], each["revision"]) for each in done["rollouts"]] == [
        ("proxy", revision + 1)
    ]
    assert get(f"{url}/word").text == "together"
