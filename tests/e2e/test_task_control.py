"""Teams' own controllers, good and bad, against a real stack."""

import asyncio
import subprocess
from pathlib import Path

from temporalio import activity
from temporalio.worker import Worker

from support.stack import TW
from support.waiting import eventually
from support.witness import Witness

EXAMPLE = Path(__file__).parents[2] / "examples/controllers/replicas_first.py"


def controlled(stack, folder, name):
    return Witness(stack, folder, name, controller={"name": name, "timeout": "2s"})


def test_the_example_controller_orders_a_rollout(stack, tmp_path):
    job = controlled(stack, tmp_path, "ordered")
    token = stack.token("controller", entitlement="default")
    command = [TW, "controller", EXAMPLE, "--name", "ordered"]
    with subprocess.Popen(command, env=stack.client_environment(token)) as controller:
        try:
            job.deploy(1)
            job.deploy(2, update={"max_unavailable": 3})
            assert job.starts(2) == [1, 2, 0]
            assert job.fewest_up(3) == 2
            stack.tw("job", "delete", job.name)
        finally:
            controller.terminate()


async def test_a_bad_controller_approves_nothing_wedges_nothing_and_is_named(stack, tmp_path):
    job = controlled(stack, tmp_path, "unruly")
    await asyncio.to_thread(job.deploy, 1)
    job.submit(2)

    async def says(text):
        status = await eventually(job.status, holds=lambda status: text in status["waiting"])
        assert text in status["operations"][0]["reason"]
        assert job.starts(2) == []

    await says("no worker polls the queue controller/default/unruly")
    assert "no worker polls" in stack.tw("job", "status", job.name).stdout

    async def slow(request):
        await asyncio.sleep(2.5)
        return {"ack": [op["id"] for op in request["pending"]]}

    async def crashing(request):
        raise RuntimeError("out of ideas")

    def answering(reply):
        return lambda request: asyncio.sleep(0, reply)

    behaviour = slow

    @activity.defn(name="TaskControl")
    async def task_control(request: dict):
        return await behaviour(request)

    client = await stack.temporal_client()
    async with Worker(client, task_queue="controller/default/unruly", activities=[task_control]):
        await says("timed out")
        for behaviour, text in (  # noqa: B007 (read by the activity)
            (crashing, "failed: out of ideas"),
            (answering({"ack": "everything"}), "invalid answer (ack"),
            (answering(b"\xff\x00"), "invalid answer (the reply"),
            (answering({"ack": ["x"], "reason": "a\x00b"}), "1 id(s) that were not offered"),
            (answering({"ack": [], "actions": {"a\x00": "x"}}), "invalid answer (actions.a:"),
            (answering(None), "invalid answer"),
        ):
            await says(text)

        stack.tw("job", "approve", job.name, job.status()["operations"][1]["id"])
        await eventually(lambda: job.starts(2) == [1])

        def greedy(request):
            return asyncio.sleep(0, {"ack": [op["id"] for op in request["pending"]]})

        behaviour = greedy
        await eventually(job.versions, holds=lambda found: found == {"2": 3})
        assert job.fewest_up(3) == 2
        stack.http.delete(f"/api/v1/jobs/{job.name}")
        await eventually(lambda: job.versions() == {})
    assert "operations.overridden" in [e["kind"] for e in stack.get("events", job=job.name)]
