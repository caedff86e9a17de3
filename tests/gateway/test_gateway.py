"""Stock clients and raw calls, through the gateway to a real Temporal."""

import asyncio
import json
import uuid
from datetime import timedelta

import pytest
import temporalio.api.workflowservice.v1 as api
from grpc import StatusCode
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import RawValue, RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ActivityError, ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from opentwine.activities import entitlements, job_commands
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.names import CALLER_HEADER
from opentwine.web.gateway.server import MAX_HOST_CALLS, MAX_REQUEST_BYTES
from opentwine.web.gateway.upstream import Upstream
from opentwine.workers.dev.tools import TEMPORAL, find_tool
from support.bare_region import BareRegion
from support.gateway import CALLERS, running_gateway
from support.waiting import eventually

METHODS = [name for name in vars(api.WorkflowServiceServicer) if name[0].isupper()]


@workflow.defn(name="JobRollout")
class Rollout:
    """Calls one activity if given a queue, or else waits to be promoted."""

    def __init__(self):
        self.promoted = False

    @workflow.run
    async def run(self, order: dict) -> dict:
        outcome = {"caller": json.loads(workflow.info().headers[CALLER_HEADER].data)}
        if "queue" not in order:
            await workflow.wait_condition(lambda: self.promoted)
            return outcome
        try:
            reply = await workflow.execute_activity(
                "Work",
                order.get("do"),
                task_queue=order["queue"],
                result_type=RawValue,
                schedule_to_close_timeout=timedelta(minutes=2),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except ActivityError as error:
            return outcome | {"error": str(error.cause)}
        return outcome | {"reply": reply.payload.data.decode()}

    @workflow.update
    def promote(self) -> str:
        self.promoted = True
        return "promoted"

    @workflow.query
    def progress(self) -> str:
        return "waiting"


@workflow.defn(name="JobControl")
class Control:
    @workflow.run
    async def run(self, details: str) -> None:
        workflow.set_current_details(details)
        await workflow.wait_condition(lambda: False)


@workflow.defn
class CallHost:
    @workflow.run
    async def run(self) -> str:
        return await workflow.execute_activity(
            "Work", None, task_queue="host/host-2", start_to_close_timeout=timedelta(seconds=10)
        )


@activity.defn(name="Work")
async def work(do: str) -> str:
    activity.heartbeat("working")
    if do == "fail":
        raise ApplicationError("it broke")
    return "x" * 1_500_000 if do == "ramble" else "done"


@pytest.fixture
async def gateway(temporal, claims, database):
    async with running_gateway(temporal.address, claims.port(), database) as running:
        yield running


@pytest.fixture
async def scheduler(temporal):
    client = await Client.connect(temporal.address)
    runner = UnsandboxedWorkflowRunner()
    workflows = [Rollout, Control]
    async with Worker(client, task_queue="opentwine", workflows=workflows, workflow_runner=runner):
        yield client


@pytest.fixture
def region(database, monkeypatch):
    made = BareRegion(database, monkeypatch)
    made.entitle("red")
    made.entitle("blue")
    return made


async def start_control(scheduler, job, details):
    return await scheduler.start_workflow(
        "JobControl",
        details,
        id=f"job/{job}",
        task_queue="opentwine",
        id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
    )


async def read_control(gateway, token, job, run_id=None):
    """The outcome of each kind of read: what it showed, or the status and message of its error."""
    handle = (await gateway.client(token)).get_workflow_handle(f"job/{job}", run_id=run_id)

    async def run():
        return (await handle.describe()).run_id

    async def history():
        first, *_ = [event async for event in handle.fetch_history_events(page_size=1)]
        return first.workflow_execution_started_event_attributes.original_execution_run_id

    async def details():
        return (await handle.query("__temporal_workflow_metadata")).current_details

    results = await asyncio.gather(run(), history(), details(), return_exceptions=True)
    return [f"{r.status.name}: {r.message}" if isinstance(r, RPCError) else r for r in results]


async def start(gateway, order, token="red-operator", **options):
    client = await gateway.client(token)
    options.setdefault("id", f"rollout/red/{uuid.uuid4()}")
    return await client.start_workflow("JobRollout", order, task_queue="opentwine", **options)


def poll(queue):
    return api.PollActivityTaskQueueRequest(namespace="default", task_queue={"name": queue})


async def take_task(gateway, token, queue):
    reply = await gateway.call(token, "PollActivityTaskQueue", poll(queue), timeout=70)
    return api.PollActivityTaskQueueResponse.FromString(reply).task_token


async def test_a_stock_client_starts_follows_and_updates_a_rollout(gateway, scheduler):
    rollout = await start(gateway, {})
    assert (await rollout.describe()).status == WorkflowExecutionStatus.RUNNING
    assert await rollout.query("progress") == "waiting"
    assert await rollout.execute_update("promote") == "promoted"
    assert await rollout.result() == {"caller": "id-red-operator"}
    paged = [event async for event in rollout.fetch_history_events(page_size=1)]
    assert paged == list((await rollout.fetch_history()).events)
    assert len(paged) > 5


async def test_a_host_reaches_one_temporal_by_its_route_and_all_that_live_without_one(
    temporal, scheduler, claims, database
):
    await scheduler.workflow_service.register_namespace(
        api.RegisterNamespaceRequest(
            namespace="own", workflow_execution_retention_period={"seconds": 86_400}
        )
    )
    own = await Client.connect(temporal.address, namespace="own")
    shards = {"b": {"namespace": "own"}, "dead": {"server": f"127.0.0.1:{claims.port()}"}}

    @activity.defn(name="Work")
    async def name_the_worker(_: None) -> str:
        return activity.client().namespace

    def host(client):
        return Worker(client, task_queue="host/host-2", activities=[name_the_worker])

    async def call_host(client):
        async def start():
            return await client.start_workflow(
                CallHost.run, id=str(uuid.uuid4()), task_queue="calls"
            )

        # A new namespace takes a moment to be known everywhere.
        return asyncio.create_task((await eventually(start, ignoring=RPCError)).result())

    options = {"workflows": [CallHost], "workflow_runner": UnsandboxedWorkflowRunner()}
    serving = running_gateway(temporal.address, claims.port(), database, shard_temporals=shards)
    async with serving as gateway, Worker(scheduler, task_queue="calls", **options):
        from_region, from_shard = await call_host(scheduler), await call_host(own)
        async with Worker(own, task_queue="calls", **options):
            async with host(await gateway.client("host-2", namespace="default@b")):
                assert await from_shard == "default@b"
                assert not from_region.done()
            async with host(await gateway.client("host-2")):
                assert await from_region == "default"
                assert await (await call_host(own)) == "default"


async def test_a_second_start_cannot_terminate_the_first(gateway, scheduler):
    rollout = await start(gateway, {})
    terminate = WorkflowIDConflictPolicy.TERMINATE_EXISTING
    with pytest.raises(WorkflowAlreadyStartedError) as refusal:
        await start(gateway, {}, id=rollout.id, id_conflict_policy=terminate)
    assert refusal.value.run_id == rollout.result_run_id
    assert (await rollout.describe()).status == WorkflowExecutionStatus.RUNNING


async def test_another_team_is_told_that_it_may_not(gateway, scheduler):
    rollout = await start(gateway, {})
    theirs = (await gateway.client("blue-operator")).get_workflow_handle(rollout.id)
    for attempt in (theirs.describe, theirs.fetch_history, lambda: theirs.execute_update("abort")):
        with pytest.raises(RPCError, match=r"\(for blue\) may not"):
            await attempt()


async def test_a_team_reads_the_job_control_of_its_own_jobs_only(gateway, scheduler, region):
    absent = await read_control(gateway, "blue-operator", "web")
    assert absent == ["PERMISSION_DENIED: this operator token may not read a job named web"] * 3
    region.submit("web", entitlement="red")
    run = (await start_control(scheduler, "web", "7 of 20 updated")).result_run_id
    for token in ("red-operator", "red-reader", "red-controller", "reader", "admin"):
        assert await read_control(gateway, token, "web") == [run, run, "7 of 20 updated"]
    assert await read_control(gateway, "blue-operator", "web") == absent
    assert await read_control(gateway, "blue-operator", "web", run) == absent


async def test_a_name_that_changes_hands_shows_neither_team_the_others_runs(
    gateway, scheduler, region, monkeypatch
):
    region.submit("api", entitlement="red")
    old = await start_control(scheduler, "api", "red's")
    sent = asyncio.Event()
    real_call = Upstream.call

    def call(self, path, *arguments):
        if path.endswith("History"):
            sent.set()
        return real_call(self, path, *arguments)

    monkeypatch.setattr(Upstream, "call", call)
    reds_handle = (await gateway.client("red-reader")).get_workflow_handle("job/api")
    long_poll = asyncio.create_task(reds_handle.result())
    await sent.wait()

    region.run(job_commands.run, SYSTEM, "api", job_rules.delete)
    region.settle()
    region.submit("api", entitlement="blue")
    too_old = ["PERMISSION_DENIED: this run began before the present job api was created"] * 3
    assert await read_control(gateway, "blue-operator", "api") == too_old

    new = (await start_control(scheduler, "api", "blue's")).result_run_id
    assert await read_control(gateway, "blue-operator", "api") == [new, new, "blue's"]
    assert await read_control(gateway, "blue-operator", "api", old.result_run_id) == too_old
    assert (
        await read_control(gateway, "red-reader", "api")
        == ["PERMISSION_DENIED: this reader token may not read a job named api"] * 3
    )
    with pytest.raises(RPCError, match="may not read a job named api"):
        await long_poll


async def test_a_new_team_reads_no_rollout_of_the_old_entitlement(gateway, scheduler, region):
    async def begin(name):
        await scheduler.start_workflow("JobControl", "", id=name, task_queue="opentwine")
        return (await gateway.client("red-reader")).get_workflow_handle(name)

    old = await begin("rollout/red/old")
    assert (await old.fetch_history()).events
    region.run(entitlements.delete_entitlement, SYSTEM, "red")
    region.entitle("red")
    with pytest.raises(RPCError, match="began before the present entitlement red"):
        await old.fetch_history()
    assert (await (await begin("rollout/red/new")).fetch_history()).events


@pytest.mark.parametrize(
    ("token", "queue"), [("host-1", "host/host-1"), ("red-controller", "controller/red/db")]
)
async def test_a_stock_worker_answers_fails_and_shuts_down(gateway, scheduler, token, queue):
    async def outcome(do):
        return await (await start(gateway, {"queue": queue, "do": do})).result()

    async with Worker(await gateway.client(token), task_queue=queue, activities=[work]):
        assert (await outcome("answer"))["reply"] == '"done"'
        assert (await outcome("fail"))["error"] == "it broke"
        assert "the limit is 1048576" in (await outcome("ramble"))["error"]


async def test_a_task_can_be_answered_on_another_server_but_not_by_another_host(
    gateway, scheduler, temporal, claims
):
    rollout = await start(gateway, {"queue": "host/host-2"})
    reply = api.RespondActivityTaskCompletedRequest(
        namespace="default", task_token=await take_task(gateway, "host-2", "host/host-2")
    )
    method = "RespondActivityTaskCompleted"
    async with running_gateway(temporal.address, claims.port()) as other:
        assert await other.status("host-1", method, reply) == StatusCode.PERMISSION_DENIED
        assert await other.status("host-2", method, reply) == StatusCode.OK
    assert (await rollout.result())["reply"] == ""


UNDECODABLE = {"payloads": [{"metadata": {"encoding": b"who/knows"}, "data": b"?"}] * 2}


@pytest.mark.parametrize(
    ("method", "fields", "expected"),
    [
        ("RespondActivityTaskCompleted", {"result": UNDECODABLE}, {"reply": "?"}),
        (
            "RespondActivityTaskFailed",
            {"failure": {"message": "odd", "application_failure_info": {"details": UNDECODABLE}}},
            {"error": "odd"},
        ),
    ],
)
async def test_an_undecodable_answer_wedges_no_workflow(
    gateway, scheduler, method, fields, expected
):
    rollout = await start(gateway, {"queue": "controller/red/odd"})
    task = await take_task(gateway, "red-controller", "controller/red/odd")
    reply = getattr(api, f"{method}Request")(namespace="default", task_token=task, **fields)
    await gateway.call("red-controller", method, reply)
    assert await asyncio.wait_for(rollout.result(), 60) == {"caller": "id-red-operator"} | expected


async def test_every_method_with_every_role(gateway):
    """No request names a queue, a workflow or a task, so nothing that needs one may pass."""
    everyone = {"GetSystemInfo", "DescribeNamespace"}
    workers = {"RecordWorkerHeartbeat", "ShutdownWorker"}
    admins = {
        "CountWorkflowExecutions",
        "DescribeSchedule",
        "DescribeTaskQueue",
        "DescribeWorkflowExecution",
        "GetWorkflowExecutionHistory",
        "ListClosedWorkflowExecutions",
        "ListOpenWorkflowExecutions",
        "ListSchedules",
        "ListWorkflowExecutions",
        "PollWorkflowExecutionUpdate",
        "QueryWorkflow",
    }
    assert len(METHODS) > 100
    for token, caller in CALLERS.items():
        passed = set()
        for method in METHODS:
            request = getattr(api, f"{method}Request", api.GetSystemInfoRequest)()
            if hasattr(request, "namespace"):
                request.namespace = "default"
            if await gateway.status(token, method, request) != StatusCode.PERMISSION_DENIED:
                passed.add(method)
        expected = everyone | (set() if caller.role == "reader" else workers)
        assert passed == expected | (admins if caller.role == "admin" else set()), token
    for token in (None, "unknown"):
        statuses = {await gateway.status(token, method, b"") for method in METHODS}
        assert statuses == {StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize(
    ("method", "body", "status"),
    [
        (
            "/temporal.api.operatorservice.v1.OperatorService/DeleteNamespace",
            b"",
            "PERMISSION_DENIED",
        ),
        ("/other.Service/GetSystemInfo", b"", "PERMISSION_DENIED"),
        ("StartWorkflowExecution", b"\xff\xff", "INVALID_ARGUMENT"),
        ("StartWorkflowExecution", bytes(MAX_REQUEST_BYTES + 1), "RESOURCE_EXHAUSTED"),
    ],
    ids=["operator service", "unknown service", "not protobuf", "too large"],
)
async def test_odd_calls_are_refused_even_for_an_admin(gateway, method, body, status):
    assert await gateway.status("admin", method, body) == StatusCode[status]


async def test_a_host_cannot_hold_more_calls_than_its_limit(gateway):
    polls = [
        gateway.call("host-1", "PollActivityTaskQueue", poll("host/host-1"), timeout=70)
        for _ in range(MAX_HOST_CALLS + 1)
    ]
    refused, *_ = await eventually(lambda: [call for call in polls if call.done()])
    assert await refused.code() == StatusCode.RESOURCE_EXHAUSTED
    assert await gateway.status("host-2", "GetSystemInfo", b"") == StatusCode.OK
    for call in polls:
        call.cancel()
    await eventually(lambda: gateway.status("host-1", "GetSystemInfo", b""), holds=is_ok)


async def test_outages_are_told_as_passing_and_do_pass(gateway, temporal):
    gateway.database_is_up = False
    assert await gateway.status("admin", "GetSystemInfo", b"") == StatusCode.UNAVAILABLE
    gateway.database_is_up = True
    assert await gateway.status("admin", "GetSystemInfo", b"") == StatusCode.OK
    temporal.stop()
    try:
        assert await gateway.status("admin", "GetSystemInfo", b"") == StatusCode.UNAVAILABLE
    finally:
        temporal.start()
    await eventually(lambda: gateway.status("admin", "GetSystemInfo", b""), holds=is_ok)


def is_ok(status):
    return status == StatusCode.OK


async def test_the_temporal_cli_works(gateway, scheduler, region, tmp_path):
    program = find_tool(TEMPORAL)

    async def cli(*arguments, token="red-operator"):
        process = await asyncio.create_subprocess_exec(
            *[program, "workflow", *arguments],
            *["--address", gateway.address, "--api-key", token, "--tls=false"],
            env={"HOME": str(tmp_path)},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await process.communicate())[0].decode()
        assert process.returncode == 0, output
        return output

    rollout = ["--type", "JobRollout", "--task-queue", "opentwine", "--input"]
    first = ["--workflow-id", "rollout/red/cli"]
    await cli("start", *first, *rollout, "{}")
    assert "JobRollout" in await cli("describe", *first)
    assert "waiting" in await cli("query", *first, "--name", "progress")
    assert "promoted" in await cli("update", "execute", *first, "--name", "promote")
    assert "id-red-operator" in await cli("show", *first, "--follow")
    async with Worker(await gateway.client("host-1"), task_queue="host/host-1", activities=[work]):
        order = '{"queue": "host/host-1", "do": "answer"}'
        assert "COMPLETED" in await cli("execute", *first, *rollout, order)
    assert "rollout/red/cli" in await cli("list", token="admin")
    region.submit("db", entitlement="red")
    await start_control(scheduler, "db", "7 of 20 updated")
    control = ["--workflow-id", "job/db"]
    assert "JobControl" in await cli("describe", *control)
    assert "WorkflowExecutionStarted" in await cli("show", *control)
    assert "7 of 20 updated" in await cli("metadata", *control)
