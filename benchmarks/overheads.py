"""What the control plane costs: at rest, per idle job, per heartbeat, and when a process dies."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from typing import Any
from urllib.parse import urlsplit

from temporalio.client import Client

from opentwine.activities import job_commands, job_control
from opentwine.formats.documents import parse_job
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_api import (
    HEARTBEAT_PATH,
    PROTOCOL,
    Enrolment,
    Heartbeat,
    Usage,
)
from opentwine.schemas.messages.job_control import RoundInput
from opentwine.schemas.settings import Settings
from opentwine.store.broker import hosts
from opentwine.store.broker.fleet_cache import FleetCache
from opentwine.store.db import outbox
from opentwine.store.directory import tokens
from opentwine.workers.dev import control

from .peers import OpenTwine, time_to_run
from .region import (
    Region,
    cpu_seconds,
    dev_region,
    family,
    say,
    seconds_until,
    show,
    spread_jobs,
    temporal_requests,
)

WATCH_SECONDS, IDLE_SECONDS = 15, 60
BEATING_HOSTS, BEATS_PER_HOST = 500, 40
PRODUCTION_TIMES = {
    "TW_HEARTBEAT_INTERVAL": "15s",
    "TW_SUSPECT_AFTER": "45s",
    "TW_LOST_AFTER": "1h",
}


def at_rest(region: Region, seconds: float = WATCH_SECONDS) -> dict[str, Any]:
    processes = region.processes()
    before = {name: cpu_seconds(each) for name, each in processes.items()}
    time.sleep(seconds)
    found = {}
    for name, process in processes.items():
        share = (cpu_seconds(process) - before[name]) / seconds
        found[f"{name}_cpu_percent"] = round(100 * share, 1)
        found[f"{name}_mb"] = sum(each.memory_full_info().pss for each in family(process)) >> 20
    return found


def idle_jobs(region: Region, jobs: int) -> dict[str, Any]:
    """The jobs are deployed by the product's own transactions, without Temporal, to save time."""
    control.ask(region.folder, "crash", name="scheduler", power_off=False)
    database, cache = region.database, FleetCache()
    settings = Settings(database_url=region.env["TW_DATABASE_URL"])
    for spec in spread_jobs("idle", jobs, 1):
        spec = parse_job(
            {"kind": "job", **spec, "placement": {"require": {"datacenter": "zone-0"}}}
        )
        rollout = database.run(job_commands.apply, job_commands.Origin(SYSTEM), spec).rollout
        given = RoundInput(job=spec.name, shard="shard-1")
        while job_control.round_for(database, settings, given).allocate:
            job_control.allocate_for(database, settings, cache, given)
        database.run(outbox.drop, "rollout", str(rollout))
    control.ask(region.folder, "start", name="scheduler")
    time.sleep(WATCH_SECONDS)  # The scheduler's own start is no cost of the jobs.
    before = temporal_requests(region)
    found = at_rest(region, IDLE_SECONDS)
    return {
        "jobs": region.value("SELECT count(*) FROM tasks WHERE serving"),
        "temporal_requests": dict(temporal_requests(region) - before),
        "open_workflows": asyncio.run(_open_workflows(region)),
    } | found


async def _open_workflows(region: Region) -> int:
    client = await Client.connect(region.env["TW_TEMPORAL_SERVER"])
    return (await client.count_workflows("ExecutionStatus = 'Running'")).count


def heartbeats(region: Region) -> dict[str, Any]:
    callers = {}
    with region.database.transaction() as tx:
        for number in range(BEATING_HOSTS):
            facts = HostFacts(name=f"beating-{number}", kind="simulated")
            hosts.enrol(
                tx,
                Enrolment(protocol=PROTOCOL, version="", agent_id="a", facts=facts, drivers=[]),
                "",
            )
            callers[facts.name] = tokens.create_token(tx, role="host", host=facts.name)
    asyncio.run(_beat(region, callers, 1, full=True))
    server = region.processes()["server"]
    before = cpu_seconds(server)
    asyncio.run(_beat(region, callers, BEATS_PER_HOST, full=False))
    spent = cpu_seconds(server) - before
    return {"per_second_per_server_core": round(BEATING_HOSTS * BEATS_PER_HOST / spent)}


async def _beat(region: Region, callers: dict[str, str], times: int, *, full: bool) -> None:
    address = urlsplit(region.env["TW_URL"])

    async def one_host(name: str, token: str) -> None:
        beat = Heartbeat(host=name, agent_id="a", boot_id="b", full=full, usage=Usage(cpu_milli=1))
        body = beat.model_dump_json()
        request = (
            f"POST {HEARTBEAT_PATH} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for _ in range(times):
            writer.write(request.encode())
            head, reply = await reader.readuntil(b"\r\n\r\n"), await reader.readuntil(b"}")
            if b" 200 " not in head or json.loads(reply)["send_full"]:
                raise SystemExit(f"a heartbeat was not taken: {head!r} {reply!r}")
        writer.close()

    await asyncio.gather(*(one_host(name, token) for name, token in callers.items()))


def pause_at_death(region: Region) -> dict[str, Any]:
    """How much longer a rolling update takes when one of a shard's two processes dies in it."""
    manager, first = OpenTwine(region), region.processes()["scheduler"]
    command = [sys.executable, "-P", "-m", "opentwine.workers.scheduler"]
    checked_in = "SELECT count(*) FROM schedulers"
    joined = region.value(checked_in)
    with subprocess.Popen(command, env=os.environ | first.environ()) as second:
        try:
            seconds_until(lambda: region.value(checked_in) > joined, 0.1)
            time_to_run(manager, "paused", 20, 1)
            usual, began = time_to_run(manager, "paused", 20, 2), time.monotonic()
            manager.submit("paused", 20, 3)
            seconds_until(lambda: manager.running("paused", 3) >= 6)
            control.ask(region.folder, "crash", name="scheduler", power_off=False)
            seconds_until(lambda: manager.running("paused", 3) == 20, 0.025)
            return {"seconds": round(time.monotonic() - began - usual, 1)}
        finally:
            second.terminate()


def cold_start(count: int) -> dict[str, Any]:
    with dev_region(hosts=0) as region:
        region.add_inventory(count)
        control.ask(region.folder, "crash", name="scheduler", power_off=False)
        began = time.monotonic()
        control.ask(region.folder, "start", name="scheduler")
        region.placement_rate(spread_jobs("first", 1, 100))
        seconds, memory = time.monotonic() - began, region.processes()["scheduler"].memory_info()
        return {"hosts": count, "seconds": round(seconds, 1), "scheduler_mb": memory.rss >> 20}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench overheads", description=__doc__)
    parser.add_argument("--idle-jobs", type=int, default=10_000)
    parser.add_argument("--cold-hosts", type=int, default=250_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    results = {}
    with dev_region(PRODUCTION_TIMES, hosts=1) as region:
        results["at_rest"] = at_rest(region)
        results["heartbeats"] = heartbeats(region)
        results["pause_when_a_process_dies"] = pause_at_death(region)
    say(str(results))
    with dev_region(PRODUCTION_TIMES, hosts=0) as region:
        region.add_inventory(options.idle_jobs)
        results["idle_jobs"] = idle_jobs(region, options.idle_jobs)
    say(str(results["idle_jobs"]))
    results["cold_start"] = cold_start(options.cold_hosts)
    show(results, options.json)
