"""Temporal Schedules follow PostgreSQL, and a cron job's firing begins one run."""

from datetime import UTC, datetime

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import Client

from opentwine.activities import job_commands
from opentwine.activities.scheduled import fire_schedule
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM
from opentwine.workers import schedules as reconciler
from support.waiting import eventually

NIGHTLY = {"type": "batch", "schedule": "0 2 1 1 *"}


@pytest.fixture
async def client(temporal):
    return await Client.connect(temporal.address)


@pytest.fixture
async def keeper(region, client):
    region.settings.autoscale_interval, region.settings.rebalance_interval = 86400.0, 0.0
    return reconciler.Schedules(region.database, client, region.settings)


async def listed(client):
    found = [each.id async for each in await client.list_schedules()]
    return {key.removeprefix("opentwine/") for key in found if key.startswith("opentwine/")}


async def test_schedules_come_and_go_with_their_jobs(region, client, keeper, monkeypatch):
    async def becomes(*keys):
        await keeper.reconcile()
        await eventually(lambda: listed(client), holds=lambda found: found == set(keys))

    region.submit("idle")
    await becomes()
    region.submit("nightly", **NIGHTLY)
    for job in ("web", "api"):
        region.submit(job, autoscale={"min": 1, "max": 2, "target": "50%"})
    region.settings.rebalance_interval = 86400.0
    await becomes("cron/nightly", "autoscale", "rebalance")

    with monkeypatch.context() as patch:
        patch.setattr(keeper, "_client", None)
        await keeper.reconcile()  # Nothing has changed, so it does not need Temporal.

    await client.get_schedule_handle("opentwine/cron/nightly").delete()
    await eventually(lambda: listed(client), holds=lambda found: "cron/nightly" not in found)
    keeper._list_at = 0
    await becomes("cron/nightly", "autoscale", "rebalance")

    region.run(job_commands.run, SYSTEM, "nightly", job_rules.stop)
    region.run(job_commands.run, SYSTEM, "web", job_rules.delete)
    await becomes("autoscale", "rebalance")
    region.submit("api")
    region.settings.rebalance_interval = 0.0
    await becomes()


async def test_temporal_reads_each_schedule_as_cron_does(region, client, keeper):
    request = ListScheduleMatchingTimesRequest(
        namespace="default", schedule_id="opentwine/cron/nightly"
    )
    request.start_time.FromDatetime(datetime(2049, 2, 1, 0, 1, tzinfo=UTC))  # A Monday.
    request.end_time.FromDatetime(datetime(2049, 2, 15, tzinfo=UTC))

    async def times():
        reply = await client.workflow_service.list_schedule_matching_times(request)
        return [f"{at.ToDatetime():%d %H:%M}" for at in reply.start_time]

    for line, expected in [
        ("30 1 10 * fri", ["05 01:30", "10 01:30", "12 01:30"]),
        ("0 22 * * 6-7", ["06 22:00", "07 22:00", "13 22:00", "14 22:00"]),
        ("*/25 3 2 feb *", ["02 03:00", "02 03:25", "02 03:50"]),
        ("0 0 31 2 mon", ["08 00:00", "15 00:00"]),
        ("@weekly", ["07 00:00", "14 00:00"]),
    ]:
        region.submit("nightly", type="batch", schedule=line)
        await keeper.reconcile()
        await eventually(times, holds=expected.__eq__, timeout=30)
    region.run(job_commands.run, SYSTEM, "nightly", job_rules.delete)
    await keeper.reconcile()
    await eventually(lambda: listed(client), holds=set().__eq__)


def test_a_firing_begins_one_run_unless_the_last_is_still_going(region):
    region.add_host("a")
    region.apply("nightly", count=2, **NIGHTLY)
    assert region.status("nightly").tasks == []
    assert region.run(fire_schedule, "nightly", "first")
    assert not region.run(fire_schedule, "nightly", "before the gate has looked")
    region.settle()
    assert region.places("nightly") == ["a", "a"]
    assert not region.run(fire_schedule, "nightly", "while it runs")
    region.finish("nightly", exit_code=1)
    assert region.run(fire_schedule, "nightly", "second")
    region.settle()
    region.finish("nightly")
    assert not region.run(fire_schedule, "nightly", "second")
    assert len(region.events("job.run_skipped")) == 2
    assert len(region.sql("SELECT * FROM attempts")) == 4


def test_a_cron_job_that_is_started_again_waits_for_its_schedule(region):
    region.add_host("a")
    region.apply("nightly", **NIGHTLY)
    region.run(fire_schedule, "nightly", "first")
    region.settle()
    region.run(job_commands.run, SYSTEM, "nightly", job_rules.stop)
    region.settle()
    assert not region.run(fire_schedule, "nightly", "while stopped")
    region.run(job_commands.run, SYSTEM, "nightly", job_rules.start)
    region.settle()
    assert (region.status("nightly").state, region.places("nightly")) == ("scheduled", [])
