"""Whole applications, from their files to their answers, through `tw` alone."""

import asyncio
import json
import os
import re
import signal

import httpx
import pytest

from support import images
from support.waiting import wait_until

pytestmark = [
    images.needs_containers(),
    images.needs_private_network(),
    images.needs("redis-server"),
]

COMPOSE = """
x-common: &common
  restart: always
  stop_grace_period: 1s
services:
  proxy:
    <<: *common
    image: ${PROXY_IMAGE}
    command: httpd -f -p 80 -h /site
    ports: ["8080:80"]
    volumes: [./proxy:/site/cgi-bin:ro]
    depends_on: [web_app]
  web_app:
    <<: *common
    build: ./web
    env_file: web.env
    environment: {REDIS_HOST: cache, REDIS_PORT: 6379}
    secrets: [signature]
    deploy: {replicas: 2}
    depends_on:
      cache: {condition: service_healthy}
  cache:
    <<: *common
    image: ${REDIS_IMAGE}
    command: --protected-mode no
    volumes: [counts:/data]
    healthcheck:
      test: printf 'PING\\r\\nQUIT\\r\\n' | nc 127.0.0.1 6379 | grep -q PONG
      interval: 200ms
volumes:
  counts:
secrets:
  signature: {file: signature.txt}
"""
COUNTER = """#!/bin/sh
visits=$(printf 'INCR visits\\r\\nQUIT\\r\\n' | nc "$REDIS_HOST" "$REDIS_PORT" | tr -dc 0-9)
printf 'Content-Type: text/plain\\r\\n\\r\\n'
printf '%s %s %s' "$GREETING" "$visits" "$(cat /run/secrets/signature)"
"""
FORWARD = """#!/bin/sh
printf 'Content-Type: text/plain\\r\\n\\r\\n'
wget -q -O - http://web_app:8000/cgi-bin/count 2>&1
"""
ORDERED = """
kind: variables
defaults: {release: 1, code: 0}
---
kind: job
name: site
labels: {team: "<shop>"}
after: [migrate]
command: [sleep, "3600"]
env: {RELEASE: "${var.release}"}
update: {min_healthy: 0}
---
kind: job
name: migrate
type: batch
command: [sh, -c, "until [ -e ${var.gate} ]; do sleep 0.1; done; exit ${var.code}"]
env: {RELEASE: "${var.release}"}
"""


@pytest.fixture(scope="module")
def stack(new_module_stack):
    patient = {"TW_SUSPECT_AFTER": "60s", "TW_LOST_AFTER": "120s"}
    return new_module_stack(hosts=2, namespaces=True, env=patient)


def test_a_compose_application_of_three_services_runs_as_imported(stack, tmp_path):
    counter = images.entry("site/cgi-bin/count", COUNTER, mode=0o755)
    serve = ["httpd", "-f", "-p", "8000", "-h", "/site"]
    web = images.busybox_image(tmp_path / "web-image", counter, Cmd=serve)
    proxy, redis = images.busybox_image(tmp_path / "plain"), images.redis_image(tmp_path / "redis")
    files = {
        "compose.yaml": COMPOSE,
        ".env": f"PROXY_IMAGE={proxy.name}\nREDIS_IMAGE={redis.name}\n",
        "web.env": "GREETING='Hello, visitor'\n",
        "proxy/visit": FORWARD,
        "signature.txt": "signed",
    }
    (tmp_path / "proxy").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "proxy/visit").chmod(0o755)

    options = ["--prefix", "shop", "--image", f"web_app={web.name}"]
    imported = stack.tw("import", "compose", "compose.yaml", *options, cwd=tmp_path)
    set_secret = imported.stderr.split("`tw ")[1].split("`")[0]
    stack.tw(*set_secret.split(), cwd=tmp_path)
    stack.tw("apply", "-", "--strict", input=imported.stdout)

    [entry] = stack.get("jobs/shop-proxy")["tasks"]
    answers = [
        httpx.get(f"http://{entry['address']}:8080/cgi-bin/visit", trust_env=False, timeout=30).text
        for _ in "12"
    ]
    assert answers == ["Hello, visitor 1 signed", "Hello, visitor 2 signed"]
    cache, app, front = (
        stack.get(f"jobs/shop-{job}")["rollout"] for job in ("cache", "web-app", "proxy")
    )
    assert cache["ended_at"] <= app["started_at"] and app["ended_at"] <= front["started_at"]


