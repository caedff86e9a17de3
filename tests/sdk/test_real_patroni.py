"""The Patroni controller against real members, started from examples/postgres.yaml."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal

import psycopg
import pytest

from opentwine.workers.dev.tools import ETCD, find_tool
from support.process_job import ProcessJob
from support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("patroni"), reason="needs Debian's patroni")
PASSWORD = "it's: #1"
REPLAYER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'startup'"


class Postgres(ProcessJob):
    def kill(self, index, number=signal.SIGTERM):
        """As an agent would, also ends a server that Patroni has left. It has its own session."""
        super().kill(index, signal.SIGTERM)
        with contextlib.suppress(OSError):
            pid = (self.home(index) / "data/postgres/postmaster.pid").read_text().split()[0]
            os.kill(int(pid), signal.SIGQUIT)


@pytest.fixture
async def job(tmp_path, claims):
    path = {"PATH": f"{find_tool(ETCD).parent}{os.pathsep}{os.environ['PATH']}"}
    async with ProcessJob("etcd.yaml", tmp_path / "etcd", claims, 1, path) as etcd:
        await etcd.settle()
        job = Postgres("postgres.yaml", tmp_path, claims, secrets={"postgres-password": PASSWORD})
        job.jobs = {"etcd": {"tasks": [etcd.tasks[0].model_dump()]}}
        async with job:
            try:
                yield job
            finally:
                stops = (asyncio.to_thread(job.kill, index) for index in job.tasks)
                await asyncio.gather(*stops)


async def sql(job, statement, index=None):
    """On that task, or else on the primary."""
    tasks = list(job.tasks.values()) if index is None else [job.tasks[index]]
    async with await psycopg.AsyncConnection.connect(
        host=",".join(task.address for task in tasks),
        port=",".join(str(task.ports["postgres"]) for task in tasks),
        target_session_attrs="read-write" if index is None else "any",
        user="postgres",
        password=PASSWORD,
        connect_timeout=5,
        autocommit=True,
    ) as connection:
        cursor = await connection.execute(statement)
        return [row[0] for row in await cursor.fetchall()] if cursor.description else None


async def settle(job):
    """Returns the tasks in the order of their operations, and the timeline once all replicate."""
    approved = await job.settle(restart_peers=False, each_round=lambda: asyncio.sleep(0.5))
    states = "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming' ORDER BY 1"
    await eventually(
        lambda: sql(job, states), holds=["async", "sync"].__eq__, ignoring=psycopg.Error
    )
    await job.ask()
    (file,) = await sql(job, "SELECT pg_walfile_name(pg_current_wal_lsn())")
    return [operation.task for operation in approved], int(file[:8], 16)


@pytest.mark.timeout(600)
async def test_a_rollout_a_drain_and_a_retirement_each_switch_over_once_and_lose_no_write(job):
    _, timeline = await settle(job)
    await sql(job, "CREATE TABLE writes (number int)")
    acknowledged = set()

    async def write():
        for number in itertools.count():
            with contextlib.suppress(psycopg.Error):
                await sql(job, f"INSERT INTO writes VALUES ({number})")
                acknowledged.add(number)
            await asyncio.sleep(0.1)

    writer = asyncio.create_task(write())
    try:
        (primary,) = job.last
        replica = min(job.tasks.keys() - {primary})
        # Patroni would undo `pg_wal_replay_pause`, so stop the process that replays.
        (replayer,) = await sql(job, REPLAYER, replica)
        os.kill(replayer, signal.SIGSTOP)
        try:
            await sql(job, "INSERT INTO writes VALUES (-1)")
            job.rollout()
            assert await job.ask() == [] and "to catch up" in job.reason
        finally:
            os.kill(replayer, signal.SIGCONT)
        order, after = await settle(job)
        assert (len(order), order[-1], after) == (3, primary, timeline + 1)

        for switchovers, kind in enumerate(("stop", "move"), start=2):
            (primary,), written = job.last, len(acknowledged)
            job.offer(primary, kind, "maintenance")
            assert await settle(job) == ([primary], timeline + switchovers)
            assert job.last != [primary] and len(acknowledged) > written
    finally:
        writer.cancel()
    for index in job.tasks:
        await eventually(lambda i=index: sql(job, "TABLE writes", i), holds=acknowledged.issubset)
