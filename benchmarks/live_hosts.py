"""100,000 connected hosts in a fleet of a million: their cost at rest, a rollout and two faults."""

import argparse
import math
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil
import psycopg

from opentwine.schemas.errors import BadInput
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.settings import Settings
from opentwine.schemas.tables.columns import NOW
from opentwine.schemas.units import GIB
from opentwine.store.broker.hosts import import_hosts
from opentwine.workers.dev.environments import DEV_DEFAULTS

from . import kubernetes_leases
from .big_job import roll
from .live_region import LiveRegion, live_region
from .region import (
    cpu_seconds,
    family,
    inventory_host,
    say,
    seconds_until,
    show,
    spread_jobs,
    temporal_requests,
)

DEFAULTS = {
    name: f"{Settings.model_fields[name.removeprefix('TW_').lower()].default:g}s"
    for name in DEV_DEFAULTS
}
INTERVAL = Settings.model_fields["heartbeat_interval"].default
# A run that takes longer ends with the figures that it has so far.
LONGEST_SECONDS = 1500
# A process may be limited to 20,000 open files, and a broker needs room for a dead one's hosts.
HOSTS_PER_BROKER, HOSTS_PER_SIMULATOR = 10_000, 17_000
TASKS_PER_HOST, SPARE_HOSTS = 15, 100
RACK = inventory_host(0).rack
# PostgreSQL's counters can be ten seconds behind.
SETTLE_SECONDS, REST_SECONDS = 11, 30
# Each process renews a row in one of these tables, however many hosts it has.
LEASE_TABLES = "('brokers', 'key_holders', 'listening', 'schedulers', 'shards')"
KUBERNETES_NODES, KUBERNETES_SECONDS = 2000, 15
COMPARED_HOSTS, COMPARED_INTERVAL, COMPARED_SECONDS = 5, 0.05, 15


@dataclass
class Rates:
    """What the control plane used in each second of a stretch of time, and its memory after it."""

    cores: dict[str, float]
    memory: dict[str, float]
    temporal_calls: float
    host_rows: float
    lease_rows: float


class Meter:
    def __init__(self, live: LiveRegion) -> None:
        self._region, self._processes = live.region, live.control_plane()
        self._counts, self._cpu, self._began = self._count(), self._spent(), time.monotonic()

    def _count(self) -> list[int]:
        written = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables WHERE "
        rows = [f"{written} relname {test} {LEASE_TABLES}" for test in ("NOT IN", "IN")]
        return [temporal_requests(self._region).total(), *map(int, map(self._region.value, rows))]

    def _spent(self) -> dict[str, float]:
        return {name: cpu_seconds(process) for name, process in self._processes.items()}

    def read(self) -> Rates:
        spent, seconds = self._spent(), time.monotonic() - self._began
        counts = [
            (now - then) / seconds for now, then in zip(self._count(), self._counts, strict=True)
        ]
        rates = Rates(defaultdict(float), defaultdict(float), *counts)
        for name, process in self._processes.items():
            kind = name.partition("-")[0]
            rates.cores[kind] += (spent[name] - self._cpu[name]) / seconds
            rates.memory[kind] += sum(each.memory_full_info().pss for each in family(process))
        return rates


def live_host(number: int, pool: int) -> HostFacts:
    labels = {"pool": "job"} if number < pool else {}
    return inventory_host(number).model_copy(update={"kind": "simulated", "labels": labels})


def fill_inventory(live: LiveRegion, numbers: range) -> None:
    def add(first: int) -> None:
        hosts = [inventory_host(n) for n in range(first, min(numbers.stop, first + 20_000))]
        live.region.database.run(import_hosts, hosts, "benchmark")

    with ThreadPoolExecutor(2) as importers:
        list(importers.map(add, numbers[::20_000]))
    vacuum(live, "hosts, tokens")
    # The scheduler loads the fleet for its first job.
    live.region.placement_rate(spread_jobs("first", 1, 1))
    live.region.wait_until_idle()


def vacuum(live: LiveRegion, tables: str) -> None:
    """So that PostgreSQL does not tidy up after the set-up while it is being measured."""
    with psycopg.connect(live.region.env["TW_DATABASE_URL"], autocommit=True) as connection:
        connection.execute(f"VACUUM ANALYZE {tables}")


def connect(live: LiveRegion, hosts: Sequence[HostFacts], tokens: dict[str, str]) -> float:
    began, others = time.monotonic(), [host for host in hosts if host.rack != RACK]
    live.start_fleet("rack", [host for host in hosts if host.rack == RACK], tokens)
    simulators = math.ceil(len(others) / HOSTS_PER_SIMULATOR)
    for number in range(simulators):
        live.start_fleet(f"fleet-{number + 1}", others[number::simulators], tokens)
    seconds_until(lambda: live.connected() == len(hosts), every=3)
    return round(time.monotonic() - began)


