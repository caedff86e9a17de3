"""Who may ask Temporal for what. No I/O.

A method with no rule here is refused. Except for an admin's reads, no request is passed on as it
came. A new one is built from the fields named here, so a field that Temporal adds later has no
effect.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import temporalio.api.workflowservice.v1 as api
from google.protobuf.message import DecodeError, Message
from temporalio.api.common.v1 import WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import TaskQueueKind
from temporalio.api.failure.v1 import ApplicationFailureInfo, Failure
from temporalio.api.namespace.v1 import NamespaceInfo
from temporalio.api.query.v1 import WorkflowQuery
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.update.v1 import Input, Meta, Request, UpdateRef, WaitPolicy

from ...schemas.access import Caller
from ...schemas.errors import BadInput, Forbidden
from ...schemas.names import MAIN_QUEUE, host_queue
from ...schemas.units import MIB, NAME_PATTERN
from . import payloads
from .seals import Seals

SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"
ROLLOUT = "JobRollout"
UPDATES = ("pause", "resume", "promote", "abort")
MAX_RESULT_BYTES = MIB
MAX_ID_LENGTH = 255

CONTROLLER_QUEUE = re.compile(f"controller/({NAME_PATTERN.pattern})/{NAME_PATTERN.pattern}")
_ROLLOUT_ID = re.compile(f"rollout/({NAME_PATTERN.pattern})/")
JOB_ID = re.compile(f"job/({NAME_PATTERN.pattern})")


@dataclass(frozen=True)
class Forward:
    """The request to send to Temporal, and how to edit the reply."""

    request: Message
    edit_reply: Callable[[bytes], bytes] = lambda reply: reply
    # If set, the request reads this job's `JobControl`. Send it only if the caller owns the job.
    job: str | None = None
    # The Temporal that the caller asked for by its route, if it did.
    temporal: str | None = None

    @property
    def reads_run(self) -> bool:
        return "execution" in self.request.DESCRIPTOR.fields_by_name

    @property
    def path(self) -> str:
        return SERVICE + type(self.request).__name__.removesuffix("Request")


class Policy:
    def __init__(
        self, namespace: str, seals: Seals, routes: Mapping[str, str] | None = None
    ) -> None:
        """`routes` are further namespaces, for hosts and admins. Each names one Temporal."""
        self._namespace, self._routes = namespace, routes or {}
        self._seals = seals
        self._rules: dict[str, Callable[[Caller, Any], Forward | None]] = {
            "GetSystemInfo": self._system_info,
            "DescribeNamespace": self._describe_namespace,
            "PollActivityTaskQueue": self._poll,
            "RecordActivityTaskHeartbeat": self._heartbeat,
            "RespondActivityTaskCompleted": self._completed,
            "RespondActivityTaskFailed": self._failed,
            "RespondActivityTaskCanceled": self._cancelled,
            # These calls could name any worker or queue, and nothing needs them, so they are
            # dropped.
            "RecordWorkerHeartbeat": _drop,
            "ShutdownWorker": _drop,
            "StartWorkflowExecution": self._start,
            "GetWorkflowExecutionHistory": self._history,
            "DescribeWorkflowExecution": self._describe,
            "QueryWorkflow": self._query,
            "UpdateWorkflowExecution": self._update,
            "PollWorkflowExecutionUpdate": self._await_update,
            "ListWorkflowExecutions": _admin_read,
            "ListOpenWorkflowExecutions": _admin_read,
            "ListClosedWorkflowExecutions": _admin_read,
            "CountWorkflowExecutions": _admin_read,
            "DescribeTaskQueue": _admin_read,
            "ListSchedules": _admin_read,
            "DescribeSchedule": _admin_read,
        }

    def admit(self, caller: Caller, path: str, body: bytes) -> Forward | None:
        """None means "answer with an empty reply". Raises Forbidden or BadInput."""
        method = path.removeprefix(SERVICE)
        if not path.startswith(SERVICE) or method not in self._rules:
            raise Forbidden(f"the gateway does not offer {path.rpartition('/')[2][:80]!r}")
        try:
            request = getattr(api, f"{method}Request").FromString(body)
        except DecodeError:
            raise BadInput(f"this is not a {method} request") from None
        namespace = getattr(request, "namespace", self._namespace)
        if namespace == self._namespace:
            return self._rules[method](caller, request)
        if namespace not in self._routes or caller.role not in ("host", "admin"):
            raise Forbidden(f"the only namespace here is {self._namespace}")
        forward = self._rules[method](caller, request)
        return forward and replace(forward, temporal=self._routes[namespace])

    def _system_info(self, caller: Caller, _: api.GetSystemInfoRequest) -> Forward:
        def edit(data: bytes) -> bytes:
            reply = api.GetSystemInfoResponse.FromString(data)
            reply.capabilities.eager_workflow_start = reply.capabilities.nexus = False
            return reply.SerializeToString()

        return Forward(api.GetSystemInfoRequest(), edit)

    def _describe_namespace(self, caller: Caller, request: api.DescribeNamespaceRequest) -> Forward:
        def edit(data: bytes) -> bytes:
            # A worker that saw the other capabilities would rely on calls that we do not pass.
            info = api.DescribeNamespaceResponse.FromString(data).namespace_info
            offered = NamespaceInfo.Capabilities(
                sync_update=info.capabilities.sync_update,
                async_update=info.capabilities.async_update,
                poller_autoscaling=info.capabilities.poller_autoscaling,
            )
            shown = NamespaceInfo(
                name=request.namespace, id=info.id, state=info.state, capabilities=offered
            )
            return api.DescribeNamespaceResponse(namespace_info=shown).SerializeToString()

        return Forward(api.DescribeNamespaceRequest(namespace=self._namespace), edit)

    def _poll(self, caller: Caller, request: api.PollActivityTaskQueueRequest) -> Forward:
        queue = request.task_queue
        if queue.kind > TaskQueueKind.TASK_QUEUE_KIND_NORMAL or not may_poll(caller, queue.name):
            raise Forbidden(f"this {caller.role} token may not poll the queue {queue.name[:200]!r}")

        def edit(data: bytes) -> bytes:
            task = api.PollActivityTaskQueueResponse.FromString(data)
            task.task_token = self._seals.seal(task.task_token, "task", caller.token_id)
            return task.SerializeToString()

        poll = api.PollActivityTaskQueueRequest(
            namespace=self._namespace,
            task_queue=_normal_queue(queue.name),
            identity=_identity(caller, request.identity),
        )
        return Forward(poll, edit)

    def _about_task(self, caller: Caller, request: Any) -> dict[str, Any]:
        return {
            "namespace": self._namespace,
            "task_token": self._seals.unseal(request.task_token, "task", caller.token_id),
            "identity": _identity(caller, request.identity),
        }

    def _heartbeat(
        self, caller: Caller, request: api.RecordActivityTaskHeartbeatRequest
    ) -> Forward:
        # Drop the heartbeat's details, because a timeout would pass them to the workflow to decode.
        return Forward(api.RecordActivityTaskHeartbeatRequest(**self._about_task(caller, request)))

    def _completed(
        self, caller: Caller, request: api.RespondActivityTaskCompletedRequest
    ) -> Forward:
        task = self._about_task(caller, request)
        result = payloads.result(request.result)
        if (size := len(result.payloads[0].data)) <= MAX_RESULT_BYTES:
            return Forward(api.RespondActivityTaskCompletedRequest(**task, result=result))
        # Fail the activity, so that the job's status shows the cause instead of a timeout.
        failure = Failure(
            message=f"its reply has {size} bytes, and the limit is {MAX_RESULT_BYTES}",
            application_failure_info=ApplicationFailureInfo(type="TooLarge", non_retryable=True),
        )
        return Forward(api.RespondActivityTaskFailedRequest(**task, failure=failure), lambda _: b"")

    def _failed(self, caller: Caller, request: api.RespondActivityTaskFailedRequest) -> Forward:
        task = self._about_task(caller, request)
        failure = payloads.failure(request.failure)
        return Forward(api.RespondActivityTaskFailedRequest(**task, failure=failure))

    def _cancelled(
        self, caller: Caller, request: api.RespondActivityTaskCanceledRequest
    ) -> Forward:
        return Forward(api.RespondActivityTaskCanceledRequest(**self._about_task(caller, request)))

    def _start(self, caller: Caller, request: api.StartWorkflowExecutionRequest) -> Forward:
        if (request.workflow_type.name, request.task_queue.name) != (ROLLOUT, MAIN_QUEUE):
            raise Forbidden(f"only {ROLLOUT} can be started, on the task queue {MAIN_QUEUE}")
        if request.namespace != self._namespace:
            raise Forbidden(f"{ROLLOUT} runs only in the namespace {self._namespace}")
        caller.require_manager(_entitlement_of(request.workflow_id))
        _check_id("the workflow's id", request.workflow_id)
        _check_id("the request's id", request.request_id)
        if len(request.input.payloads) != 1:
            raise BadInput(f'{ROLLOUT} takes one argument: {{"spec": THE JOB}}')
        return Forward(
            api.StartWorkflowExecutionRequest(
                namespace=self._namespace,
                workflow_type=WorkflowType(name=ROLLOUT),
                task_queue=_normal_queue(MAIN_QUEUE),
                workflow_id=request.workflow_id,
                request_id=request.request_id,
                input=payloads.arguments(request.input),
                header=payloads.caller_header(caller),
                identity=_identity(caller, request.identity),
            )
        )

    def _history(self, caller: Caller, request: api.GetWorkflowExecutionHistoryRequest) -> Forward:
        execution, job = _readable(caller, request.execution)
        # Temporal reads the history that the page token names, even if the request names another.
        scope = ("page", execution.workflow_id)
        page = request.next_page_token

        def edit(data: bytes) -> bytes:
            reply = api.GetWorkflowExecutionHistoryResponse.FromString(data)
            reply.next_page_token = self._seals.seal(reply.next_page_token, *scope)
            return reply.SerializeToString()

        history = api.GetWorkflowExecutionHistoryRequest(
            namespace=self._namespace,
            execution=execution,
            next_page_token=page and self._seals.unseal(page, *scope),
            maximum_page_size=request.maximum_page_size,
            wait_new_event=request.wait_new_event,
            history_event_filter_type=request.history_event_filter_type,
            skip_archival=request.skip_archival,
        )
        return Forward(history, edit, job)

    def _describe(self, caller: Caller, request: api.DescribeWorkflowExecutionRequest) -> Forward:
        execution, job = _readable(caller, request.execution)
        return Forward(
            api.DescribeWorkflowExecutionRequest(namespace=self._namespace, execution=execution),
            job=job,
        )

    def _query(self, caller: Caller, request: api.QueryWorkflowRequest) -> Forward:
        execution, job = _readable(caller, request.execution)
        return Forward(
            api.QueryWorkflowRequest(
                namespace=self._namespace,
                execution=execution,
                query_reject_condition=request.query_reject_condition,
                query=WorkflowQuery(
                    query_type=request.query.query_type,
                    query_args=payloads.arguments(request.query.query_args),
                    header=payloads.caller_header(caller),
                ),
            ),
            job=job,
        )

    def _update(self, caller: Caller, request: api.UpdateWorkflowExecutionRequest) -> Forward:
        execution = _manageable(caller, request.workflow_execution)
        meta, given = request.request.meta, request.request.input
        if given.name not in UPDATES:
            raise Forbidden(f"a rollout takes only the updates {', '.join(UPDATES)}")
        update = Request(
            meta=Meta(update_id=meta.update_id, identity=_identity(caller, meta.identity)),
            input=Input(
                name=given.name,
                args=payloads.arguments(given.args),
                header=payloads.caller_header(caller),
            ),
        )
        return Forward(
            api.UpdateWorkflowExecutionRequest(
                namespace=self._namespace,
                workflow_execution=execution,
                first_execution_run_id=request.first_execution_run_id,
                wait_policy=WaitPolicy(lifecycle_stage=request.wait_policy.lifecycle_stage),
                request=update,
            )
        )

    def _await_update(
        self, caller: Caller, request: api.PollWorkflowExecutionUpdateRequest
    ) -> Forward:
        execution, job = _readable(caller, request.update_ref.workflow_execution)
        if job:
            raise Forbidden("only a rollout takes updates")
        update = UpdateRef(workflow_execution=execution, update_id=request.update_ref.update_id)
        return Forward(
            api.PollWorkflowExecutionUpdateRequest(
                namespace=self._namespace,
                update_ref=update,
                identity=_identity(caller, request.identity),
                wait_policy=WaitPolicy(lifecycle_stage=request.wait_policy.lifecycle_stage),
            )
        )


def may_poll(caller: Caller, queue: str) -> bool:
    if caller.role == "host":
        return caller.host is not None and queue == host_queue(caller.host)
    match = CONTROLLER_QUEUE.fullmatch(queue)
    if match is None or caller.role not in ("admin", "operator", "controller"):
        return False
    return caller.entitlement in (None, match[1])


def _drop(caller: Caller, request: Message) -> None:
    if caller.role == "reader":
        raise Forbidden("a reader's token may not run a worker")


def _admin_read(caller: Caller, request: Message) -> Forward:
    caller.require_admin("list and inspect what is in Temporal")
    request.DiscardUnknownFields()
    return Forward(request)


def _check_id(what: str, text: str) -> None:
    """Temporal accepts longer ids than its tables in PostgreSQL hold, and then fails to write."""
    if len(text) > MAX_ID_LENGTH or "\0" in text:
        raise BadInput(f"{what} may have at most {MAX_ID_LENGTH} characters, and no NUL byte")


def _entitlement_of(workflow_id: str) -> str:
    match = _ROLLOUT_ID.match(workflow_id)
    if match is None:
        raise Forbidden("the workflow's id must begin with rollout/ENTITLEMENT/")
    return match[1]


def _readable(caller: Caller, given: WorkflowExecution) -> tuple[WorkflowExecution, str | None]:
    """Returns a copy of `given`, and the job whose owner must still be checked, if any."""
    execution = WorkflowExecution(workflow_id=given.workflow_id, run_id=given.run_id)
    if caller.role == "admin":
        return execution, None
    job = JOB_ID.fullmatch(given.workflow_id)
    caller.require_reader(None if job else _entitlement_of(given.workflow_id))
    return execution, job[1] if job else None


def _manageable(caller: Caller, given: WorkflowExecution) -> WorkflowExecution:
    caller.require_manager(_entitlement_of(given.workflow_id))
    return WorkflowExecution(workflow_id=given.workflow_id, run_id=given.run_id)


def _normal_queue(name: str) -> TaskQueue:
    return TaskQueue(name=name, kind=TaskQueueKind.TASK_QUEUE_KIND_NORMAL)


def _identity(caller: Caller, claimed: str) -> str:
    """The actor shown in Temporal's history: the token's name, then the client's identity."""
    return f"{caller.name[:100]} ({claimed[:100]})"
