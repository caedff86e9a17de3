"""The probe controller against a real primary and replicas, started from examples/redis.yaml."""

import shutil

import pytest

from support.process_job import ProcessJob
from support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


async def redis(job, index, *words):
    task = job.tasks[index]
    command = ["redis-cli", "-h", task.address, "-p", str(task.ports["redis"]), *words]
    return (await job.run(index, command, 30))[1].strip()


async def primary_with_all_replicas(job):
    infos = {index: await redis(job, index, "info", "replication") for index in job.tasks}
    primaries = [index for index, info in infos.items() if "role:master" in info]
    assert len(primaries) == 1
    assert infos[primaries[0]].count("state=online") == len(job.tasks) - 1
    assert sum("master_link_status:up" in info for info in infos.values()) == len(job.tasks) - 1
    return primaries


async def test_nothing_stops_while_a_replica_syncs_and_the_primary_goes_last(tmp_path, claims):
    async with ProcessJob("redis.yaml", tmp_path, claims) as job:
        assert await eventually(lambda: primary_with_all_replicas(job)) == [0]
        await redis(job, 0, "eval", "for i=1,1000 do redis.call('set',i,i) end", "0")

        # The primary puts off sending its data, so the new replica syncs until the test says so.
        await redis(job, 0, "config", "set", "repl-diskless-sync-delay", "600")
        job.offer(2, "move", "restart")
        await job.settle(restart_peers=False)
        job.rollout()
        await eventually(lambda: redis(job, 0, "info"), holds=lambda i: "state=wait_bgsave" in i)
        assert await job.ask() == []
        assert job.reason == "waiting for task 2 to finish syncing"

        await redis(job, 0, "config", "set", "repl-diskless-sync-delay", "0")
        assert [operation.task for operation in await job.settle()] == [1, 2, 0]
        (primary,) = await eventually(lambda: primary_with_all_replicas(job))
        assert primary != 0

        job.kill(primary)
        job.offer(primary, "move", "restart")
        await job.settle(restart_peers=False)
        assert await eventually(lambda: primary_with_all_replicas(job)) != [primary]
        assert [await redis(job, index, "dbsize") for index in job.tasks] == ["1000"] * 3
