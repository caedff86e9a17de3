"""The gateway's rules, with no server."""

import json
import random

import pytest
import temporalio.api.workflowservice.v1 as api
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.failure.v1 import Failure

from opentwine.schemas.errors import BadInput, Forbidden
from opentwine.schemas.names import CALLER_HEADER
from opentwine.web.gateway.policy import MAX_RESULT_BYTES, SERVICE, Policy
from opentwine.web.gateway.seals import Seals
from opentwine.web.signing import SigningKeys
from support.gateway import CALLERS

SEALS = Seals(SigningKeys(None))
POLICY = Policy("default", SEALS, {"default@b": "b"})
RED_MANAGERS = {"admin", "operator", "red-operator"}
RED_READERS = RED_MANAGERS | {"reader", "red-reader", "red-controller"}


def admit(token, request):
    method = type(request).__name__.removesuffix("Request")
    return POLICY.admit(CALLERS[token], SERVICE + method, request.SerializeToString())


def admitted(request, job=None):
    """The tokens that pass. With `job`, those that pass only if they turn out to own it."""

    def may(token):
        try:
            return admit(token, request).job == job
        except Forbidden:
            return False

    return set(filter(may, CALLERS))


def payloads(data=b"{}", encoding=b"json/plain", count=1):
    return Payloads(payloads=[Payload(metadata={"encoding": encoding}, data=data)] * count)


def poll(name, **queue):
    return api.PollActivityTaskQueueRequest(namespace="default", task_queue={"name": name, **queue})


def start(workflow_id="rollout/red/web", **fields):
    usual = {
        "namespace": "default",
        "workflow_type": {"name": "JobRollout"},
        "task_queue": {"name": "opentwine"},
        "input": payloads(),
    }
    return api.StartWorkflowExecutionRequest(workflow_id=workflow_id, **usual | fields)


def update(workflow_id="rollout/red/web", name="pause", **given):
    return api.UpdateWorkflowExecutionRequest(
        namespace="default",
        workflow_execution={"workflow_id": workflow_id},
        request={"input": {"name": name, **given}},
    )


def history(workflow_id="rollout/red/web", **fields):
    return api.GetWorkflowExecutionHistoryRequest(
        namespace="default", execution={"workflow_id": workflow_id}, **fields
    )


def reads(workflow_id):
    execution = {"workflow_id": workflow_id}
    return [
        history(workflow_id),
        api.DescribeWorkflowExecutionRequest(namespace="default", execution=execution),
        api.QueryWorkflowRequest(namespace="default", execution=execution),
        api.PollWorkflowExecutionUpdateRequest(
            namespace="default", update_ref={"workflow_execution": execution}
        ),
    ]


def task_token_of(token):
    task = api.PollActivityTaskQueueResponse(task_token=b"temporal's").SerializeToString()
    sealed = admit(token, poll(f"host/{token}")).edit_reply(task)
    return api.PollActivityTaskQueueResponse.FromString(sealed).task_token


def answer(kind=api.RespondActivityTaskCompletedRequest, **fields):
    return kind(namespace="default", **{"task_token": task_token_of("host-1")} | fields)


ANSWERS = [
    api.RespondActivityTaskCompletedRequest,
    api.RespondActivityTaskFailedRequest,
    api.RespondActivityTaskCanceledRequest,
    api.RecordActivityTaskHeartbeatRequest,
]


@pytest.mark.parametrize(
    ("queue", "who"),
    [
        ("host/host-1", {"host-1"}),
        ("host/host-10", set()),
        ("host/host-1/", set()),
        ("host/None", set()),
        ("controller/red/db", RED_MANAGERS | {"red-controller"}),
        ("controller/red-2/db", {"admin", "operator"}),
        ("controller/red/", set()),
        ("controller/red/db\n", set()),
        ("controller/red/../blue/db", set()),
        ("/_sys/controller/red/db/1", set()),
        ("shard/shard-1", set()),
        ("opentwine", set()),
        ("", set()),
    ],
)
def test_a_queue_is_polled_only_by_its_owners(queue, who):
    assert admitted(poll(queue)) == who


