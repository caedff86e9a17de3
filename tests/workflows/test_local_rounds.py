"""A round that may have lost its commands is followed by one that sends them again."""

import uuid

from temporalio import activity
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Worker

from opentwine.schemas.messages import job_control as c
from opentwine.workers.scheduler import workflow_runner
from opentwine.workflows.job_control import JobControl


async def rounds_of(temporal, outcomes, **options):
    """Runs a job's workflow, and returns whether each round was local and was to resend."""
    seen, queue = [], uuid.uuid4().hex

    @activity.defn(name=c.RUN_ROUND)
    async def run_round(given: c.RoundInput) -> c.RoundResult:
        seen.append((activity.info().is_local, given.resend))
        if isinstance(outcome := outcomes[min(len(seen), len(outcomes)) - 1], Exception):
            raise outcome
        return outcome

    client = await Client.connect(temporal.address, data_converter=pydantic_data_converter)
    options |= {"workflows": [JobControl], "activities": [run_round]}
    async with Worker(client, task_queue=queue, workflow_runner=workflow_runner(), **options):
        given = c.JobControlInput(job="web", local_rounds=True)
        await client.execute_workflow(JobControl.run, given, id=queue, task_queue=queue)
    return seen


async def test_a_local_round_that_fails_is_retried_as_an_ordinary_activity(temporal):
    outcomes = [c.RoundResult(again=0.01), OSError(), OSError(), c.RoundResult()]
    seen = await rounds_of(temporal, outcomes)
    assert seen == [(True, True), (True, False), (False, True), (False, True)]


async def test_a_round_resends_when_another_process_takes_the_workflow_over(temporal):
    # With no cache, each workflow task begins with a replay, as it does in a new process.
    outcomes = [c.RoundResult(again=0.01), c.RoundResult()]
    assert await rounds_of(temporal, outcomes, max_cached_workflows=0) == [(True, True)] * 2
