"""This code carries on from whatever each recorded release left behind."""

import json
import secrets
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlmodel import Session, SQLModel, select
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from opentwine import __version__
from opentwine.planning.gate.round import run_round
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.store.db import Database, migrate
from opentwine.store.shard import job_state
from opentwine.store.views import events, hosts, jobs, loans, maintenance, pools, rollouts, tasks
from opentwine.workers.scheduler import workflow_runner
from opentwine.workflows.registry import INTERCEPTORS
from support.agent_rig import AgentRig, HostCaller
from support.waiting import wait_until
from upgrade import fixtures

every_release = pytest.mark.parametrize("release", fixtures.RELEASES)


def test_every_workflow_of_a_release_has_a_recorded_history():
    registered = fixtures.registered_workflows().keys()
    assert all(fixtures.recorded_workflows(each) <= registered for each in fixtures.RELEASES)
    if "dev" not in __version__:
        missing = registered - fixtures.recorded_workflows(__version__)
        assert not missing, "give it a scene in scenes.py, and run scripts/record-release"


def histories(release, name):
    runs = json.loads(fixtures.read(release, f"{name}.json"))
    return [WorkflowHistory.from_json(run["id"], run["history"]) for run in runs]


@every_release
async def test_recorded_histories_replay(release):
    replayer = Replayer(
        workflows=list(fixtures.registered_workflows().values()),
        workflow_runner=workflow_runner(),
        interceptors=INTERCEPTORS,
        data_converter=pydantic_data_converter,
    )

    async def every_history():
        for name in sorted(fixtures.recorded_workflows(release)):
            for history in histories(release, name):
                yield history

    await replayer.replay_workflows(every_history())


@workflow.defn(name="Maintenance")
class MaintenanceThatSleepsFirst:
    @workflow.run
    async def run(self, name: str) -> None:
        await workflow.sleep(1)


async def test_replay_notices_a_workflow_that_has_changed_its_steps():
    replayer = Replayer(
        workflows=[MaintenanceThatSleepsFirst], workflow_runner=UnsandboxedWorkflowRunner()
    )
    with pytest.raises(workflow.NondeterminismError):
        await replayer.replay_workflow(histories("0.1.0", "Maintenance")[0])


def differences_from_the_tables(database):
    with database.transaction() as tx:
        context = MigrationContext.configure(tx.connection, opts={"compare_type": True})
        return compare_metadata(context, SQLModel.metadata)


def test_the_migrations_make_exactly_the_tables_that_the_code_declares(database):
    assert differences_from_the_tables(database) == []


def test_a_database_of_a_newer_release_is_refused(database, database_url):
    database.run(lambda tx: tx.execute("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(Conflict, match="newer OpenTwine"):
        migrate.upgrade(database_url)


@pytest.fixture
def upgraded(postgres, release):
    name = f"release_{secrets.token_hex(4)}"
    postgres.ensure_database(name)
    with psycopg.connect(postgres.url(name)) as connection:
        connection.execute(fixtures.read(release, "database.sql").encode())
    migrate.upgrade(postgres.url(name))
    with closing(Database(postgres.url(name))) as database:
        yield database


@every_release
def test_a_stored_database_upgrades_and_reads_whole(upgraded):
    assert differences_from_the_tables(upgraded) == []
    with upgraded.transaction() as tx:
        for mapper in SQLModel._sa_registry.mappers:
            Session(tx.connection).exec(select(mapper.class_)).all()
        names = [job.name for job in jobs.list_jobs(tx, SYSTEM).items]
        assert {"store", "till", "nightly", "elastic"} <= set(names)
        for name in names:
            status = jobs.job_status(tx, SYSTEM, name)
            assert rollouts.job_history(tx, SYSTEM, name).items
            assert all(tasks.list_attempts(tx, SYSTEM, name, t.index).items for t in status.tasks)
        for name, number in tx.tuples("SELECT job, number FROM revisions"):
            assert name not in names or rollouts.get_revision(tx, SYSTEM, name, number)
        for host in hosts.list_hosts(tx, SYSTEM).items:
            assert hosts.host_status(tx, SYSTEM, host.name).cpu
        for each in pools.list_entitlements(tx, SYSTEM).items:
            assert pools.entitlement_status(tx, SYSTEM, each.name).shard
        for each in maintenance.list_maintenances(tx, SYSTEM).items:
            assert maintenance.maintenance_status(tx, SYSTEM, each.name).hosts
        assert pools.profile_status(tx, SYSTEM, "busy")
        assert loans.list_loans(tx, SYSTEM, "shop").items
        assert events.list_events(tx, SYSTEM).items


@every_release
def test_the_gate_stops_nothing_in_a_stored_database(upgraded):
    """A default that a release adds must not make the stored tasks look out of date."""
    with upgraded.transaction() as tx:
        for job in jobs.list_jobs(tx, SYSTEM).items:
            changes, result = run_round(
                job_state.load(tx, job.name),
                RoundInput(job=job.name, shard="shard-1", shard_epoch=0),
            )
            state = changes.after
            assert not result.stops and not state.begun
            # This one's rollout was waiting for its controller.
            assert len(state.operations) == (job.name == "store")


@every_release
def test_an_agent_carries_on_from_a_stored_folder(release, temporal, tmp_path):
    folder = tmp_path / "state"
    for name, text in json.loads(fixtures.read(release, "agent.json")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (starts,) = folder.glob("volumes/store.0.*/data/starts")
    with (
        closing(HostCaller(temporal.address)) as caller,
        closing(AgentRig(folder, caller, tmp_path / "agent.log")) as agent,
    ):
        agent.start_agent()
        wait_until(starts.read_text, holds=lambda text: text == "started\n" * 2)
        assert agent.server.enrolments[0]["agent_id"] == (folder / "agent_id").read_text().strip()
    assert "damaged" not in (tmp_path / "agent.log").read_text()
