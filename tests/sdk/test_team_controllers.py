"""What a team does: write a controller, try it with the kit, and run it."""

import asyncio
import contextlib
import os
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from opentwine.schemas.errors import BadInput
from opentwine.sdk import Controller, Gateway, Response, approve
from opentwine.sdk.controllers import Etcd, wire
from opentwine.sdk.loading import load_controller
from opentwine.sdk.testing import SimulatedJob, approved_tasks, make_request, make_task

EXAMPLES = Path(__file__).parents[2] / "examples/controllers"
REPLICAS_FIRST = str(EXAMPLES / "replicas_first.py")
HEAD = "from opentwine.sdk import Controller\n"


class Reckless(Controller):
    async def decide(self, request):
        return approve(request.pending)


def test_the_example_controller_rolls_drains_and_scales_one_task_at_a_time():
    controller, job = load_controller(REPLICAS_FIRST), SimulatedJob(3, refusals=0.3)
    job.rollout()
    assert job.run(controller).order == [1, 2, 0]
    job.drain(0, 1, move=True)
    job.scale(4)
    record = job.run(controller)
    assert (record.finished, record.worst_down) == (True, 1)
    assert [task.host for task in job.tasks.values()] == ["spare-1", "spare-2", "host-3", "spare-4"]


def test_the_kit_shows_a_hold_and_its_reason():
    controller, job = load_controller(REPLICAS_FIRST), SimulatedJob(3)
    job.fail(2, replace=False)
    job.rollout()
    record = job.run(controller)
    assert (record.finished, record.order) == (False, [])
    assert "[2]" in record.reason
    job.recover(2)
    assert job.run(controller).finished


@pytest.mark.parametrize(("max_unavailable", "worst"), [("100%", 6), (2, 2)])
def test_the_kit_shows_a_reckless_controller_for_what_it_is(max_unavailable, worst):
    job = SimulatedJob(6, max_unavailable=max_unavailable)
    job.rollout()
    assert job.run(Reckless()).worst_down == worst


@pytest.mark.parametrize(
    ("answer", "error"), [(None, TypeError), (Response(ack=["made-up"]), AssertionError)]
)
def test_a_wrong_answer_fails_the_teams_test(answer, error):
    class Wrong(Controller):
        def decide(self, request):
            return answer

    with pytest.raises(error, match=r"returned NoneType|was not offered"):
        approved_tasks(Wrong(), make_request(1, [0]))


@pytest.mark.parametrize(
    ("text", "suffix", "complaint"),
    [
        ("x = (", "", r"mine.py:1: "),
        ("\nimport no_such_module", "", r"mine.py:2: ModuleNotFoundError"),
        (HEAD, "", "defines no subclass"),
        (HEAD, ":Other", "no Controller named Other"),
        (HEAD + "class A(Controller): pass", "", "A has no decide method"),
        (HEAD + "class A(Controller): decide = print\nclass B(A): pass", "", "choose one"),
        (HEAD, "x", "is not a Python file"),
    ],
)
def test_a_file_with_no_usable_controller_is_explained(tmp_path, text, suffix, complaint):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(BadInput, match=complaint):
        load_controller(f"{tmp_path}/mine.py{suffix}")


def test_the_dev_stacks_token_goes_only_to_the_dev_stack(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (folder := tmp_path / "opentwine/dev").mkdir(parents=True)
    (folder / "env").write_text("TW_TEMPORAL_ADDRESS=127.0.0.1:1\nTW_TOKEN=dev\n")
    dev = Gateway.from_environment({})
    assert (dev.address, dev.token, dev.uses_tls) == ("127.0.0.1:1", "dev", False)
    other = Gateway.from_environment({"TW_TEMPORAL_ADDRESS": "tw.example:7701"})
    assert (other.token, other.uses_tls) == (None, True)
    with pytest.raises(BadInput, match="TW_TEMPORAL_ADDRESS"):
        Gateway.from_environment({"TW_URL": "https://tw.example"})


@contextlib.asynccontextmanager
async def http_server(body, status=b"200 OK"):
    """Yields its port and the heads of the requests that it got."""
    heads = []

    async def answer(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))
        with contextlib.suppress(OSError):
            await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], heads


async def test_a_request_that_was_cut_short_is_fetched_whole():
    whole = make_request(3, [0, 1, 2])
    async with http_server(whole.model_dump_json().encode()) as (port, heads):
        gateway = Gateway("127.0.0.1:1", token="secret", url=f"http://127.0.0.1:{port}/")
        assert await gateway.whole(make_request(1, more="/api/v1/rest?n=1")) == whole
        with pytest.raises(BadInput, match="not under TW_URL"):
            await gateway.whole(make_request(1, more=f"http://localhost:{port}/api/v1/rest"))
    (head,) = heads
    assert head.startswith("GET /api/v1/rest?n=1 ") and "Bearer secret" in head


async def test_a_built_in_follows_no_redirect_uses_no_proxy_and_reads_only_so_much(monkeypatch):
    status = b'{"header": {"member_id": "1"}, "leader": "1"}' + b" " * wire.MAX_REPLY_BYTES
    async with http_server(b"") as (elsewhere, strayed):
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{elsewhere}")
        monkeypatch.setenv("NO_PROXY", "")
        redirect = b"307 Moved\r\nLocation: http://127.0.0.1:%d/" % elsewhere
        async with http_server(b"", redirect) as (a, first), http_server(status) as (b, second):
            request = make_request([make_task(0, ports={"a": a, "b": b})], [0])
            response = await Etcd().respond(request)
    assert (len(first), len(second), strayed, response.ack) == (1, 1, [], [])
    assert "no answer from task 0" in response.reason


@workflow.defn
class Ask:
    @workflow.run
    async def run(self, queue: str, request: dict) -> dict:
        return await workflow.execute_activity(
            "TaskControl", request, task_queue=queue, schedule_to_close_timeout=timedelta(minutes=2)
        )


TW_CONTROLLER = (
    "import typer; from opentwine.cli.controller import controller; typer.run(controller)"
)


@pytest.mark.parametrize(
    ("name", "arguments", "ack"),
    [
        ("sdk", ["-c", TW_CONTROLLER, REPLICAS_FIRST, "--name", "sdk"], ["restart-1"]),
        ("bare", [EXAMPLES / "bare_activity.py", "default", "bare"], ["restart-0"]),
    ],
)
async def test_the_examples_answer_through_temporal(temporal, name, arguments, ack):
    env = {"TW_TEMPORAL_ADDRESS": temporal.address, "TW_TEMPORAL_NAMESPACE": "default"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=os.environ | env | {"TW_TOKEN": "any", "TW_URL": ""}
    )
    try:
        client, queue = await Client.connect(temporal.address), uuid.uuid4().hex
        runner = UnsandboxedWorkflowRunner()
        async with Worker(client, task_queue=queue, workflows=[Ask], workflow_runner=runner):
            request = make_request(3, range(3)).model_dump(mode="json")
            answer = await client.execute_workflow(
                Ask.run, args=[f"controller/default/{name}", request], id=queue, task_queue=queue
            )
    finally:
        process.terminate()
        code = await process.wait()
    assert answer["ack"] == ack
    assert name != "sdk" or code == 0
