"""Brokers, and workers that sleep, on a whole stack. The tests share it."""

import asyncio
import contextlib
import json
from collections import Counter

import aiohttp
import psutil
import psycopg
import pytest

from opentwine.schemas.messages.agent_socket import SOCKET_PATH
from support.agent_0_1 import EarlierAgent
from support.waiting import eventually, holds_for, wait_until
from support.witness import Witness, pids

REAL, SIMULATED = ["host-1", "host-2"], 40
TIMES = {"TW_SUSPECT_AFTER": "12s", "TW_LOST_AFTER": "15s", "TW_WORKER_IDLE_TIMEOUT": "1s"}
TEXT, BINARY = aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY
# Each process of the control plane renews a row in one of these, however many hosts it has.
LEASES = {"brokers", "key_holders", "listening", "schedulers", "shards"}


@pytest.fixture(scope="module")
def stack(new_module_stack):
    made = new_module_stack(hosts=len(REAL), simulated=SIMULATED, brokers=2, env=TIMES)
    post(made, "hosts", {"hosts": [{"name": name, "labels": {"host": name}} for name in REAL]})
    return made


@pytest.fixture(scope="module")
def guest(stack):
    """The token of a host that has not enrolled."""
    return stack.token("host", host="guest")


def sql(stack, query):
    with psycopg.connect(stack.env["TW_DATABASE_URL"]) as connection:
        return connection.execute(query).fetchall()


def post(stack, path, body):
    answer = stack.http.post(f"/api/v1/{path}", json=body)
    assert answer.is_success, answer.text


def broker_of_each_host(stack):
    """By the broker's URL, which is empty for the one in the server."""
    return dict(sql(stack, "SELECT host, url FROM beats JOIN brokers ON id = broker"))


def url_of(stack, broker):
    return "http://" + psutil.Process(stack.pids()[broker]).environ()["TW_BROKER_LISTEN"]


def ports_called_by(stack, process):
    connections = psutil.Process(stack.pids()[process]).net_connections()
    return [each.raddr.port for each in connections if each.status == "ESTABLISHED"]


def wait_until_asleep(stack):
    """A real agent reaches Temporal only on a connection of its own to the gateway."""
    gateway = int(stack.env["TW_TEMPORAL_ADDRESS"].rpartition(":")[2])
    wait_until(lambda: not sql(stack, "SELECT FROM outbox"))
    wait_until(lambda: not any(gateway in ports_called_by(stack, host) for host in REAL))


