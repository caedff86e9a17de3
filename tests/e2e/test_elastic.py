"""Autoscaling, cron, batch and system jobs, rebalancing and lending, on a real stack."""

import re
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

from support.prometheus import empty_prometheus
from support.waiting import eventually, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/elastic/run.py"
NAP = ["sleep", "3600"]


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=3)


@pytest.fixture
def apply(stack):
    """Applies jobs that are deleted after the test."""
    names = set()

    def submit(name, command, **fields):
        spec = {"kind": "job", "name": name, "command": command, "update": {"min_healthy": 0}}
        reply = stack.http.post("/api/v1/jobs", json={"spec": spec | fields})
        assert reply.is_success, reply.text
        names.add(name)

    yield submit
    for name in names:
        stack.http.delete(f"/api/v1/jobs/{name}").raise_for_status()
    wait_until(lambda: stack.get("hosts"), holds=lambda hs: not any(h["entitlement"] for h in hs))


def wait_for(stack, job, condition):
    return wait_until(lambda: stack.get(f"jobs/{job}"), holds=condition, interval=0.2)


def runs(count):
    return lambda job: job["settled"] and job["task_states"] == {"running": count}


def test_a_job_follows_a_query_to_a_real_prometheus(stack, apply, tmp_path, claims):
    metric = {"prometheus": "main", "query": "vector(250)"}
    apply("queried", NAP, autoscale={"min": 1, "max": 5, "metric": metric, "target": 100})
    with empty_prometheus(tmp_path, claims.port()) as url:
        wait_for(stack, "queried", lambda job: "source add main" in job["autoscale"]["reason"])
        stack.tw("metric", "source", "add", "main", url)
        wait_for(stack, "queried", runs(3))
    wait_for(stack, "queried", lambda job: "cannot be reached" in job["autoscale"]["reason"])
    assert "Holding at 3: the metric has no value" in stack.tw("job", "status", "queried").stdout


def test_a_job_shrinks_on_the_cpu_that_agents_measure(stack, apply, tmp_path):
    apply(
        "idler", NAP, count=2, autoscale={"min": 1, "max": 5, "target": "50%", "scale_in_after": 0}
    )
    history = tmp_path / "history.csv"
    rows = (f"{datetime.fromtimestamp(time.time() - n * 3600, UTC)},1" for n in range(1, 73))
    history.write_text("timestamp,value\n" + "\n".join(rows))
    assert stack.tw_json("metric", "load", "idler", "cpu", history)["recorded"] == 72
    wait_for(stack, "idler", runs(1))
    chart = stack.get("jobs/idler/autoscale", span=7 * 86400)
    assert len(chart["past"]) > 72 and {point["count"] for point in chart["ahead"]} == {1}


async def test_a_cron_job_runs_when_its_temporal_schedule_fires(stack, apply, tmp_path):
    marks = tmp_path / "marks"
    command = ["sh", "-c", f"echo ran >>{marks}"]
    apply("yearly", command, type="batch", schedule="17 3 29 2 *")
    schedule = (await stack.temporal_client(direct=True)).get_schedule_handle(
        "opentwine/cron/yearly"
    )
    await eventually(schedule.describe, ignoring=Exception)
    assert not marks.exists()
    for run in (1, 2):
        await schedule.trigger()
        wait_until(lambda: marks.read_text().count("ran"), holds=run.__eq__, ignoring=OSError)
        wait_for(stack, "yearly", lambda job: job["task_states"] == {"succeeded": 1})


def test_batch_tasks_are_retried_and_keep_their_exit_codes(stack, apply, tmp_path):
    # Task 0 works at once, task 1 at its second try, and task 2 never.
    tries = f"{tmp_path}/${{task.index}}"
    script = f"echo >>{tries}; [ $(wc -l <{tries}) -gt ${{task.index}} ] || exit 7"
    apply("tries", ["sh", "-c", script], type="batch", count=3, retries=1)
    assert stack.tw("job", "wait", "tries", check=False).returncode == 1
    tasks = stack.get("jobs/tries")["tasks"]
    ends = [(task["state"], task["exit_code"]) for task in tasks]
    assert ends == [("succeeded", 0), ("succeeded", 0), ("failed", 7)]
    assert [len((tmp_path / str(index)).read_text()) for index in range(3)] == [1, 2, 2]


def test_a_system_job_follows_its_entitlements_hosts_and_holds_none(stack, apply):
    def hosts_of(job, count):
        return {task["host"] for task in wait_for(stack, job, runs(count))["tasks"]}

    apply("shipper", NAP, type="system")
    assert wait_for(stack, "shipper", lambda job: job["settled"])["tasks"] == []
    apply("tenant", NAP, count=2)
    assert hosts_of("shipper", 2) == hosts_of("tenant", 2)
    stack.http.post("/api/v1/jobs/tenant/stop").raise_for_status()
    wait_for(stack, "shipper", lambda job: job["tasks"] == [])


async def test_the_rebalancer_repairs_spread_by_command_and_on_its_schedule(stack, apply):
    def hosts():
        return {task["host"] for task in stack.get("jobs/huddled")["tasks"]}

    apply("huddled", NAP, count=2, placement={"spread": []})
    wait_for(stack, "huddled", runs(2))
    apply("huddled", NAP, count=2)
    wait_for(stack, "huddled", lambda job: job["revision"] == 2 and job["settled"])
    assert len(hosts()) == 1

    # In the background it leaves such young tasks alone.
    temporal = await stack.temporal_client(direct=True)
    schedule = temporal.get_schedule_handle("opentwine/rebalance")
    await schedule.trigger()
    described = await eventually(schedule.describe, holds=lambda found: found.info.recent_actions)
    run = described.info.recent_actions[-1].action.workflow_id
    assert await temporal.get_workflow_handle(run).result() == 0

    wait_until(lambda: stack.http.post("/api/v1/rebalance", json={"dry_run": True}).json()["moves"])
    shown = stack.tw("rebalance", "--dry-run").stdout
    assert "spread" in shown and "Nothing was moved" in shown and len(hosts()) == 1
    (move,) = stack.tw_json("rebalance")["moves"]
    wait_for(stack, "huddled", runs(2))
    assert hosts() == {move["source"], move["destination"]}


def test_idle_hosts_run_batch_work_and_are_back_by_the_deadline(stack):
    played = subprocess.run(
        [sys.executable, EXAMPLE], env=stack.client_environment(), capture_output=True, text=True
    )
    assert played.returncode == 0, played.stdout + played.stderr
    # In `tw host list`, while they were lent.
    assert len(re.findall(r"(?m)^host-(?=.*analytics)(?=.*crunching).*$", played.stdout)) == 2
    with psycopg.connect(stack.env["TW_DATABASE_URL"]) as connection:
        loans = connection.execute("SELECT lender, ended_at <= deadline FROM loans").fetchall()
    assert loans == [("storefront", True)] * 2
    assert [(h["profile"], h["lent_to"]) for h in stack.get("hosts")] == [("serving", None)] * 3
    assert stack.get("jobs/crunch")["task_states"] == {"pending": 6}
    what_if = stack.tw_json("capacity", "--what-if", "--cores", 36, "--memory", "8Gi", "--cost", 2)
    assert (what_if["today"]["hosts"], what_if["proposed"]["cost"]) == (3, 6)
