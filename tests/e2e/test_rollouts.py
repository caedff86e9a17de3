"""Rollouts on a real stack, by the CLI and by stock Temporal clients."""

import json
import subprocess
import threading
from pathlib import Path

import httpx
import pytest
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from opentwine.workers.dev.tools import TEMPORAL, find_tool
from support.waiting import eventually, holds_for, wait_until
from support.witness import Witness, pids

WEB = Path(__file__).parents[2] / "examples/web.yaml"


@pytest.fixture
def job(stack, tmp_path, request):
    name = "r-" + request.node.name.removeprefix("test_").replace("_", "-")[:40].strip("-")
    yield Witness(stack, tmp_path, name)
    stack.http.delete(f"/api/v1/jobs/{name}", params={"volumes": True})


def serves(task):
    try:
        url = f"http://{task['address']}:{task['ports']['http']}/"
        return httpx.get(url, timeout=10, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def test_the_web_example_rolls_with_at_most_two_tasks_down(stack, tmp_path):
    first = WEB.read_text().replace("name: web", "name: rolled-web")
    (tmp_path / "web.yaml").write_text(first)
    stack.tw("apply", tmp_path / "web.yaml")
    before = stack.get("jobs/rolled-web")
    down_together, rolled = [], threading.Event()

    def probe():
        while not rolled.wait(0.02):
            down = [task for task in before["tasks"] if not serves(task)]
            # A sweep takes time: only those still down at its end were down together.
            down_together.append(sum(not serves(task) for task in down))

    prober = threading.Thread(target=probe)
    prober.start()
    try:
        (tmp_path / "web.yaml").write_text(first.replace('"1"', '"2"'))
        stack.tw("apply", tmp_path / "web.yaml")
    finally:
        rolled.set()
        prober.join()
    after = stack.get("jobs/rolled-web")
    assert 1 <= max(down_together) <= 2
    assert all(map(serves, after["tasks"]))
    assert not set(pids(before).values()) & set(pids(after).values())
    assert len({task["datacenter"] for task in after["tasks"]}) == 3
    stack.tw("job", "delete", "rolled-web")


def test_a_plan_tells_what_changes_and_an_unchanged_file_does_nothing(stack, job):
    before = job.deploy(1)
    assert stack.tw_json("plan", job.file(1))[0]["action"] == "none"
    stack.tw("apply", job.file(1))
    assert (pids(job.status()), job.status()["revision"]) == (pids(before), 1)

    [plan] = stack.tw_json("plan", job.file(2, count=4))
    assert [change["path"] for change in plan["changes"]] == ["env.VERSION", "count"]
    assert (plan["restart"], plan["start"], plan["fits"]) == ([0, 1, 2], [3], True)
    [plan] = stack.tw_json("plan", job.file(1, resources={"cpu": 100}), check=False)
    assert not plan["fits"]
    assert "CPU" in plan["reason"]
    assert job.status()["revision"] == 1

    job.deploy(1, count=4)
    stale = stack.tw("apply", job.file(2), "--if-revision", 1, check=False)
    assert stale.returncode == 1
    assert "revision 2" in stale.stderr


def test_a_bad_revision_is_reverted_and_apply_fails(stack, job):
    job.deploy(1)
    update = {"progress_deadline": "2s", "auto_revert": True, "min_healthy": "2s"}
    done = stack.tw("apply", job.file("bad", update=update), check=False)
    assert done.returncode == 1
    assert "not healthy within 2s" in done.stdout + done.stderr
    job.wait_for_tasks(1)
    assert job.fewest_up(3) == 2
    history = stack.tw_json("job", "history", job.name)
    assert sorted((entry["revision"], entry["outcome"]) for entry in history) == [
        (1, "succeeded"),
        (2, "failed"),
        (3, "succeeded"),
    ]


def test_a_good_revision_supersedes_one_that_is_stuck(stack, job):
    job.deploy(1)
    stuck = job.submit("bad", update={"min_healthy": "5s"})
    wait_until(lambda: ["crash", "0", "bad"] in [line[:3] for line in job.lines()])
    job.deploy(2)
    assert job.starts(2) == [0, 1, 2]
    assert job.fewest_up(3) == 2
    assert stack.get(f"rollouts/{stuck['rollout']}")["state"] == "superseded"


def test_a_canary_waits_for_promotion_and_its_revert_does_not(stack, job):
    job.deploy(1, update={"canary": 1})
    job.submit(2, update={"canary": 1})
    job.wait(lambda status: status["state"] == "canary")
    wait_until(job.versions, holds=lambda found: found == {"1": 2, "2": 1})
    holds_for(lambda: job.starts(2) == [0], 1)
    stack.tw("job", "promote", job.name)
    stack.tw("job", "wait", job.name)
    job.wait_for_tasks(2)
    stack.tw("job", "revert", job.name)
    job.wait_for_tasks(1)


def test_a_stopped_job_comes_back_on_its_hosts_with_its_data(stack, job):
    command = [
        "sh",
        "-c",
        "echo start >> ${volumes.data}/starts; cat ${volumes.data}/starts; exec sleep 9999",
    ]
    job.submit(1, count=2, command=command, volumes={"data": {"path": "/data"}})
    before = job.wait(lambda status: status["settled"] and status["healthy"] == 2)
    wait_until(lambda: "start" in stack.tw("logs", job.name, "--task", 1).stdout)
    stack.tw("job", "stop", job.name)
    assert {task["state"] for task in job.status()["tasks"]} == {"stopped"}
    stack.tw("job", "start", job.name)
    assert [t["host"] for t in job.status()["tasks"]] == [t["host"] for t in before["tasks"]]
    wait_until(lambda: stack.tw("logs", job.name, "--task", 1).stdout.count("start") == 2)


async def test_a_stock_client_deploys_and_steers_by_updates(stack, job):
    client = await stack.temporal_client()
    options = {"task_queue": "opentwine"}
    name = f"rollout/default/{job.name}"
    result = await client.execute_workflow("JobRollout", {"spec": job.spec(1)}, id=name, **options)
    assert (result["state"], result["updated"]) == ("succeeded", 3)

    spec = job.spec(2, update={"canary": 1})
    rollout = await client.start_workflow("JobRollout", {"spec": spec}, id=name, **options)
    await eventually(
        lambda: rollout.query("progress"), holds=lambda p: p and p["state"] == "canary"
    )
    await rollout.execute_update("pause")
    await rollout.execute_update("promote")
    job.wait(lambda status: "paused" in status["waiting"])
    await rollout.execute_update("resume")
    await rollout.result()
    job.wait_for_tasks(2)
    authors = {event["kind"]: event["author"] for event in stack.get("events", job=job.name)}
    assert authors["rollout.promoted"] == authors["rollout.started"] == stack.get("whoami")["name"]

    spec = job.spec(3, update={"canary": 1, "auto_revert": True})
    rollout = await client.start_workflow("JobRollout", {"spec": spec}, id=name, **options)
    await rollout.execute_update("abort")
    with pytest.raises(WorkflowFailureError) as failure:
        await rollout.result()
    assert "aborted" in failure.value.cause.message
    job.wait_for_tasks(2)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"spec": {"kind": "job", "name": "x", "comand": ["true"]}}, "comand"),
        ({"spec": {"kind": "profile", "name": "x"}}, "job"),
        ({"job": "x"}, "one argument"),
        ("text", "one argument"),
    ],
)
async def test_a_workflow_with_bad_input_fails_at_once(stack, given, cause):
    client = await stack.temporal_client()
    with pytest.raises(WorkflowFailureError) as failure:
        await client.execute_workflow(
            "JobRollout", given, id="rollout/default/x", task_queue="opentwine"
        )
    assert cause in failure.value.cause.message