def at_rest(hosts: int, without: Rates, rest: Rates, kernel_bytes: float) -> dict[str, Any]:
    """Scales up all of the brokers, and the growth of the other parts, which hold the fleet."""

    def others(parts: dict[str, float]) -> float:
        return sum(parts.values()) - parts["broker"]

    def per_host(before: dict[str, float], after: dict[str, float]) -> float:
        return (after["broker"] + max(0, others(after) - others(before))) / hosts

    def for_a_million(before: dict[str, float], after: dict[str, float]) -> float:
        return others(before) + per_host(before, after) * 1e6

    memory = for_a_million(without.memory, rest.memory) + kernel_bytes / hosts * 1e6
    calls = max(0.0, rest.temporal_calls - without.temporal_calls)
    return {
        "cores_per_million": round(for_a_million(without.cores, rest.cores), 1),
        "gib_per_million": round(memory / GIB, 1),
        "idle_temporal_calls_per_host_minute": round(calls * 60 / hosts, 3),
        "idle_row_writes_per_host_minute": round(rest.host_rows * 60 / hosts, 3),
        "cpu_microseconds_per_host_second": round(per_host(without.cores, rest.cores) * 1e6, 2),
        "without_hosts": describe(without),
        "with_hosts": describe(rest) | {"kernel_sockets_mb": round(kernel_bytes / 2**20)},
    }


def describe(rates: Rates) -> dict[str, float]:
    return {
        **{f"{kind}_cores": round(cores, 3) for kind, cores in rates.cores.items()},
        **{f"{kind}_mb": round(memory / 2**20) for kind, memory in rates.memory.items()},
        "temporal_calls_per_minute": round(rates.temporal_calls * 60),
        "lease_rows_per_minute": round(rates.lease_rows * 60),
    }


def faults(live: LiveRegion, hosts: Sequence[HostFacts], tasks: int) -> dict[str, Any]:
    """Freezes a rack's agents, and kills a broker while the rack is waiting to be declared lost."""
    value = live.region.value
    rack = tuple(host.name for host in hosts if host.rack == RACK)
    in_rack = str(rack)
    stranded = value(f"SELECT count(*) FROM placements WHERE host IN {in_rack}")

    def rack_is(state: str) -> bool:
        query = f"SELECT bool_and(state = '{state}') FROM hosts WHERE name IN {in_rack}"
        return bool(value(query))

    silenced_at = float(value(f"SELECT {NOW}"))
    live.process("rack").suspend()
    seconds_until(lambda: rack_is("suspect"), every=0.5, limit=120)

    address = live.process("broker-1").environ()["TW_BROKER_LISTEN"]
    dead = value(f"SELECT id FROM brokers WHERE url = 'https://{address}'")
    attached = f"SELECT count(*) FROM beats WHERE broker = '{dead}'"
    orphans, killed_at = value(attached), float(value(f"SELECT {NOW}"))
    live.kill("broker-1")
    seconds_until(lambda: not value(attached) and live.connected() == len(hosts) - len(rack), 1)
    check_ins = f"FROM beats WHERE seen_at > {killed_at} AND broker IS NOT NULL"
    busiest = f"SELECT count(*) {check_ins} GROUP BY floor(seen_at) ORDER BY 1 DESC LIMIT 1"
    broker = {
        "its_hosts": orphans,
        "hosts_that_reconnected": value(f"SELECT count(*) {check_ins}"),
        "seconds_until_all_are_back": round(value(f"SELECT max(seen_at) {check_ins}") - killed_at),
        "most_check_ins_in_a_second": value(busiest),
    }

    seconds_until(lambda: rack_is("lost"), every=0.5, limit=120)
    lost_at = value(f"SELECT max(state_since) FROM hosts WHERE name IN {in_rack}")
    running = "SELECT count(*) FROM attempts WHERE job = 'big' AND state = 'running'"
    seconds_until(lambda: value(f"{running} AND host NOT IN {in_rack}") == tasks, 0.5)
    others = f"SELECT count(*) FROM events WHERE (host IS NULL OR host NOT IN {in_rack}) AND kind ="
    return {
        "silenced_rack": {
            "hosts": len(rack),
            "tasks": stranded,
            "seconds_until_lost": round(lost_at - silenced_at),
            "seconds_until_its_tasks_run_elsewhere": round(
                float(value(f"SELECT {NOW}")) - silenced_at
            ),
        },
        "killed_broker": broker,
        "other_hosts_ever_suspect": value(f"{others} 'host.suspect'"),
        "other_hosts_ever_lost": value(f"{others} 'host.lost'"),
    }


