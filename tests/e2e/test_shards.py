"""Two shards and two servers, of which parts die. The tests run in order, on one stack."""

import asyncio
import re
import subprocess
from pathlib import Path

import psycopg
import pytest

from opentwine.sdk.client import Client
from opentwine.workers.dev.state import State
from support.services import client_of, outcome, roll_out, tasks_of
from support.stack import TW
from support.waiting import holds_for, wait_until

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yml"


def job(name, team, version=1, **fields):
    command = ["sleep", str(3600 + version)]
    return {"kind": "job", "name": name, "entitlement": team, "command": command, **fields}


def slow(version):
    return job("web", "shop", version, count=3, update={"min_healthy": "700ms"})


@pytest.fixture(scope="module")
def stack(new_module_stack):
    return new_module_stack(hosts=2, shards=2, servers=2, env={"TW_SUSPECT_AFTER": "8s"})


@pytest.fixture(scope="module")
def tw(stack):
    with client_of(stack) as client:
        for team, shard in (("shop", "shard-1"), ("bank", "shard-2")):
            client.entitlements.apply({"name": team, "quota": {"hosts": 1}})
            client.shards.move(team, shard)
        roll_out(client, slow(1), job("still", "shop"), job("vault", "bank"))
        yield client


def pids(tw, name):
    return [task.pid for task in tasks_of(tw, name)]


def starts(stack, name):
    return [len(stack.get(f"jobs/{name}/tasks/{index}/attempts")) for index in range(3)]


def in_mid_rollout(tw, version):
    submitted = tw.jobs.apply(slow(version))
    wait_until(lambda: any(task.revision == version for task in tasks_of(tw, "web")))
    tw.jobs.pause("web")
    assert tw.rollouts.get(submitted.rollout).ended_at is None
    return submitted


def queue_of_last_run(stack, name):
    async def describe():
        temporal = await stack.temporal_client(direct=True)
        return (await temporal.get_workflow_handle(f"job/{name}").describe()).task_queue

    return asyncio.run(describe())


def test_a_move_in_mid_rollout_restarts_no_task(stack, tw):
    bystander = pids(tw, "still")
    submitted = in_mid_rollout(tw, 2)
    tw.jobs.resume("web")
    moved = stack.tw_json("entitlement", "move", "shop", "--shard", "shard-2")
    assert (moved["source"], moved["target"]) == ("shard-1", "shard-2") and moved["ended_at"]
    assert outcome(tw, submitted).state == "succeeded"
    assert (starts(stack, "web"), pids(tw, "still")) == ([2, 2, 2], bystander)
    tw.jobs.restart("still")
    wait_until(lambda: pids(tw, "still") not in (bystander, [None]))
    assert queue_of_last_run(stack, "still") == "shard/shard-2"


def test_a_dead_shard_holds_up_only_its_own_entitlements_which_can_be_moved_away(stack, tw):
    tw.shards.move("bank", "shard-1")
    submitted = in_mid_rollout(tw, 3)
    stack.crash("scheduler-2")
    tw.jobs.resume("web")
    roll_out(tw, job("vault", "bank", 2))
    assert tw.rollouts.get(submitted.rollout).ended_at is None
    with psycopg.connect(stack.env["TW_DATABASE_URL"]) as database:
        # Spares the wait until it counts as dead.
        database.execute("UPDATE shards SET seen_at = seen_at - 60 WHERE name = 'shard-2'")
    assert re.search(r"shard-1 +alive +1 .*\nshard-2 +silent", stack.tw("shard", "list").stdout)

    tw.shards.move("shop", "shard-1")
    assert outcome(tw, submitted).state == "succeeded"
    assert (starts(stack, "web"), queue_of_last_run(stack, "web")) == ([3] * 3, "shard/shard-1")
    assert tw.shards.latest_move("shop").ended_at


def test_a_second_process_carries_its_shard_on(stack, tw, tmp_path):
    def processes():
        return next(each.processes for each in tw.shards.list() if each.name == "shard-1")

    with (tmp_path / "log").open("w") as log:
        command = [TW, "scheduler", "--shard", "shard-1"]
        second = subprocess.Popen(command, env=stack.client_environment(), stderr=log)
    try:
        wait_until(lambda: processes() == 2)
        submitted = in_mid_rollout(tw, 4)
        stack.crash("scheduler")
        tw.jobs.resume("web")
        assert outcome(tw, submitted).state == "succeeded"
        assert starts(stack, "web") == [4] * 3
    finally:
        second.kill()
        second.wait()
        stack.start("scheduler")


def test_metrics_count_blocked_operations_and_failed_workflow_tasks(stack, tw):
    def metrics(token=None):
        with stack.http_as(token) as http:
            return http.get("/metrics").raise_for_status().text

    def largest(name):
        return max(map(float, re.findall(rf"(?m)^opentwine_{name}\S* (\S+)$", metrics())))

    async def start_what_no_worker_knows():
        temporal = await stack.temporal_client(direct=True)
        await temporal.start_workflow("Unknown", id="unknown", task_queue="opentwine")

    assert largest("workflow_task_failures_total") == 0
    asyncio.run(start_what_no_worker_knows())
    tw.jobs.apply(job("giant", "shop", resources={"cpu": 500}))
    wait_until(lambda: largest("oldest_blocked_operation_age_seconds") > 1)
    wait_until(lambda: largest("workflow_task_failures_total") > 0)

    own, other = (tw.tokens.create("reader", entitlement=team).token for team in ("shop", "bank"))
    assert 'entitlement="shop",job_name="giant"' in metrics(own)
    assert not re.search("giant|shop", metrics() + metrics(other))
    assert 'opentwine_hosts{state="healthy"} 2.0' in metrics()
    for name in re.findall(r"opentwine_\w+", ALERTS.read_text()):
        assert re.search(rf"(?m)^{name}\b", metrics()), name


def test_agents_clients_and_rollouts_go_on_through_the_other_server(stack, tw):
    before, port = pids(tw, "still"), State.load(stack.folder).ports["server-2"]
    both = f"{stack.env['TW_URL']},http://127.0.0.1:{port}"
    stack.crash("server")
    with Client(both, stack.env["TW_TOKEN"]) as client:
        # One of the two hosts was polling through the dead server's gateway.
        roll_out(client, job("vault", "bank", 3), job("fresh", "shop"))
        assert "host-2" in stack.tw("host", "list", env={"TW_URL": both}).stdout
        holds_for(lambda: {host.state for host in client.hosts.list()} == {"healthy"}, 8)
        assert pids(client, "still") == before
        assert not list(client.events.list(kind="host.lost"))
    assert "Warning" not in stack.log("server")