def test_the_temporal_cli_deploys(stack, job):
    env = stack.env
    done = subprocess.run(
        [
            *(find_tool(TEMPORAL), "workflow", "execute", "--tls=false"),
            *("--address", env["TW_TEMPORAL_ADDRESS"], "--api-key", env["TW_TOKEN"]),
            *("--namespace", env["TW_TEMPORAL_NAMESPACE"], "--type", "JobRollout"),
            *("--task-queue", "opentwine", "--workflow-id", "rollout/default/by-cli"),
            *("--input", json.dumps({"spec": job.spec(1)})),
        ],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    job.wait_for_tasks(1)


async def test_a_team_cannot_take_over_or_steer_another_teams_job(stack, job):
    stack.http.post(
        "/api/v1/entitlements", json={"kind": "entitlement", "name": "rivals"}
    ).raise_for_status()
    before = job.deploy(1)
    theirs = job.submit(2, update={"canary": 1})
    client = await stack.temporal_client(stack.token("operator", entitlement="rivals"))
    for given in (
        {"spec": job.spec(3, entitlement="rivals")},
        {"spec": job.spec(3)},
        {"revert": {"job": job.name, "to": 1}},
        {"resume": theirs["rollout"]},
    ):
        with pytest.raises(WorkflowFailureError) as failure:
            await client.execute_workflow(
                "JobRollout", given, id="rollout/rivals/grab", task_queue="opentwine"
            )
        assert failure.value.cause.type == "forbidden"
    with pytest.raises(RPCError) as refusal:
        await client.get_workflow_handle(theirs["workflow_id"]).execute_update("promote")
    assert refusal.value.status == RPCStatusCode.PERMISSION_DENIED
    after = job.wait(lambda status: status["state"] == "canary")
    assert (after["revision"], after["entitlement"]) == (2, before["entitlement"])


async def test_an_idle_job_has_no_open_workflow(stack, job):
    job.deploy(1)
    client = await stack.temporal_client()

    async def still_open():
        running = client.list_workflows("ExecutionStatus = 'Running'")
        return [each.id async for each in running if job.name in each.id]

    await eventually(still_open, holds=lambda ids: ids == [])
