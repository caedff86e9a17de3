"""A shard with a Temporal of its own, which dies. The tests run in order, on one stack."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from support.agent_0_1 import EarlierAgent
from support.services import client_of, outcome, roll_out, tasks_of
from support.stack import TW
from support.waiting import eventually, wait_until

CONTROLLER = Path(__file__).parents[2] / "examples/controllers/replicas_first.py"


def job(name, team, version=1, **fields):
    command = ["sleep", str(3600 + version)]
    return {"kind": "job", "name": name, "entitlement": team, "command": command, **fields}


def web(version):
    controller = {"name": "ordered"}
    return job("web", "shop", version, count=3, controller=controller, update={"min_healthy": "1s"})


@pytest.fixture(scope="module")
def stack(new_module_stack):
    env = {"TW_SUSPECT_AFTER": "20s", "TW_LOST_AFTER": "60s"}
    return new_module_stack(hosts=2, shards=2, separate_stores=True, env=env)


@pytest.fixture(scope="module")
def tw(stack):
    """The team's one controller process runs throughout."""
    with client_of(stack) as client:
        for team, shard in (("shop", "shard-2"), ("bank", "shard-1")):
            client.entitlements.apply({"name": team, "quota": {"hosts": 1}})
            client.shards.move(team, shard)
        env = stack.client_environment(client.tokens.create("controller", entitlement="shop").token)
        command = [TW, "controller", CONTROLLER, "--name", "ordered", "--entitlement", "shop"]
        with subprocess.Popen(command, env=env) as controller:
            try:
                roll_out(client, web(1), job("still", "shop"), job("vault", "bank"))
                yield client
            finally:
                controller.terminate()


def starts(stack):
    return [len(stack.get(f"jobs/web/tasks/{index}/attempts")) for index in range(3)]


def in_mid_rollout(tw, version):
    submitted = tw.jobs.apply(web(version))
    wait_until(lambda: any(task.revision == version for task in tasks_of(tw, "web")))
    tw.jobs.pause("web")
    assert tw.rollouts.get(submitted.rollout).ended_at is None
    return submitted


def describe(stack, workflow_id, token=None, namespace="default"):
    async def ask():
        address, key = stack.env["TW_TEMPORAL_ADDRESS"], token or stack.env["TW_TOKEN"]
        temporal = await Client.connect(address, namespace=namespace, api_key=key, tls=False)
        handle = temporal.get_workflow_handle(workflow_id)
        events = [event async for event in handle.fetch_history_events(page_size=2)]
        assert [event.event_id for event in events] == list(range(1, len(events) + 1))
        return await handle.describe()

    return asyncio.run(ask())


def test_the_first_shard_gets_default_and_a_shell_can_load_the_settings(stack):
    script = 'set -a; . ./env; echo "$TW_SHARD_DATABASES"'
    loaded = subprocess.check_output(["sh", "-c", script], cwd=stack.folder, text=True)
    assert loaded.strip() == stack.env["TW_SHARD_DATABASES"]
    assert list(json.loads(loaded)) == ["shard-2"]
    assert stack.get("entitlements/default")["shard"] == "shard-1"


def test_a_team_sees_one_namespace_though_its_job_is_controlled_in_another_temporal(stack, tw):
    submitted = in_mid_rollout(tw, 2)
    ui = json.loads(stack.env["TW_SHARD_TEMPORALS"])["shard-2"]["ui_url"]
    assert f"{ui}/namespaces/default/workflows/job%2Fweb" in stack.http.get("/jobs/web").text
    tw.jobs.resume("web")
    assert outcome(tw, submitted).state == "succeeded"

    shop, bank = (tw.tokens.create("reader", entitlement=team).token for team in ("shop", "bank"))
    assert describe(stack, "job/web", shop).task_queue == "shard/shard-2"
    assert describe(stack, submitted.workflow_id, shop).workflow_type == "JobRollout"
    with pytest.raises(RPCError, match="may not read"):
        describe(stack, "job/web", bank)
    with pytest.raises(RPCError, match="not found"):
        describe(stack, "job/web", namespace="default@")


def test_a_dead_temporal_holds_up_only_its_shard_whose_entitlement_can_be_moved_away(stack, tw):
    bystander = tasks_of(tw, "still")[0].pid
    submitted = in_mid_rollout(tw, 3)
    stack.crash("temporal-shard-2")
    tw.jobs.resume("web")
    roll_out(tw, job("vault", "bank", 2))
    assert tw.rollouts.get(submitted.rollout).ended_at is None
    health = stack.tw("health", "stores", check=False)
    assert health.returncode == 1 and "shard-2: Temporal at" in health.stderr
    assert "region" not in health.stderr
    wait_until(lambda: [each.alive for each in tw.shards.list()] == [True, False])

    assert stack.tw_json("entitlement", "move", "shop", "--shard", "shard-1")["ended_at"]
    assert outcome(tw, submitted).state == "succeeded"
    assert (starts(stack), tasks_of(tw, "still")[0].pid) == ([3] * 3, bystander)
    assert describe(stack, "job/web").task_queue == "shard/shard-1"


def test_the_entitlement_moves_back_in_mid_rollout_and_its_controller_follows(stack, tw):
    bystander = tasks_of(tw, "still")[0].pid
    stack.start("temporal-shard-2")
    wait_until(lambda: all(each.alive for each in tw.shards.list()))
    submitted = in_mid_rollout(tw, 4)
    assert stack.tw_json("entitlement", "move", "shop", "--shard", "shard-2")["ended_at"]
    tw.jobs.resume("web")
    assert outcome(tw, submitted).state == "succeeded"
    assert (starts(stack), tasks_of(tw, "still")[0].pid) == ([4] * 3, bystander)
    assert describe(stack, "job/web").task_queue == "shard/shard-2"
    left_behind = describe(stack, "job/web", namespace="default@")
    assert left_behind.status != WorkflowExecutionStatus.RUNNING


async def test_an_agent_of_release_0_1_runs_the_tasks_of_a_shard_with_its_own_temporal(stack, tw):
    agent = EarlierAgent(stack, "earlier", {"release": "earlier"})
    running = asyncio.create_task(agent.run())
    try:
        await eventually(lambda: agent.quiet_heartbeats or (running.done() and running.result()))
        tw.entitlements.apply({"name": "shop", "quota": {"hosts": 2}})
        spec = job("earlier", "shop", placement={"require": {"release": "earlier"}})
        await asyncio.to_thread(roll_out, tw, spec)
    finally:
        running.cancel()


def test_a_server_and_another_shard_start_while_a_shards_stores_are_dead(stack):
    for name in ("postgres-shard-2", "temporal-shard-2", "server", "scheduler"):
        stack.crash(name)
    with ThreadPoolExecutor() as pool:
        list(pool.map(stack.start, ("server", "scheduler")))
    with client_of(stack) as client:
        roll_out(client, job("vault", "bank", 3))