def row_versions(stack):
    tables = sql(stack, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    counted = "SELECT '{0}', count(*), sum(xmin::text::bigint) FROM {0}"
    parts = [counted.format(name) for (name,) in tables if name not in LEASES]
    return sorted(sql(stack, " UNION ALL ".join(parts)))


def on_real_host(stack, folder, name, **fields):
    return Witness(stack, folder, name, count=1, placement={"require": {"host": REAL[0]}}, **fields)


def test_an_idle_host_holds_one_connection_calls_no_temporal_and_writes_no_row(stack, tmp_path):
    on_real_host(stack, tmp_path, "resting").deploy(1)
    wait_until_asleep(stack)

    def four_heartbeats_change_nothing():
        rows, seen_at = row_versions(stack), stack.get(f"hosts/{REAL[0]}")["seen_at"]
        holds_for(lambda: all(len(ports_called_by(stack, host)) == 1 for host in REAL), 4)
        assert row_versions(stack) == rows
        return stack.get(f"hosts/{REAL[0]}")["seen_at"] > seen_at

    # The job's last round may still be under way during the first try.
    wait_until(four_heartbeats_change_nothing)


def test_a_sleeping_worker_wakes_for_a_start_a_reload_and_a_stop(stack, tmp_path):
    job = on_real_host(stack, tmp_path, "woken")
    tasks = []
    for text in ("first", "second"):
        wait_until_asleep(stack)
        tasks.append(pids(job.deploy(1, files={"conf": {"text": text, "on_change": "ignore"}})))
    assert tasks[0] == tasks[1] and job.status()["rollout"]["state"] == "succeeded"
    wait_until_asleep(stack)
    stack.tw("job", "stop", job.name)
    wait_until(lambda: not job.versions())


def test_a_sleeping_worker_wakes_for_a_maintenance_action(stack, tmp_path):
    (stack.folder / "actions/noop").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    wait_until_asleep(stack)
    document = {"kind": "maintenance", "name": "patch", "hosts": [REAL[1]], "run": "noop"}
    stack.tw("apply", "-", input=json.dumps(document))
    assert (tmp_path / "ran").exists()


def test_a_sleeping_worker_wakes_for_a_profile(stack, tmp_path):
    post(stack, "profiles", {"name": "tuned", "sysctls": {"net.core.somaxconn": 1234}})
    post(stack, "entitlements", {"kind": "entitlement", "name": "tuned", "profile": "tuned"})
    wait_until_asleep(stack)
    placement = {"require": {"host": REAL[1]}}
    Witness(stack, tmp_path, "tuned", count=1, entitlement="tuned", placement=placement).deploy(1)
    assert stack.get(f"hosts/{REAL[1]}")["profile"] == "tuned"


def test_a_killed_broker_loses_no_host_and_moves_only_its_own(stack, tmp_path):
    job = on_real_host(stack, tmp_path, "kept")
    tasks, before = pids(job.deploy(1)), broker_of_each_host(stack)
    urls = {url_of(stack, name): name for name in ("broker-1", "broker-2")}
    assert set(before.values()) == urls.keys()
    dead = before[REAL[0]]
    [alive] = urls.keys() - {dead}
    others = f"SELECT b.* FROM beats b JOIN brokers ON id = broker WHERE url = '{alive}'"
    undisturbed = set(sql(stack, others))

    stack.crash(urls[dead])
    # None falls back to the server, whose broker has no URL.
    wait_until(lambda: Counter(broker_of_each_host(stack).values()) == {alive: len(before)})
    assert undisturbed <= set(sql(stack, others))
    assert stack.tw("exec", job.name, "--", "echo", "reached").stdout == "reached\n"
    # The row goes when any host that was still attached to it would become suspect.
    wait_until(lambda: not sql(stack, f"SELECT FROM brokers WHERE url = '{dead}'"))
    assert pids(job.status()) == tasks
    job.deploy(2)

    stack.start(urls[dead])
    wait_until(lambda: broker_of_each_host(stack), holds=lambda found: found == before)
    assert not sql(stack, "SELECT message FROM events WHERE kind IN ('host.suspect', 'host.lost')")


def test_agents_leave_a_broker_that_hangs(stack):
    before, hanging = broker_of_each_host(stack), psutil.Process(stack.pids()["broker-1"])
    hanging.suspend()
    try:
        wait_until(
            lambda: Counter(broker_of_each_host(stack).values()),
            holds=lambda found: found == {url_of(stack, "broker-2"): len(before)},
        )
    finally:
        hanging.resume()
    assert not sql(stack, "SELECT message FROM events WHERE kind = 'host.lost'")


@contextlib.asynccontextmanager
async def agents_socket(stack, token):
    url, headers = url_of(stack, "broker-1") + SOCKET_PATH, {"Authorization": f"Bearer {token}"}
    async with aiohttp.ClientSession(headers=headers) as http, http.ws_connect(url) as socket:
        yield socket


def check_in(host):
    return {"call": 1, "heartbeat": {"host": host, "agent_id": "a", "boot_id": "1", "full": True}}


@pytest.mark.parametrize(
    ("is_known", "message", "saying"),
    [
        pytest.param(False, check_in("guest"), "not known", id="an unknown token"),
        pytest.param(True, check_in(REAL[0]), REAL[0], id="the token of another host"),
        pytest.param(True, check_in("guest"), "not the one enrolled", id="no enrolment"),
        pytest.param(True, {"watch": {}}, "must be a full heartbeat", id="no check-in"),
        pytest.param(True, {"heartbeat": {}}, "heartbeat.host", id="a missing field"),
    ],
)
async def test_a_broker_says_why_it_refuses_and_closes(stack, guest, is_known, message, saying):
    async with agents_socket(stack, guest if is_known else "twt_0_0") as socket:
        await socket.send_json(message)
        assert saying in (await socket.receive_json(timeout=60))["failure"]["message"]
        assert (await socket.receive(timeout=60)).type not in (TEXT, BINARY)


async def test_revoking_a_hosts_token_closes_its_connection(stack):
    token = stack.token("host", host="revoked")
    about = {"version": "0", "agent_id": "a", "facts": {"name": "revoked"}, "drivers": []}
    with stack.http_as(token) as http:
        http.post("/api/v1/agent/enrol", json=about).raise_for_status()
    async with agents_socket(stack, token) as socket:
        await socket.send_json(check_in("revoked"))
        assert "reply" in await socket.receive_json(timeout=60)
        stack.tw("token", "revoke", token.split("_")[1])
        assert (await socket.receive(timeout=60)).type not in (TEXT, BINARY)


async def test_an_agent_of_release_0_1_runs_tasks_answers_and_is_missed(stack):
    agent = EarlierAgent(stack, "earlier", {"release": "earlier"})
    running = asyncio.create_task(agent.run())
    spec = {"kind": "job", "name": "earlier", "command": ["true"], "update": {"min_healthy": "0s"}}
    spec["placement"] = {"require": {"release": "earlier"}}
    try:
        await eventually(
            lambda: agent.quiet_heartbeats > 1 or (running.done() and running.result())
        )
        for version in "12":
            text = json.dumps(spec | {"env": {"VERSION": version}})
            await asyncio.to_thread(stack.tw, "apply", "-", input=text)
        assert "an earlier agent" in (await asyncio.to_thread(stack.tw, "logs", "earlier")).stdout
        host = await asyncio.to_thread(stack.get, "hosts/earlier")
        assert (host["state"], host["usage"]["cpu_milli"]) == ("healthy", 123)
    finally:
        running.cancel()
    await eventually(lambda: stack.get("hosts/earlier")["state"] == "suspect")
