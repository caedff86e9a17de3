"""A throwaway dev stack for a benchmark, and the work that several of them give it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from opentwine.schemas.dev_folder import read_dev_env
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.units import GIB
from opentwine.store.broker.hosts import import_hosts
from opentwine.store.db import Database
from opentwine.workers.dev import control

ZONES = 12
HOSTS_PER_RACK = 40
SUBMITTERS = 8


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def seconds_until(done: Callable[[], object], every: float = 0.01, limit: float = 1800) -> float:
    began = time.monotonic()
    while not done():
        if time.monotonic() - began > limit:
            raise TimeoutError(f"not done after {limit:g}s")
        time.sleep(every)
    return time.monotonic() - began


def show(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=2))
        return
    for name, value in results.items():
        parts = value.items() if isinstance(value, dict) else [("", value)]
        print(f"{name}: " + ", ".join(f"{key} {each}".strip() for key, each in parts))


class Region:
    def __init__(self, folder: Path, database: Database, http: httpx.Client) -> None:
        self.folder, self.database, self.http = folder, database, http
        self.env = read_dev_env(folder)

    def get(self, path: str, **parameters: Any) -> Any:
        return self.http.get(f"/api/v1/{path}", params=parameters).raise_for_status().json()

    def post(self, path: str, body: Any) -> Any:
        return self.http.post(f"/api/v1/{path}", json=body).raise_for_status().json()

    def apply(self, spec: Mapping[str, Any]) -> Any:
        return self.post("jobs", {"spec": {"kind": "job", **spec}})

    def apply_all(self, specs: Sequence[Mapping[str, Any]], at_once: int = SUBMITTERS) -> None:
        with ThreadPoolExecutor(at_once) as submitters:
            list(submitters.map(self.apply, specs))

    def value(self, sql: str) -> Any:
        return self.database.run(lambda tx: tx.value(sql))

    def add_inventory(self, count: int) -> None:
        for first in range(0, count, 100_000):
            hosts = [inventory_host(n) for n in range(first, min(count, first + 100_000))]
            self.database.run(import_hosts, hosts, "benchmark")
        self.database.run(lambda tx: tx.execute("ANALYZE hosts"))

    def placed(self) -> int:
        """The number of one-core tasks whose placements are committed."""
        return int(self.value("SELECT sum(cpu_used) FROM entitlements")) // 1000

    def placement_rate(self, specs: Sequence[Mapping[str, Any]]) -> float:
        """Tasks a second, from the first submission to the last commit."""
        tasks, began = sum(spec["count"] for spec in specs), time.monotonic()
        wanted = self.placed() + tasks
        self.apply_all(specs)
        seconds_until(lambda: self.placed() >= wanted, every=0.05)
        return float(tasks / (time.monotonic() - began))

    def wait_until_idle(self) -> None:
        seconds_until(lambda: not self.value("SELECT count(*) FROM outbox"), every=0.2)

    def processes(self) -> dict[str, psutil.Process]:
        pids = control.ask(self.folder, "pids")
        return {name: psutil.Process(pid) for name, pid in pids.items() if pid}


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children()] if "postgres" in process.name() else [process]


def cpu_seconds(process: psutil.Process) -> float:
    total = 0.0
    for each in family(process):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def temporal_requests(region: Region) -> Counter[str]:
    """By method, as Temporal itself has counted them."""
    [address] = re.findall(r"Metrics: (\S+)", (region.folder / "logs/temporal.log").read_text())
    requests: Counter[str] = Counter()
    for metric in text_string_to_metric_families(httpx.get(address, trust_env=False).text):
        for sample in metric.samples if metric.name == "service_requests" else ():
            if sample.labels.items() >= {("service_name", "frontend"), ("namespace", "default")}:
                requests[sample.labels["operation"]] += int(sample.value)
    return requests


def inventory_host(number: int) -> HostFacts:
    zone = number % ZONES
    return HostFacts(
        name=f"node-{number}",
        kind="inventory",
        datacenter=f"zone-{zone}",
        power_domain=f"zone-{zone}-pd-{number // (ZONES * 20_000)}",
        rack=f"zone-{zone}-rack-{number // (ZONES * HOSTS_PER_RACK)}",
        cpu_milli=18_000,
        memory=64 * GIB,
    )


def spread_jobs(
    prefix: str, jobs: int, tasks: int, entitlements: Sequence[str] = ("default",)
) -> list[dict[str, Any]]:
    """With the default spread, over data centers, power domains and racks."""
    common = {"count": tasks, "command": ["true"], "resources": {"cpu": 1, "memory": "2Gi"}}
    return [
        {"name": f"{prefix}-{n}", "entitlement": entitlements[n % len(entitlements)], **common}
        for n in range(jobs)
    ]


@contextmanager
def dev_region(env: Mapping[str, str] | None = None, **options: int) -> Iterator[Region]:
    """`options` are those of `tw dev`."""
    outside = {k: v for k, v in os.environ.items() if k[:3] != "TW_" or k == "TW_TOOLS_DIR"}
    with tempfile.TemporaryDirectory(prefix="opentwine-bench-") as name:
        folder = Path(name)
        command = [sys.executable, "-P", "-m", "opentwine.cli", "dev", "--dir", name]
        command += [f"--{option}={value}" for option, value in options.items()]
        with subprocess.Popen(command, env={**outside, **(env or {})}, stdout=sys.stderr) as stack:
            try:
                seconds_until(lambda: (folder / "env").exists() or stack.poll() is not None, 0.1)
                settings = read_dev_env(folder)
                if not settings:
                    raise SystemExit("the dev stack did not start")
                headers = {"Authorization": f"Bearer {settings['TW_TOKEN']}"}
                with (
                    closing(Database(settings["TW_DATABASE_URL"])) as database,
                    httpx.Client(
                        base_url=settings["TW_URL"], headers=headers, timeout=120, trust_env=False
                    ) as http,
                ):
                    yield Region(folder, database, http)
            finally:
                stack.send_signal(signal.SIGINT)
