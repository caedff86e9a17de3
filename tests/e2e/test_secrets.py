"""A secret reaches its own tasks, and nothing else."""

import base64
import hashlib
import json
import secrets

import psycopg
import pytest

from opentwine.schemas.messages.agent_api import LAUNCHES_PATH
from support.services import QUICK, client_of, histories, logs_of, roll_out, tasks_of
from support.waiting import wait_until

JOB, SECRET = "keeps-a-secret", "kept-password"
# A task proves that it has the value without showing it.
SCRIPT = 'printf %s "$PASSWORD" | sha256sum; sha256sum <password; exec sleep 3600'
SPEC = {
    "kind": "job",
    "name": JOB,
    "command": ["sh", "-c", SCRIPT],
    "secrets": {SECRET: {"env": "PASSWORD", "file": "password"}},
    "update": QUICK,
}
OLD, NEW = secrets.token_hex(16), secrets.token_hex(16)


@pytest.fixture(scope="module")
def client(stack):
    """The job has run with the old value, and has been given the new one."""
    with client_of(stack) as opened:
        opened.secrets.set(SECRET, OLD)
        roll_out(opened, SPEC)
        stack.tw("secret", "set", SECRET, input=f"{NEW}\n")
        yield opened
        opened.jobs.delete(JOB)


def test_a_new_value_is_a_rollout_and_the_same_value_is_not(client):
    history = [(each.revision, each.outcome, each.note) for each in client.jobs.history(JOB)]
    assert (2, "succeeded", f"the secret {SECRET} changed") in history
    for attempt, value in zip(client.tasks.attempts(JOB, 0), (NEW, OLD), strict=True):
        proof = f"{hashlib.sha256(value.encode()).hexdigest()}  -\n"
        assert logs_of(client, JOB, 0, attempt=attempt.generation) == proof * 2

    assert client.secrets.set(SECRET, NEW).rollouts == []
    assert client.jobs.summary(JOB).revision == 2


def database_rows(stack):
    with psycopg.connect(stack.env["TW_DATABASE_URL"]) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return str(
            [connection.execute(f'TABLE "{name}"').fetchall() for (name,) in tables.fetchall()]
        )


def test_the_value_is_in_no_history_plan_event_log_page_or_row(stack, client):
    recorded = wait_until(
        lambda: histories(stack, JOB), holds=lambda found: {"JobControl", "JobRollout"} <= {*found}
    )
    places = {
        kind: b"".join(event.SerializeToString() for event in events).decode("latin-1")
        for kind, events in recorded.items()
    }
    places["rows"] = database_rows(stack)
    places["plan"] = repr(client.documents.plan([SPEC | {"secrets": {SECRET: {"env": "OTHER"}}}]))
    for path in ("", "/revisions/1", "/revisions/2"):
        places[path] = json.dumps(stack.get(f"jobs/{JOB}{path}"))
    places["events"] = json.dumps(stack.get("events", limit=10_000))
    places["page"] = stack.http.get(f"/jobs/{JOB}").text
    # An empty answer, or an error, would hold no secret either.
    assert [name for name, text in places.items() if JOB not in text] == []
    places |= {path: json.dumps(stack.get(path)) for path in ("secrets", f"jobs/{JOB}/history")}
    places |= {log.name: stack.log(log.stem) for log in stack.folder.glob("logs/*.log")}

    for value in (OLD, NEW):
        # Base64 spells a text in one of three ways, by where it begins.
        encoded = [base64.b64encode(value[skip : skip + 27].encode()).decode() for skip in range(3)]
        for spelling in (value, value.encode().hex(), *encoded):
            assert [name for name, text in places.items() if spelling in text] == []


def test_only_the_tasks_own_host_is_given_the_value(stack, client):
    [task] = tasks_of(client, JOB)
    other = next(host.name for host in client.hosts.list() if host.name != task.host)

    def ask(token_of, as_host):
        request = {
            "job": JOB,
            "attempts": [{"index": task.index, "generation": task.generation}],
            "host": as_host,
            "agent_id": (stack.folder / "hosts" / as_host / "agent_id").read_text().strip(),
        }
        with stack.http_as(client.tokens.create("host", host=token_of).token) as http:
            return http.post(LAUNCHES_PATH, json=request)

    assert ask(task.host, task.host).json()["launches"][0]["secrets"] == {SECRET: NEW}
    assert ask(other, task.host).status_code == 403
    assert ask(other, other).json() == {"launches": []}
