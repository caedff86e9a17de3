"""Each kind of problem reaches a webhook and a metric, and the webhook's URL stays secret."""

import contextlib
import json
import secrets

import psycopg
import pytest

from support.receiver import Receiver
from support.services import client_of, outcome, roll_out
from support.waiting import wait_until

TOKEN = secrets.token_hex(12)
NOTIFICATION = """
kind: notification
name: everything
entitlement: default
events: [rollout.failed, job.crash_loop, job.held, maintenance.blocked]
to: chat
"""
SLEEP = {"kind": "job", "command": ["sleep", "3600"]}


@pytest.fixture(scope="module")
def stack(new_module_stack):
    env = {"TW_SUSPECT_AFTER": "60s", "TW_LOST_AFTER": "120s", "TW_LONG_WAIT": "3s"}
    return new_module_stack(hosts=1, env=env)


@pytest.fixture(scope="module")
def receiver(stack):
    with contextlib.closing(Receiver()) as opened:
        stack.tw("notification", "destination", "chat", f"{opened.url}/{TOKEN}")
        stack.tw("apply", "-", input=NOTIFICATION)
        yield opened


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        yield opened


def test_each_problem_is_sent_once_the_destination_is_back(stack, client, receiver):
    receiver.status = 503
    update = {"progress_deadline": "2s", "min_healthy": "1h"}
    crashing = client.jobs.apply(SLEEP | {"name": "crash", "command": ["false"], "update": update})
    client.jobs.apply(SLEEP | {"name": "huge", "resources": {"cpu": 4000}})
    roll_out(client, SLEEP | {"name": "pinned", "volumes": {"data": {"path": "/data"}}})
    wipe = {"name": "wipe", "hosts": ["host-1"], "impact": "full_state"}
    client.maintenances.apply({"kind": "maintenance"} | wipe)
    assert outcome(client, crashing).state == "failed"
    wait_until(lambda: next(client.notifications.destinations()).error)
    assert "refused the message" in stack.tw("notification", "destinations").stdout
    assert stack.tw("notification", "test", "chat", check=False).returncode == 1

    receiver.status = 200
    expected = {
        "job crash: rollout failed": "was not healthy within 2s",
        "job crash: crash loop": "task 0 keeps crashing",
        "job huge: held up": "no progress for 3s: task 0: cannot be placed",
        "maintenance blocked": "maintenance wipe is blocked",
    }

    def missing():
        sent = {title.partition(": ")[2]: body for title, body in receiver.messages}
        return {title: sent for title in expected if expected[title] not in sent.get(title, "")}

    wait_until(missing, holds=lambda titles: not titles)
    figures = ("rollouts_failed", "jobs_in_crash_loop", "jobs_held", "maintenances_blocked")
    wait_until(lambda: metrics(stack), holds=lambda found: all(found[name] for name in figures))


def metrics(stack):
    lines = stack.http.get("/metrics").text.splitlines()
    pairs = (line.rpartition(" ") for line in lines if line.startswith("opentwine_"))
    return {name.removeprefix("opentwine_"): float(value) for name, _, value in pairs}


def test_the_url_is_in_no_answer_log_or_row(stack, receiver):
    receiver.status = 404
    refused = stack.tw("notification", "test", "chat", check=False)
    receiver.status = 200
    stack.tw("notification", "test", "chat")
    assert receiver.messages
    unknown = stack.tw(
        "notification", "destination", "odd", "-", input=f"no://{TOKEN}", check=False
    )
    assert (unknown.returncode, "Apprise" in unknown.stderr) == (2, True)
    with psycopg.connect(stack.env["TW_DATABASE_URL"]) as connection:
        rows = connection.execute("TABLE destinations").fetchall()
    answers = [stack.get(path) for path in ("destinations", "notifications", "events")]
    assert all("chat" in str(each) for each in (rows, refused.stderr, *answers[:2]))
    everything = (rows, refused.stderr, unknown.stderr, json.dumps(answers), stack.log_tails(10**6))
    assert TOKEN not in str(everything)
