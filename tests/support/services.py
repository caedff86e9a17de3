"""Rolls jobs out on a stack through its API, and reads what Temporal recorded of that."""

import asyncio

from opentwine.sdk.client import Client
from support.waiting import wait_until

QUICK = {"min_healthy": "100ms"}


def client_of(stack):
    return Client(stack.env["TW_URL"], stack.env["TW_TOKEN"])


def outcome(client, submitted):
    """The rollout, once it has ended."""
    return wait_until(lambda: client.rollouts.get(submitted.rollout), holds=lambda r: r.ended_at)


def roll_out(client, *jobs):
    """All at once. Each must succeed."""
    for submitted in [client.jobs.apply({"kind": "job", "update": QUICK} | job) for job in jobs]:
        try:
            rollout = outcome(client, submitted)
        except AssertionError as error:
            raise AssertionError(client.jobs.status(submitted.job).model_dump_json()) from error
        assert rollout.state == "succeeded", rollout.reason


def tasks_of(client, job):
    return list(client.tasks.list(job))


def logs_of(client, job, task=None, **options):
    return b"".join(piece.content for piece in client.tasks.logs(job, task, **options)).decode()


def run_in(client, job, *command, task=0):
    """What a command prints inside a task. It must succeed."""
    pieces = list(client.tasks.run(job, task, command))
    printed = b"".join(piece.content for piece in pieces).decode()
    assert pieces[-1].exit_code == 0, (pieces[-1], printed)
    return printed


def histories(stack, job):
    """The events of every run of the job's workflows, by workflow type."""

    async def fetch():
        temporal, found = await stack.temporal_client(direct=True), {}
        async for run in temporal.list_workflows():
            if job in run.id.split("/"):
                history = await temporal.get_workflow_handle(
                    run.id, run_id=run.run_id
                ).fetch_history()
                found.setdefault(run.workflow_type, []).extend(history.events)
        return found

    return asyncio.run(fetch())