def test_ordered_jobs_wait_survive_a_terminated_workflow_and_fail_together(stack, tmp_path):
    (tmp_path / "jobs.yaml").write_text(ORDERED)
    given = [tmp_path, "--var", f"gate={tmp_path}/open"]
    assert stack.tw("plan", *given, "--detailed-exitcode", check=False).returncode == 3
    stack.tw("apply", *given, "--detach")
    assert "waits for job migrate to succeed" in stack.tw("job", "status", "site").stdout
    workflow_id = stack.get("jobs/site")["rollout"]["workflow_id"]

    async def on_workflow(call):
        return await call(
            (await stack.temporal_client(direct=True)).get_workflow_handle(workflow_id)
        )

    def steps():
        events = asyncio.run(on_workflow(lambda run: run.fetch_history())).events
        return [e.activity_task_scheduled_event_attributes.activity_type.name for e in events]

    wait_until(lambda: "EarlierJobsAreReady" in steps())
    asyncio.run(on_workflow(lambda run: run.terminate()))
    (tmp_path / "open").touch()
    stack.tw("job", "wait", "site", "--timeout", "100s")
    assert asyncio.run(on_workflow(lambda run: run.result()))["state"] == "succeeded"
    assert stack.tw("plan", *given, "--detailed-exitcode").returncode == 0

    [before] = stack.get("jobs/site")["tasks"]
    failed = stack.tw("apply", *given, "--var", "release=2", "--var", "code=1", check=False)
    assert failed.returncode == 1
    assert (
        "job site: revision 2 failed: it did not begin, because job migrate failed" in failed.stderr
    )
    assert stack.get("jobs/site")["tasks"][0]["pid"] == before["pid"]

    listed = stack.tw("job", "list", "--label", "team=<shop>").stdout.splitlines()
    assert len(listed) == 2 and listed[1].startswith("site") and "team=<shop>" in listed[1]
    with stack.http_as(None) as browser:
        browser.post("/sign-in", data={"token": stack.env["TW_TOKEN"]})
        page = wait_until(
            lambda: browser.get("/jobs?label=team").text, holds=lambda p: "job-site" in p
        )
        assert "job-migrate" not in page
        assert all("team=&lt;shop&gt;" in each for each in (page, browser.get("/jobs/site").text))


def test_a_plan_says_when_a_tag_points_at_another_image(stack, tmp_path):
    def notes(**fields):
        [plan] = stack.http.post(
            "/api/v1/documents/plan", json={"documents": [job | fields]}
        ).json()
        return " ".join(plan["notes"])

    first = images.busybox_image(tmp_path / "image", tag="stable")
    job = {"kind": "job", "name": "tagged", "image": first.name, "command": ["sleep", "3600"]}
    job |= {"update": {"min_healthy": 0}, "stop": {"timeout": 0}}
    stack.tw("apply", "-", input=json.dumps(job))
    assert notes() == ""

    second = images.busybox_image(tmp_path / "image", images.entry("new"), tag="stable")
    shown = stack.tw("plan", "-", "--detailed-exitcode", input=json.dumps(job)).stdout
    assert f"now points at another image, {second.digest} (the job runs {first.digest})" in shown
    assert (
        f"keeps the old one; to roll it out, use a new tag or write image: {first.name}@" in shown
    )
    assert "applying this rolls that out" in notes(env={"A": "1"})

    (tmp_path / "image/index.json").unlink()
    assert "it is not known whether the tag" in notes()


def test_a_job_with_an_init_step_and_a_sidecar_from_its_rollout_to_its_pages(stack, tmp_path):
    def apply(*flags, check=True, **changes):
        return stack.tw("apply", "-", *flags, input=json.dumps(job | changes), check=check)

    def logs(part, *flags):
        return stack.tw("logs", "pod", "--part", part, "--task", "0", *flags).stdout

    def tools(text):
        return images.busybox_image(tmp_path / "tools", images.entry("made", text), tag="v1").name

    serve = ["sh", "-c", "cat /made; exec httpd -f -p 80 -h /www"]
    sidecar = {"name": "server", "image": tools("first\n"), "command": serve}
    sidecar |= {"resources": {"cpu": 0.5, "memory": "64Mi"}, "stop": {"timeout": 0}}
    step = {"name": "page", "command": ["sh", "-c", "echo '<b>' | tee /www/index.html"]}
    job = {"kind": "job", "name": "pod", "image": images.busybox_image(tmp_path / "main").name}
    job |= {"command": ["sleep", "3600"], "resources": {"cpu": 0.25}, "stop": {"timeout": 0}}
    job |= {"network": "private", "ports": {"web": {"to": 80}}, "health": {"http": "/"}}
    job |= {"scratch": {"www": "/www"}, "init": [step], "sidecars": [sidecar]}
    job |= {"update": {"min_healthy": 0}}
    apply("--strict")

    [task] = stack.get("jobs/pod")["tasks"]
    assert [(part["name"], part["state"]) for part in task["parts"]] == [
        ("page", "succeeded"),
        ("server", "running"),
    ]
    assert (logs("page"), logs("server")) == ("<b>\n", "first\n")
    misspelt = stack.tw("logs", "pod", "--part", "servr", check=False)
    assert misspelt.returncode and re.search("did you mean .?server", misspelt.stderr)

    os.kill(task["parts"][1]["pid"], signal.SIGKILL)
    wait_until(lambda: stack.get("jobs/pod")["tasks"][0]["parts"][1]["restarts"])
    status = stack.tw("job", "status", "pod").stdout
    assert re.search(r"0 +server +sidecar +running +1 +137", status)
    assert logs("server", "--previous") == "first\n"
    with stack.http_as(None) as browser:
        browser.post("/sign-in", data={"token": stack.env["TW_TOKEN"]})
        wait_until(lambda: "exited with code 137" in browser.get("/jobs/pod/tasks/0").text)
        assert "&lt;b&gt;" in browser.get("/jobs/pod/logs?task=0&part=page").text

    # A task that starts later gets the image that the first one got, wherever the tag points now.
    tools("second\n")
    planned = stack.tw("plan", "-", input=json.dumps(job)).stdout
    assert f"the tag {sidecar['image']} now points at another image" in planned
    stack.tw("job", "restart", "pod")
    wait_until(lambda: logs("server") == "first\n")

    [task] = stack.get("jobs/pod")["tasks"]
    failed = apply(check=False, sidecars=[sidecar | {"image": f"oci:{tmp_path}/absent:v1"}])
    assert failed.returncode == 1 and "absent" in failed.stderr
    assert stack.get("jobs/pod")["tasks"][0]["pid"] == task["pid"]
