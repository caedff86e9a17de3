"""Starts `JobRollout` as any Temporal client would, and waits until it has recorded its rollout."""

import asyncio
import time
import uuid
from datetime import timedelta

from temporalio.api.common.v1 import Header, Payloads, WorkflowType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from ..activities import job_commands
from ..formats.documents import parse_job
from ..schemas import names
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Refusal, Unavailable
from ..schemas.job import JobSpec
from ..schemas.messages.rollout import SUBMITTED_CHANNEL, WORKFLOW, RolloutInput, Submission
from ..store.db import Transaction
from ..store.shard import jobs
from .context import Services

_START_TIMEOUT = 30.0
_CALL = timedelta(seconds=5)


async def start_rollout(services: Services, caller: Caller, rollout: RolloutInput) -> Submission:
    spec = await asyncio.to_thread(parse_job, rollout.spec) if rollout.spec is not None else None
    if spec is None and rollout.revert is None:
        raise BadInput("a rollout needs a spec or a revert")
    job, entitlement = await services.run(_precheck, caller, spec, rollout)
    workflow_id = f"{names.rollout_prefix(entitlement)}{job}/{uuid.uuid4().hex[:12]}"
    with services.notifications.watch(SUBMITTED_CHANNEL, [workflow_id]) as watch:
        try:
            await _start(services, caller, workflow_id, rollout)
        except RPCError as error:
            raise Unavailable(f"Temporal is unavailable: {error.message}") from error
        deadline = time.monotonic() + _START_TIMEOUT
        while time.monotonic() < deadline:
            notified = await watch.wait(1)
            if submission := await services.run(jobs.submitted_by, job, workflow_id):
                return submission
            if not notified:
                await _raise_if_refused(services, workflow_id)
    raise Unavailable(
        f"no scheduler has started {workflow_id} yet. It will run once a scheduler is up"
    )


def _precheck(
    tx: Transaction, caller: Caller, spec: JobSpec | None, rollout: RolloutInput
) -> tuple[str, str]:
    """Refuses early what the workflow would refuse. Returns the job's name and entitlement."""
    if spec:
        job_commands.check_apply(tx, caller, spec)
        return spec.name, spec.entitlement
    assert rollout.revert is not None
    job = jobs.require_job(tx, caller, rollout.revert.job)
    caller.require_manager(job.entitlement)
    return job.name, job.entitlement


async def _start(
    services: Services, caller: Caller, workflow_id: str, rollout: RolloutInput
) -> None:
    converter = services.temporal.data_converter.payload_converter
    argument, stamp = converter.to_payloads([rollout.document(), caller.token_id])
    request = StartWorkflowExecutionRequest(
        namespace=services.settings.temporal_namespace,
        workflow_id=workflow_id,
        workflow_type=WorkflowType(name=WORKFLOW),
        task_queue=TaskQueue(name=names.MAIN_QUEUE),
        input=Payloads(payloads=[argument]),
        header=Header(fields={names.CALLER_HEADER: stamp}),
        request_id=uuid.uuid4().hex,
        identity=caller.name,
    )
    await services.temporal.workflow_service.start_workflow_execution(
        request, retry=True, timeout=_CALL
    )


async def _raise_if_refused(services: Services, workflow_id: str) -> None:
    handle = services.temporal.get_workflow_handle(workflow_id)
    try:
        if (await handle.describe(rpc_timeout=_CALL)).status == WorkflowExecutionStatus.FAILED:
            await asyncio.wait_for(handle.result(), _CALL.total_seconds())
    except WorkflowFailureError as failure:
        cause = failure.cause
        kinds = {kind.code: kind for kind in Refusal.__subclasses__()}
        if isinstance(cause, ApplicationError) and cause.type in kinds:
            raise kinds[cause.type](cause.message) from None
    except (RPCError, TimeoutError):
        return
