"""Real etcd and ZooKeeper under writes: rollouts, a maintenance and a host lost permanently.

Starts a dev stack and the jobs in examples/. Counts elections under each service's controller and
without one, when tasks go by index and hosts by name. Fails if a quorum or an acknowledged write is
lost.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from opentwine.formats.documents import read_documents
from opentwine.sdk import Client
from opentwine.workers.dev import control
from opentwine.workers.dev.tools import ETCD, find_tool

from .quorum_services import FAULTS, Etcd, Service, ZooKeeper
from .region import dev_region

Value = TypeVar("Value")

SERVICES = {"etcd": Etcd, "zookeeper": ZooKeeper}
_EXAMPLES = Path(__file__).parents[1] / "examples"
_PATIENCE = 600
_QUICK_JVM = "-Xmx128m -XX:+UseSerialGC -XX:TieredStopAtLevel=1"


def until(what: str, look: Callable[[], Value], why: Callable[[], object] = str) -> Value:
    give_up = time.monotonic() + _PATIENCE
    while time.monotonic() < give_up:
        with suppress(*FAULTS):
            if found := look():
                return found
        time.sleep(0.25)
    raise TimeoutError(f"waited {_PATIENCE}s for {what}: {why()}")


class Trial:
    def __init__(self, client: Client, folder: Path, names: Sequence[str], members: int) -> None:
        self.client, self.folder, self.members = client, folder, members
        self.services = [SERVICES[name](client) for name in names]
        self.results: dict[str, dict[str, list[Any]]] = {name: {} for name in names}
        self._releases = 0

    def release(self, *, controlled: bool) -> None:
        self._releases += 1
        for service in self.services:
            path = _EXAMPLES / f"{service.name}.yaml"
            spec = read_documents(path.read_bytes(), path.name)[0].document()
            spec["count"] = self.members
            spec["env"] |= {"RELEASE": str(self._releases), "JVMFLAGS": _QUICK_JVM}
            self.client.jobs.apply(spec if controlled else spec | {"controller": None})

    def maintain(self, name: str) -> None:
        maintenances = self.client.maintenances
        hosts = [host.name for host in self.client.hosts.list()]
        maintenances.apply({"name": name, "hosts": hosts, "run": "noop", "max_parallel": 2})
        status = partial(maintenances.status, name)
        until("the maintenance", lambda: status().state == "done", status)

    def lose_a_host(self) -> None:
        """Loses a host that runs a member of every service."""
        shared = set.intersection(*map(self._hosts_of, self.services))
        control.ask(self.folder, "crash", name=min(shared), power_off=True)
        until(
            "the replacements",
            lambda: not any(min(shared) in self._hosts_of(each) for each in self.services),
            lambda: [self.client.jobs.summary(each.name).waiting for each in self.services],
        )

    def _hosts_of(self, service: Service) -> set[str]:
        return {task.host or "" for task in self.client.jobs.status(service.name).tasks}

    def settle(self) -> None:
        for service in self.services:
            summary = partial(self.client.jobs.summary, service.name)
            until(f"job {service.name}", partial(self._is_whole, service), summary)

    def _is_whole(self, service: Service) -> bool:
        job, members = self.client.jobs.summary(service.name), service.find_members()
        if job.rollout and job.rollout.state not in ("running", "succeeded"):
            raise RuntimeError(f"the rollout of {service.name} failed: {job.rollout.reason}")
        wanted = {address for address, _ in members}
        is_up = job.settled and job.healthy == self.members
        return is_up and all(service.members(member) == wanted for member in members)

    def _term(self, service: Service) -> int:
        # An election shows on every member only after the next write.
        asked = time.monotonic()
        until(f"a write to {service.name}", lambda: service.last_write > asked)
        return until("the term", lambda: max(map(service.term, service.addresses)))

    def measure(self, phase: str, act: Callable[[], None]) -> None:
        began, terms = time.monotonic(), [self._term(service) for service in self.services]
        for service in self.services:
            service.start_counting()
        act()
        self.settle()
        for service, term in zip(self.services, terms, strict=True):
            changes, written = self._term(service) - term, set(service.acknowledged)
            stored = [until("the keys", partial(service.keys, one)) for one in service.addresses]
            result = {
                "leader_changes": changes,
                "fewest_members_up": service.fewest_up,
                "longest_write_pause": round(service.longest_pause, 1),
                "writes_so_far": len(written),
                "writes_lost": len(written - set.intersection(*stored)),
                "seconds": round(time.monotonic() - began),
            }
            self.results[service.name].setdefault(phase, []).append(result)
            print(service.name, phase, result, file=sys.stderr)

    def run(self, rollouts: int, index_order: int) -> None:
        self.release(controlled=True)
        self.settle()
        with ExitStack() as writers:
            for service in self.services:
                writers.enter_context(service)
            for _ in range(index_order):
                self.measure("index_order", partial(self.release, controlled=False))
            if index_order:
                self.measure("host_order", partial(self.maintain, "plain"))
            for _ in range(rollouts):
                self.measure("rollout", partial(self.release, controlled=True))
            self.measure("maintenance", partial(self.maintain, "patch"))
            self.measure("host_lost", self.lose_a_host)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench leader_changes", description=__doc__)
    parser.add_argument("--service", choices=list(SERVICES), action="append", help="default: both")
    parser.add_argument("--members", type=int, choices=(3, 5, 7), default=5)
    parser.add_argument("--rollouts", type=int, default=3, help="under the controller")
    parser.add_argument(
        "--index-order", type=int, default=3, help="rollouts without it, and if any, a maintenance"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if options.rollouts < 1 or options.index_order < 0:
        parser.error("it takes at least one rollout, and no negative number of them")

    names = list(dict.fromkeys(options.service or SERVICES))
    path = f"{find_tool(ETCD).parent}{os.pathsep}{os.environ['PATH']}"
    with (
        dev_region({"PATH": path, "TW_LOST_AFTER": "6s"}, hosts=options.members + 1) as region,
        Client(region.env["TW_URL"], region.env["TW_TOKEN"]) as client,
    ):
        trial = Trial(client, region.folder, names, options.members)
        trial.run(options.rollouts, options.index_order)
    print(json.dumps(trial.results, indent=None if options.json else 2))
    runs = [run for phases in trial.results.values() for each in phases.values() for run in each]
    return any(r["writes_lost"] or r["fewest_members_up"] * 2 <= options.members for r in runs)


if __name__ == "__main__":
    sys.exit(main())