def test_a_sticky_queue_cannot_stand_for_another():
    assert admitted(poll("host/host-1", kind=2, normal_name="host/host-2")) == set()
    passed = admit("host-1", poll("host/host-1", normal_name="host/host-2")).request
    assert passed.task_queue.normal_name == ""


def test_a_poll_cannot_throttle_or_version_its_queue():
    request = poll("host/host-1")
    request.task_queue_metadata.max_tasks_per_second.value = 0.001
    request.deployment_options.deployment_name = "other"
    request.worker_control_task_queue = "opentwine"
    kept = {field.name for field, _ in admit("host-1", request).request.ListFields()}
    assert kept == {"namespace", "task_queue", "identity"}


@pytest.mark.parametrize(
    ("request_", "who"),
    [
        (start(), RED_MANAGERS),
        (start("rollout/red-2/web"), {"admin", "operator"}),
        (start("rollout/red"), set()),
        (start("rollout//web"), set()),
        (start("x/rollout/red/web"), set()),
        (start("job/web"), set()),
        (start(workflow_type={"name": "JobControl"}), set()),
        (start(task_queue={"name": "controller/red/db"}), set()),
        (start(namespace="other"), set()),
        (start(namespace=""), set()),
        (start(namespace="default@b"), set()),
        (api.DescribeNamespaceRequest(namespace="default@b"), {"admin", "host-1", "host-2"}),
        (api.DescribeNamespaceRequest(namespace="default@c"), set()),
        (api.ListWorkflowExecutionsRequest(namespace="default@b"), {"admin"}),
        *[(update(name=name), RED_MANAGERS) for name in ("pause", "resume", "promote", "abort")],
        (update(name="approve"), set()),
        (update("job/web"), set()),
        *[(read, RED_READERS) for read in reads("rollout/red/web")],
        *[(read, {"admin"}) for read in reads("job/web")],
        (api.ListWorkflowExecutionsRequest(namespace="default"), {"admin"}),
        (api.ListWorkflowExecutionsRequest(namespace="other"), set()),
        (api.DescribeNamespaceRequest(id="another-namespace"), set()),
    ],
)
def test_workflows_are_reached_only_by_their_team(request_, who):
    assert admitted(request_) == who


def test_a_read_of_job_control_waits_for_the_check_of_its_owner():
    *plain_reads, poll_for_update = reads("job/web")
    for read in plain_reads:
        assert admitted(read, job="web") == set(CALLERS) - {"admin", "host-1", "host-2"}
    assert admitted(poll_for_update, job="web") == set()
    assert admitted(history("job/web/1"), job="web") == set()


def test_a_start_keeps_only_type_id_request_id_and_input():
    request = start(
        request_id="once",
        workflow_id_reuse_policy=4,
        workflow_id_conflict_policy=3,
        request_eager_execution=True,
        cron_schedule="* * * * *",
        workflow_run_timeout={"seconds": 1},
        completion_callbacks=[{}],
        task_queue={"name": "opentwine", "kind": 2, "normal_name": "shard/shard-1"},
        header={"fields": {CALLER_HEADER: {"data": b'"id-admin"'}, "other": {}}},
    )
    unknown_field = b"\xf8\x07\x01"
    request.MergeFromString(unknown_field)
    assert admit("red-operator", request).request == start(
        request_id="once",
        identity="red-operator ()",
        task_queue={"name": "opentwine", "kind": 1},
        header={"fields": {CALLER_HEADER: payloads(b'"id-red-operator"').payloads[0]}},
    )


def test_an_update_carries_its_real_caller():
    request = update(header={"fields": {CALLER_HEADER: {"data": b'"id-admin"'}}})
    header = admit("red-operator", request).request.request.input.header
    assert json.loads(header.fields[CALLER_HEADER].data) == "id-red-operator"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (payloads(count=0), "takes one argument"),
        (payloads(count=2), "takes one argument"),
        (payloads(encoding=b"binary/encrypted"), "plain JSON"),
        (payloads(b"{"), "not valid JSON"),
        (payloads(b"\xff\xfe{\x00}\x00"), "not valid JSON"),
        (payloads(b"[" * 100_000), "not valid JSON"),
    ],
)
def test_input_that_a_workflow_could_not_decode_is_refused(given, cause):
    with pytest.raises(BadInput, match=cause):
        admit("admin", start(input=given))