def compare_with_real_agents() -> dict[str, Any]:
    """Real agents at one broker, as many simulated hosts at a second, and none at a third.

    Their heartbeats are frequent, so that a few hosts cost enough to measure.
    """
    settings = DEFAULTS | {"TW_HEARTBEAT_INTERVAL": f"{COMPARED_INTERVAL}s"}
    with live_region(settings, ["real", "simulated", "none"]) as live:
        real, simulated = (
            [
                HostFacts(name=f"{kind}-{n}", kind=kind, datacenter=kind)
                for n in range(COMPARED_HOSTS)
            ]
            for kind in ("real", "simulated")
        )
        tokens = live.add_hosts(real + simulated)
        live.start_fleet("fleet", simulated, tokens)
        for facts in real:
            live.start_agent(facts, tokens[facts.name])
        seconds_until(lambda: live.connected() == len(tokens), every=0.5, limit=120)
        time.sleep(2)
        brokers = [live.process(f"broker-{number}") for number in (1, 2, 3)]
        before = [cpu_seconds(each) for each in brokers]
        time.sleep(COMPARED_SECONDS)
        *spent, idle = (
            cpu_seconds(each) - then for each, then in zip(brokers, before, strict=True)
        )
        heartbeats = COMPARED_HOSTS * COMPARED_SECONDS / COMPARED_INTERVAL
        costs = [round((each - idle) / heartbeats * 1e6) for each in spent]
        return {
            "real_microseconds_per_heartbeat": costs[0],
            "simulated_microseconds_per_heartbeat": costs[1],
            "real_connections_per_host": connections(live, [h.name for h in real]) / len(real),
            "simulated_connections_per_host": connections(live, ["fleet"]) / len(simulated),
        }


def connections(live: LiveRegion, processes: Sequence[str]) -> int:
    found = [each for name in processes for each in live.process(name).net_connections()]
    return sum(each.status == psutil.CONN_ESTABLISHED for each in found)


def measure(count: int, interval: float, found: dict[str, Any]) -> None:
    """Adds to `found` as it goes, so that a step which fails does not lose the earlier figures."""
    began, fleet, tasks = time.monotonic(), count * 10, count * 15 // 100

    def note(step: str) -> None:
        say(f"{time.monotonic() - began:4.0f}s  {step}")

    brokers = max(2, math.ceil(count / HOSTS_PER_BROKER))
    found |= {"hosts": 0, "fleet": fleet, "brokers": brokers, "heartbeat_seconds": interval}
    settings = DEFAULTS | {"TW_HEARTBEAT_INTERVAL": f"{interval:g}s"}
    note("comparing simulated hosts with real agents")
    found["real_and_simulated"] = compare_with_real_agents()
    with live_region(settings, [""] * brokers) as live:
        note(f"importing {fleet:,} hosts")
        hosts = [live_host(n, tasks // TASKS_PER_HOST + SPARE_HOSTS) for n in range(count)]
        tokens = live.add_hosts(hosts)
        fill_inventory(live, range(count, fleet))

        note("measuring kube-apiserver and etcd, and the control plane without hosts")
        meter = Meter(live)
        rounds = math.ceil(KUBERNETES_SECONDS / interval)
        theirs = kubernetes_leases.cores_per_node(KUBERNETES_NODES, interval, rounds)
        without, kernel_before = meter.read(), kernel_memory()

        note(f"connecting {count:,} hosts")
        found["seconds_to_connect"] = connect(live, hosts, tokens)
        settled_at = time.monotonic() + SETTLE_SECONDS
        vacuum(live, "hosts, beats")
        time.sleep(max(0, settled_at - time.monotonic()))

        note("measuring the control plane at rest")
        meter = Meter(live)
        time.sleep(REST_SECONDS)
        # Both ends of each connection are on this machine.
        found |= at_rest(count, without, meter.read(), max(0, kernel_memory() - kernel_before) / 2)
        found["hosts"] = live.connected()
        found["kubernetes_cpu_microseconds_per_node_second"] = round(theirs * 1e6)
        ours = found["cpu_microseconds_per_host_second"]
        found["cpu_vs_kubernetes"] = round(theirs * 1e6 / ours, 1)

        note(f"rolling out {tasks:,} tasks")
        seconds = roll(live.region, "big", tasks, 1, placement={"require": {"pool": "job"}})
        used = live.region.value("SELECT count(DISTINCT host) FROM placements WHERE job = 'big'")
        found["rollout"] = {"tasks": tasks, "hosts": used, "seconds": seconds}
        note("silencing a rack, and killing a broker")
        found |= faults(live, hosts, tasks)
    found["seconds"] = round(time.monotonic() - began)


def kernel_memory() -> int:
    return int(psutil.virtual_memory().slab)


def out_of_time(*_: object) -> None:
    raise SystemExit(f"the last step was not done {LONGEST_SECONDS}s after the start")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench live-hosts", description=__doc__)
    parser.add_argument(
        "--hosts",
        type=int,
        default=100_000,
        help="live ones, a tenth of the fleet",
    )
    parser.add_argument(
        "--heartbeat", type=float, default=INTERVAL, help="the interval, in seconds"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if options.hosts < 1000:
        raise BadInput("--hosts must be at least 1000")
    if not 1 <= options.heartbeat <= 15:
        raise BadInput("--heartbeat must be from 1 to 15")
    found: dict[str, Any] = {}
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(LONGEST_SECONDS)
    try:
        measure(options.hosts, options.heartbeat, found)
    except TimeoutError as error:
        raise SystemExit(f"the last step was {error}") from None
    finally:
        show(found, options.json)
