"""The ZooKeeper controller against real members, started from examples/zookeeper.yaml."""

import re
import shutil
from pathlib import Path

import pytest

from opentwine.sdk.controllers.wire import NoAnswer, exchange
from support.certificates import Authority
from support.process_job import ProcessJob
from support.waiting import eventually

pytestmark = pytest.mark.skipif(
    not (shutil.which("java") and Path("/usr/share/java/zookeeper.jar").exists()),
    reason="needs Debian's zookeeper package",
)
QUICK_START = {"JVMFLAGS": "-Xmx128m -XX:+UseSerialGC -XX:TieredStopAtLevel=1"}


async def leader_and_epoch(job):
    for index, task in job.tasks.items():
        reply = await exchange(task, "client", b"srvr", 10)
        if "Mode: leader" in reply:
            return index, int(re.search("Zxid: (.*)", reply)[1], 16) >> 32
    raise AssertionError("there is no leader")


async def has_the_jobs_members(job):
    await job.ask()
    wanted = {f"{i + 1}={task.address}:{task.ports['quorum']}" for i, task in job.tasks.items()}
    for task in job.tasks.values():
        conf = await exchange(task, "client", b"conf", 10)
        assert set(re.findall(r"server\.(\d+=[\d.]+:\d+)", conf)) == wanted, job.reason
    return True


async def shell(job, index, *words):
    server = f"{job.tasks[index].address}:{job.tasks[index].ports['client']}"
    java = ["java", "-XX:TieredStopAtLevel=1", "org.apache.zookeeper.ZooKeeperMain"]
    return (await job.run(index, [*java, "-server", server, *words], 60))[1]


async def test_a_lost_member_is_replaced_and_the_leader_restarts_last(tmp_path, claims):
    async with ProcessJob("zookeeper.yaml", tmp_path, claims, 3, QUICK_START) as job:
        await job.settle()
        assert "Created /kept" in await shell(job, 0, "create", "/kept", "precious")
        leader, epoch = await leader_and_epoch(job)
        lost, other = job.tasks.keys() - {leader}

        job.kill(lost)
        job.offer(lost, "move", "failure")
        await eventually(job.ask)
        assert [operation.task for operation in await job.settle()] == [lost, other, leader]

        await eventually(lambda: has_the_jobs_members(job), ignoring=NoAnswer)
        assert (await eventually(lambda: leader_and_epoch(job)))[1] == epoch + 1
        assert "precious" in await shell(job, lost, "get", "/kept")


async def test_an_ensemble_grows_and_shrinks(tmp_path, claims):
    async with ProcessJob("zookeeper.yaml", tmp_path, claims, 1, QUICK_START) as job:
        await job.settle()
        for count, kind in ((2, "start"), (1, "stop")):
            job.count = count
            job.offer(1, kind, "scale")
            await job.settle(restart_peers=False)
            await eventually(lambda: has_the_jobs_members(job), ignoring=NoAnswer)


@pytest.mark.slow
async def test_over_tls_an_observer_that_moves_stays_an_observer(tmp_path, claims):
    authority = Authority()
    ca, server = authority.files(tmp_path, "zookeeper.internal")
    secure = [
        "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory",
        "secureClientPortAddress={{ host.address }}",
        "secureClientPort={{ ports.secure }}",
        f"ssl.keyStore.location={server}",
        f"ssl.trustStore.location={ca}",
        "ssl.hostnameVerification=false",
    ]
    tls = "tls: {ca: ca, cert: cert, key: key, server_name: zookeeper.internal}"
    edits = {
        "reconfigEnabled=true": "\n      ".join(["reconfigEnabled=true", *secure]),
        ":participant;": ":{{ 'observer' if t.index == 2 else 'participant' }};",
        "election: auto": "election: auto, secure: auto",
        "slf4j-simple.jar": "slf4j-simple.jar:/usr/share/java/netty-codec.jar",
        "builtin: zookeeper": f"builtin: zookeeper, port: secure, {tls}",
    }
    options = {"edits": edits, "secrets": authority.secrets()}
    async with ProcessJob("zookeeper.yaml", tmp_path, claims, 3, QUICK_START, **options) as job:
        await job.settle()
        job.offer(2, "move", "maintenance")
        await job.settle(restart_peers=False)
        await eventually(lambda: has_the_jobs_members(job), ignoring=NoAnswer)
        moved = job.tasks[2]
        conf = await exchange(job.tasks[0], "client", b"conf", 10)
        assert f":observer;{moved.address}:{moved.ports['client']}" in conf
        assert job.last == [(await leader_and_epoch(job))[0]]
