"""The etcd controller against real members, started from examples/etcd.yaml."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
from dataclasses import replace

import httpx
import pytest

from opentwine.schemas.controller import Tls
from opentwine.schemas.taskcontrol import Destination
from opentwine.sdk.controllers.wire import Wire, send
from opentwine.workers.dev.tools import ETCD, find_tool
from support.certificates import Authority
from support.process_job import ProcessJob
from support.waiting import eventually


@pytest.fixture
async def start(tmp_path, claims):
    path = f"{find_tool(ETCD).parent}{os.pathsep}{os.environ['PATH']}"
    async with contextlib.AsyncExitStack() as stack:

        async def start(count, **options):
            job = ProcessJob("etcd.yaml", tmp_path, claims, count, {"PATH": path}, **options)
            await (await stack.enter_async_context(job)).settle()
            return job

        yield start


async def call(job, index, path, body=None):
    task = job.tasks[index]
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        url = f"http://{task.address}:{task.ports['client']}/v3/{path}"
        return (await client.post(url, json=body or {})).raise_for_status().json()


async def leader_and_term(job):
    for index in job.tasks:
        status = await call(job, index, "maintenance/status")
        if status.get("leader") == status["header"]["member_id"]:
            return index, int(status["raftTerm"])
    raise AssertionError("there is no leader")


async def members(job, index=0):
    listed = (await call(job, index, "cluster/member/list"))["members"]
    return sorted((m.get("name", ""), m["peerURLs"][0], m.get("isLearner", False)) for m in listed)


def expected_members(job):
    return [
        (f"etcd-{index}", f"http://{task.address}:{task.ports['peer']}", False)
        for index, task in sorted(job.tasks.items())
    ]


@contextlib.asynccontextmanager
async def no_write_lost(job):
    acknowledged = set()

    async def write():
        for number in itertools.count():
            key = base64.b64encode(b"k%d" % number).decode()
            with contextlib.suppress(httpx.HTTPError):
                index = list(job.tasks)[number % len(job.tasks)]
                await call(job, index, "kv/put", {"key": key, "value": key})
                acknowledged.add(key)
            await asyncio.sleep(0.05)

    writer = asyncio.create_task(write())
    try:
        await eventually(lambda: acknowledged)
        yield
    finally:
        writer.cancel()
    for index in job.tasks:
        stored = await call(job, index, "kv/range", {"key": "AA==", "range_end": "AA=="})
        assert acknowledged <= {pair["key"] for pair in stored["kvs"]}


async def test_a_rollout_takes_the_leader_last_and_two_lost_members_are_replaced(start):
    job = await start(5)
    async with no_write_lost(job):
        leader, term = await eventually(lambda: leader_and_term(job))
        job.rollout()
        order = [operation.task for operation in await job.settle()]
        assert order == [*sorted(job.tasks.keys() - {leader}), leader]
        leader, last_term = await leader_and_term(job)
        assert (last_term, job.last) == (term + 1, [leader])

        lost = sorted(job.tasks.keys() - {leader})[:2]
        for index in lost:
            job.kill(index)
            job.offer(index, "move", "failure")
        # The gate refuses the first approval, and offers the move again with another destination.
        await eventually(job.ask)
        listed = await members(job, leader)
        assert await job.ask()
        assert await members(job, leader) == listed
        job.offer(lost[0], "move", "failure")
        await job.settle(restart_peers=False)
        assert await members(job) == expected_members(job)


async def test_a_cluster_grows_from_one_member_shrinks_and_reuses_a_slot(start):
    job = await start(1)
    async with no_write_lost(job):
        job.count = 2
        job.offer(1, "start", "scale")
        await job.settle()
        await job.ask()
        assert await members(job) == expected_members(job)

        place = Destination(**job.tasks[1].model_dump())
        job.count = 1
        job.offer(1, "stop", "scale")
        await job.settle(restart_peers=False)
        assert await members(job) == expected_members(job)

        # First on the volume that the scale-in left behind, then in place with that discarded.
        job.count = 2
        for kind, cause in (("start", "scale"), ("move", "restart")):
            job.offer(1, kind, cause, to=place)
            await job.settle(restart_peers=False)
            await eventually(lambda: promoted(job))


async def promoted(job):
    await job.ask()
    return await members(job) == expected_members(job)


async def test_with_tls_client_certificates_and_a_login_a_member_is_replaced(start, tmp_path):
    authority = Authority()
    ca, server = authority.files(tmp_path, "etcd.internal", "127.0.0.1")
    tls = "tls: {ca: ca, cert: cert, key: key, server_name: etcd.internal}"
    flags = f"--cert-file {server} --key-file {server} --trusted-ca-file {ca} --client-cert-auth"
    edits = {
        "client='http:": "client='https:",
        "--pre-vote": f"--pre-vote {flags}",
        "http: /health, port: client": "tcp: client",
        "builtin: etcd": f"builtin: etcd, {tls}, auth: {{user: root, password: password}}",
    }
    job = await start(3, edits=edits, secrets=authority.secrets() | {"password": "pä ss"})
    good = job.wire.newest

    async def post(path, body, token=None):
        task = job.tasks[0]
        status, reply = await send(good, task, "client", "POST", f"/v3/{path}", body, 10, token)
        assert status == 200, reply
        return json.loads(reply)

    await eventually(lambda: post("auth/user/add", {"name": "root", "password": "pä ss"}))
    await post("auth/role/add", {"name": "root"})
    await post("auth/user/grant", {"user": "root", "role": "root"})
    await post("auth/enable", {})

    job.offer(2, "move", "maintenance")
    for wrong, cause in (
        (replace(good, tls=None), "set controller.tls"),
        (replace(good, pems=good.pems | {"ca": Authority("Other").pem}), "controller.tls.ca"),
        (replace(good, tls=Tls(ca="ca", server_name="etcd.internal")), "client certificate"),
        (replace(good, user=None), "set controller.auth"),
        (replace(good, password="wrong"), "invalid user ID or password"),
    ):
        job.wire = Wire(wrong)

        async def reason():
            assert await job.ask() == []
            return job.reason

        await eventually(reason, holds=lambda said, cause=cause: cause in said)

    job.wire = Wire(good)
    await job.settle(restart_peers=False)

    async def peers():
        session = await post("auth/authenticate", {"name": "root", "password": "pä ss"})
        listed = await post("cluster/member/list", {}, session["token"])
        return sorted((m.get("name", ""), m["peerURLs"][0], False) for m in listed["members"])

    await eventually(peers, holds=lambda found: found == expected_members(job))


async def test_a_member_without_the_json_gateway_is_named_as_the_cause(start):
    edits = {"--pre-vote": "--pre-vote --enable-grpc-gateway=false"}
    job = await start(1, edits=edits)
    job.rollout()
    assert await job.ask() == []
    assert "enable-grpc-gateway: true" in job.reason
