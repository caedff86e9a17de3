"""No request gets a 5xx. The region has no agents, so nothing that is applied can run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from opentwine.schemas.errors import BadInput, NotFound, Unauthenticated, Unavailable
from opentwine.schemas.inventory import HostFacts
from opentwine.sdk import Client
from support.waiting import wait_until

JOB = {"kind": "job", "name": "web", "count": 3, "command": ["sleep", "600"]}
HUGE = 2**63


@pytest.fixture(scope="module")
def region(new_module_stack):
    stack = new_module_stack(hosts=0)
    with Client(stack.env["TW_URL"], stack.env["TW_TOKEN"]) as client:
        size = {"kind": "inventory", "cpu_milli": 4000, "memory": 2**34}
        client.hosts.add(HostFacts(name=f"h-{n:04}", rack=f"r{n % 3}", **size) for n in range(2600))
        client.jobs.apply(JOB)
        client.jobs.wait("web", timeout=120)
        stack.client = client
        yield stack


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "jobs/we%00b", None),
        ("GET", "jobs?prefix=%00", None),
        ("GET", "events?text=%ff%00", None),
        ("GET", f"events?after={HUGE}", None),
        ("GET", f"jobs/web/tasks?after={HUGE - 1}", None),
        ("GET", f"jobs/web/operations?after={HUGE - 1}", None),
        ("GET", f"jobs/web/revisions/{HUGE - 1}", None),
        ("GET", f"jobs/web/tasks/{2**31}/attempts", None),
        ("GET", "jobs/web/endpoints?wait=nan&version=1", None),
        ("DELETE", "tokens/%00", None),
        ("POST", "jobs/web/scale", {"count": HUGE}),
        ("POST", "jobs/web/revert", {"to": HUGE - 1}),
        ("POST", "jobs/web/approve", {"operations": ["\0", "\ud800"]}),
        ("POST", "jobs/web/tasks/0/exec", {"command": ["a\0"]}),
        ("POST", "jobs", {"spec": JOB | {"env": {"A": "\0"}}}),
        ("POST", "jobs", {"spec": JOB | {"count": float("inf")}}),
        ("POST", "jobs", {"spec": JOB | {"\ud800": 1}}),
        ("POST", "entitlements", {"kind": "job", "name": "a", "command": ["a"]}),
        ("POST", "documents/plan", {"documents": [JOB, JOB]}),
        ("POST", "hosts", {"hosts": [{"name": "a"}, {"name": "a"}]}),
        ("POST", "hosts", {"hosts": [{"name": "a", "labels": {"b": "\0"}}]}),
        ("POST", "tokens", {"role": "reader", "name": "\ud800"}),
        ("POST", "tokens", {"role": "reader", "expires_in": 1e300}),
        ("PUT", "secrets/a", {"value": "\0"}),
    ],
)
def test_odd_values_are_refused_or_find_nothing(region, method, path, body):
    content = None if body is None else json.dumps(body)
    headers = {"Content-Type": "application/json"}
    reply = region.http.request(method, f"/api/v1/{path}", content=content, headers=headers)
    if reply.is_success:
        assert reply.json() == []
    else:
        assert reply.status_code in (404, 422), reply.text
        assert reply.json()["error"]["message"]


def test_pages_follow_each_other_without_gap_or_overlap(region):
    names, params = [], {"limit": 289, "rack": "r1"}
    while True:
        reply = region.http.get("/api/v1/hosts", params=params)
        names += [host["name"] for host in reply.json()]
        if "TW-Next" not in reply.headers:
            break
        params["after"] = reply.headers["TW-Next"]
    assert names == [f"h-{n:04}" for n in range(1, 2600, 3)]
    assert len(reply.json()) == 289, "a list that ends with a full page promises no further one"


def test_json_is_complete_and_a_table_says_that_it_is_not(region):
    assert len(region.tw_json("host", "list")) == 2600
    table = region.tw("host", "list")
    assert len(table.stdout.splitlines()) == 1001
    assert "first 1,000" in table.stderr


def test_tasks_on_hosts_without_agents_are_placed(region):
    job = region.client.jobs.status("web")
    assert (job.state, [task.state for task in job.tasks]) == ("running", ["placed"] * 3)
    assert "web" in {task.job for task in region.client.hosts.status(job.tasks[0].host).tasks}


def test_the_client_passes_a_dead_server_and_raises_typed_refusals(region, claims):
    dead, token = f"http://127.0.0.1:{claims.port()}", region.env["TW_TOKEN"]
    with Client(f"{dead},{region.env['TW_URL']}", token) as client:
        assert client.jobs.resume("web").name == "web"
        with pytest.raises(NotFound, match="there is no job nope"):
            client.jobs.status("nope")
        with pytest.raises(BadInput, match="not a name"):
            client.jobs.status("../tokens")
    with Client(dead, token) as client, pytest.raises(Unavailable, match="cannot reach"):
        client.jobs.status("web")


def test_a_token_ends_when_it_expires_or_is_revoked(region):
    tokens = region.client.tokens
    brief, revoked = tokens.create("reader", expires_in="1s"), tokens.create("reader", name="ci")
    with Client(region.env["TW_URL"], revoked.token) as client:
        assert client.tokens.whoami().name == "ci"
    tokens.revoke(revoked.id)
    for ended, why in ((brief, "expired"), (revoked, "revoked")):
        with region.http_as(ended.token) as http:
            wait_until(lambda http=http: http.get("/api/v1/whoami").status_code == 401)
        client = Client(region.env["TW_URL"], ended.token)
        with client, pytest.raises(Unauthenticated, match=why):
            client.tokens.whoami()
        assert ended.id not in {token.id for token in tokens.list()}
        assert ended.id in {token.id for token in tokens.list(ended=True)}


def test_generated_requests_get_no_5xx_and_replies_fit_the_description(region, tmp_path):
    """`scripts/fuzz api` makes it a longer run, with a new seed."""
    examples = os.environ.get("OPENTWINE_FUZZ_EXAMPLES")
    token = region.client.tokens.create("admin").token
    # It would revoke its own token, and wait as long as it asks to.
    spared = "revoke_token|job_endpoints|read_logs"
    # The region would call whatever addresses it made up.
    spared += "|add_region|set_destination|add_metric_source"
    description = f"{region.env['TW_URL']}/openapi.json"
    # The first request builds it, which on a busy machine takes longer than schemathesis waits.
    httpx.get(description, timeout=120, trust_env=False).raise_for_status()
    done = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            description,
            f"--header=Authorization: Bearer {token}",
            "--checks=not_a_server_error,response_schema_conformance,status_code_conformance",
            "--phases=examples,fuzzing",
            f"--max-examples={examples or 4}",
            *(["--continue-on-failure"] if examples else ["--seed=7"]),
            "--suppress-health-check=all",
            # One pattern only: given two, it spares just the operations that match both.
            f"--exclude-operation-id-regex={spared}",
        ],
        cwd=tmp_path,
        env=os.environ | {"NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    print(done.stdout[-1000:])
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