@pytest.mark.parametrize("kind", ANSWERS)
def test_a_task_is_answered_only_by_whoever_took_it(kind):
    assert admitted(answer(kind)) == {"host-1"}
    assert admit("host-1", answer(kind)).request.task_token == b"temporal's"
    sealed = task_token_of("host-1")
    for token in (b"", b"temporal's", sealed[:-1], sealed + b"x", sealed[:32]):
        assert admitted(answer(kind, task_token=token)) == set()


def test_an_empty_poll_stays_empty():
    assert admit("host-1", poll("host/host-1")).edit_reply(b"") == b""


def test_a_page_token_opens_only_the_history_that_it_came_from():
    page = api.GetWorkflowExecutionHistoryResponse(next_page_token=b"branch").SerializeToString()
    reply = admit("red-operator", history()).edit_reply(page)
    sealed = api.GetWorkflowExecutionHistoryResponse.FromString(reply).next_page_token
    assert admit("red-reader", history(next_page_token=sealed)).request.next_page_token == b"branch"
    assert admitted(history("rollout/blue/web", next_page_token=sealed)) == set()
    assert admitted(history(next_page_token=b"branch")) == set()


def test_an_oversized_result_becomes_a_failure_that_says_so():
    fits = admit("host-1", answer(result=payloads(b"1" * MAX_RESULT_BYTES)))
    assert fits.path.endswith("/RespondActivityTaskCompleted")
    too_big = admit("host-1", answer(result=payloads(b"1" * (MAX_RESULT_BYTES + 1))))
    assert too_big.path.endswith("/RespondActivityTaskFailed")
    assert f"the limit is {MAX_RESULT_BYTES}" in too_big.request.failure.message


def test_a_failure_keeps_only_its_words():
    failure = Failure(message="x" * 100_000, encoded_attributes={"data": b"?"})
    failure.cause.message = "because"
    failure.cause.canceled_failure_info.details.CopyFrom(payloads(b"{"))
    passed = admit("host-1", answer(api.RespondActivityTaskFailedRequest, failure=failure))
    assert passed.request.failure == Failure(
        message="x" * 2000,
        application_failure_info={},
        cause={"message": "because", "application_failure_info": {}},
    )


def test_mangled_requests_are_refused_or_stay_within_the_callers_rights():
    chance = random.Random(1)
    samples = [start(), update(), poll("controller/red/db"), poll("host/host-1")]
    samples += [*reads("rollout/red/web"), *map(answer, ANSWERS)]
    outcomes = set()
    for _ in range(20_000):
        sample = chance.choice(samples)
        body = bytearray(sample.SerializeToString())
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(body) + 1)
            other = chance.choice(samples).SerializeToString()
            body[at : at + chance.randint(0, 2)] = chance.choice(
                [b"", chance.randbytes(1), other, other.replace(b"red", b"rex")]
            )
        path = SERVICE + type(sample).__name__.removesuffix("Request")
        try:
            passed = POLICY.admit(CALLERS["red-operator"], path, bytes(body)).request
        except (BadInput, Forbidden) as refusal:
            outcomes.add(type(refusal))
            continue
        outcomes.add("passed")
        assert passed.namespace == "default"
        assert target_of(passed).startswith(("rollout/red/", "controller/red/"))
    assert outcomes == {BadInput, Forbidden, "passed"}


def target_of(message):
    for name in ("update_ref", "workflow_execution", "execution"):
        message = getattr(message, name, message)
    return getattr(message, "workflow_id", None) or message.task_queue.name


def test_an_id_that_temporals_tables_cannot_hold_is_refused():
    longest = "rollout/red/".ljust(255, "é")
    assert admit("admin", start(longest)).request.workflow_id == longest
    for request in (start(longest + "a"), start("rollout/red/\0"), start(request_id="a" * 256)):
        with pytest.raises(BadInput, match="at most 255 characters"):
            admit("admin", request)
