"""One campaign: set the region up, break it, let it recover, and judge."""

import asyncio
import json
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import pairwise, takewhile
from math import inf
from pathlib import Path
from random import Random

import httpx
import psycopg
from temporalio.client import Client as Temporal

from campaign import faults, judge, watchers, writers
from campaign.diary import Diary
from campaign.workload import MESH, MESH_COUNT, Workload, pool_of
from opentwine.schemas.errors import Refusal
from opentwine.sdk import Client
from opentwine.workers.dev.state import State
from opentwine.workers.dev.tools import ETCD, find_tool
from support.network import HostNetwork
from support.stack import Stack
from support.waiting import wait_until

HOSTS = [f"host-{number}" for number in range(1, 7)]
KINDS = (
    "stops beyond the budget",
    "duplicate slots",
    "hosts with two owners",
    "lost writes",
    "lost volumes",
    "volumes in use twice",
    "broken private networks",
    "leaked processes",
    "leaked volumes",
    "stuck workflows",
    "parts that died unprovoked",
    "harm from the outage",
)
_SETTINGS = {
    "TW_SUSPECT_AFTER": f"{faults.SUSPECT_AFTER}s",
    "TW_LOST_AFTER": f"{faults.LOST_AFTER}s",
    # Otherwise each restart may compile the source again.
    "PYTHONDONTWRITEBYTECODE": "",
    "TW_KEEP_OLD_VOLUMES_FOR": "5s",
    "TW_AUTOSCALE_INTERVAL": "1h",
}
_SHAPE = {
    "hosts": len(HOSTS),
    "servers": 2,
    "brokers": 2,
    "shards": len(faults.SHARDS),
    "separate_stores": True,
}
_PATIENCE = 180
# These show that there was work to disturb. They judge nothing.
_COUNTED_EVENTS = (
    *("rollout.succeeded", "host.lost", "loan.began", "loan.ended"),
    *("volume.moved", "volume.move_failed", "volume.restored", "volume.restore_failed"),
    *("backup.succeeded", "backup.failed"),
)


def run_campaign(
    folder,
    *,
    count,
    seed,
    pace=1.0,
    minutes=inf,
    outage=0.0,
    overspend=False,
    long_histories=False,
    say=print,
):
    """Returns {"figures": {...}, "findings": {kind: [sentence]}, "doubtful": [sentence]}."""
    # With a low limit, workflows often continue as new while a fault is in force.
    settings = _SETTINGS | ({} if long_histories else {"TW_HISTORY_LIMIT": "60"})
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(_region(folder, settings))
        campaign = Campaign(stack, cleanup, seed, overspend, say)
        campaign.deploy()
        end = time.monotonic() + 60 * minutes
        dealt = takewhile(lambda _: time.monotonic() < end, faults.deal(Random(seed), HOSTS))
        campaign.break_things(dealt, count, pace)
        recovered = campaign.recover()
        campaign.judge_writes()
        if recovered:
            campaign.judge_network()
            if outage:
                campaign.sit_out(outage)
        campaign.judge_diary()
        campaign.clear_away()
        return {name: getattr(campaign, name) for name in ("figures", "findings", "doubtful")}


@contextmanager
def _region(folder, settings):
    find_tool(ETCD)
    with ExitStack() as cleanup:
        network = cleanup.enter_context(closing(HostNetwork(HOSTS)))
        # The stores are in memory too, which lets them recover sooner.
        for store in faults.STORES:
            cleanup.enter_context(_in_memory(folder / store, "2g"))
        for host in HOSTS:
            disk = cleanup.enter_context(_in_memory(folder / "hosts" / host, "512m"))
            cleanup.callback(_copy_task_logs, disk, folder / "task-logs" / host)
            cleanup.callback(_remove_sockets, network.address_of(host))
        stack = Stack(folder, network=network, env=settings, **_SHAPE)
        cleanup.callback(stack.down)
        yield stack.up()


@contextmanager
def _in_memory(folder, size):
    folder.mkdir(parents=True)
    options = f"size={size},mode=711"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "campaign", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def _copy_task_logs(disk, target):
    with suppress(OSError):
        shutil.copytree(disk / "logs", target)


def _remove_sockets(address):
    """examples/postgres.yaml keeps them outside the host's folder."""
    for folder in Path("/tmp").glob(f"postgres-{address}-*"):
        shutil.rmtree(folder)


@contextmanager
def _repeating(*chores):
    """Runs each (step, pause) on a thread of its own. A step's failure fails the campaign."""
    over = threading.Event()

    def repeat(step, pause):
        while not over.wait(pause):
            step()

    with ThreadPoolExecutor(len(chores)) as threads:
        running = [threads.submit(repeat, *chore) for chore in chores]
        try:
            yield
        finally:
            over.set()
    for each in running:
        each.result()


class Campaign:
    def __init__(self, stack, cleanup, seed, overspend, say):
        self.stack, self.say = stack, say
        second = f"http://{stack.network.address}:{State.load(stack.folder).ports['server-2']}"
        self.api = cleanup.enter_context(
            Client(f"{stack.env['TW_URL']},{second}", stack.env["TW_TOKEN"], timeout=10)
        )
        self.diary = Diary(stack.folder / "diary")
        self.workload = Workload(self.api, self.diary, HOSTS, Random(seed), overspend=overspend)
        self.saboteur = faults.Saboteur(stack, self.api, self.diary, say)
        self.web = watchers.WebLoad(stack, "web")
        cleanup.callback(self.web.http.close)
        self.writers = [
            cleanup.enter_context(closing(kind(self.diary, job)))
            for job, kind in (("etcd", writers.EtcdWriter), ("postgres", writers.PostgresWriter))
        ]
        # Each task has a probe of its own, so that one that hangs hides no other's sickness.
        probes = [
            (partial(watchers.note_sickness, self.diary, self.web.http, job, index, path), pause)
            for job, path, pause in (("etcd", "/health", 0.5), ("postgres", "/readiness", 1))
            for index in range(self.workload.promises[job].count)
        ]
        cleanup.enter_context(_repeating((partial(watchers.note_deaths, self.diary), 0.1), *probes))
        self.figures = {}
        self.findings = {kind: [] for kind in KINDS}
        self.doubtful = []

    def deploy(self):
        self.say(f"{time.time():.0f} the region is up")
        self.workload.deploy()
        wait_until(
            self._unsettled, _PATIENCE, holds=lambda found: not found, ignoring=Refusal, interval=1
        )
        self.web.discover()
        # These stops come before any fault, and when the tasks' starts are beyond doubt.
        time.sleep(faults.SUSPECT_AFTER)
        first = self.workload.promises.keys() & {"web", "spendthrift"}
        for name in first:
            self.workload.roll_out(name)
        wait_until(
            lambda: {entry.job for entry in self.diary.entries() if entry.what == "term"},
            _PATIENCE,
            holds=first.issubset,
        )

    def break_things(self, dealt, count, pace):
        began = time.time()
        clients = [(self.web.discover, 2), (self.web.request, 0.2)]
        clients += [(writer.write, 0.2) for writer in self.writers]
        with _repeating(*clients, (self.workload.keep_changing, 2)):
            self.saboteur.inflict(dealt, count, pace)
        inflicted = Counter(span.kind for span in self.saboteur.spans)
        self.findings["parts that died unprovoked"] += self.saboteur.died_unprovoked
        self.figures |= {
            "faults": inflicted.total(),
            "faults by kind": dict(sorted(inflicted.items())),
            "seconds of faults": round(time.time() - began),
            "fences": self.saboteur.fences,
            "web requests": dict(self.web.outcomes),
        }

    def _unsettled(self):
        waiting = [
            f"job {job.name} is {job.state}: {job.waiting}"
            for job in self.api.jobs.list()
            if job.name in self.workload.releases and not (job.settled and job.state == "running")
        ]
        if not self.workload.follow_maintenance():
            waiting += [f"{m.name}: {m.reason}" for m in self.api.maintenances.list(open_only=True)]
        waiting += self.workload.volumes.unfinished()
        return waiting + self.workload.moving() + self.workload.unfinished()

    def _await_none(self, kind, look):
        """Whatever is still there when patience ends is a finding."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                found = look()
            except (Refusal, httpx.HTTPError, psycopg.Error, AssertionError) as error:
                found = [f"cannot tell: {error}"]
            if not found or time.monotonic() > deadline:
                self.findings[kind] += found
                return not found
            time.sleep(2)

    def recover(self):
        self.say(f"{time.time():.0f} the faults are over")
        began = time.monotonic()
        wait_until(lambda: self.workload.wind_down() or True, ignoring=Refusal)
        recovered = self._await_none("stuck workflows", self._unsettled)
        events = list(self.api.events.list())
        lines = [
            f"{each.at.timestamp():.2f} {each.kind} {each.job} {each.message}" for each in events
        ]
        (self.stack.folder / "events").write_text("\n".join(sorted(lines)) + "\n")
        kinds = Counter(event.kind for event in events)
        self.figures |= {
            "seconds to settle": round(time.monotonic() - began),
            **self.workload.done,
            "events": {kind: kinds[kind] for kind in _COUNTED_EVENTS},
        }
        return recovered

    def judge_writes(self):
        for writer in self.writers:
            self._await_none("lost writes", writer.lost_writes)
            self.figures[f"{writer.job} writes"] = {
                "acknowledged": len(writer.acknowledged),
                "refused": writer.refused,
            }

    def judge_network(self):
        self._await_none(
            "broken private networks",
            lambda: watchers.unreachable_peers(self.stack, MESH, MESH_COUNT),
        )

    def sit_out(self, seconds):
        """The whole control plane is down. Tasks serve, one crashes, and then nothing moves."""
        self.say(f"{time.time():.0f} the control plane is down for {seconds:g}s")
        harm, began = self.findings["harm from the outage"], time.time()
        self.web.discover()
        self.web.outcomes.clear()
        for name in faults.CONTROL_PLANE:
            self.stack.crash(name)
        victim = self.diary.living("web")[0]
        watchers.process_of(victim).kill()
        with _repeating((self.web.request, 0.05)):
            time.sleep(seconds)
        if self.web.outcomes["failed"] or not self.web.outcomes["served"]:
            harm.append(f"web requests: {dict(self.web.outcomes)}")
        harm += self.workload.unfinished()
        for name in faults.CONTROL_PLANE:
            self.stack.start(name)
        time.sleep(2 * faults.LOST_AFTER)
        moved = [
            (entry.what, entry.job, entry.index, entry.host)
            for entry in self.diary.entries()
            if entry.at > began and entry.what in ("start", "term") and entry.job != "batch"
        ]
        if moved != [("start", "web", victim.index, victim.host)]:
            harm.append(f"besides the one restart: {moved}")
        harm += [
            event.message
            for event in self.api.events.list()
            if event.kind == "host.lost" and event.at.timestamp() > began
        ]
        self.figures["seconds of outage"] = round(seconds)

    def judge_diary(self):
        entries, stops = self.diary.entries(), {}
        approvals, silences = self._approvals(), self.saboteur.silences()
        for job, promise in self.workload.promises.items():
            verdict = judge.judge_budget(
                entries, approvals, job, promise, doubt=faults.SUSPECT_AFTER, silences=silences
            )
            self.findings["stops beyond the budget"] += verdict.findings
            self.doubtful += verdict.doubtful
            stops[job] = {
                "within the budget": verdict.within,
                "free": verdict.free,
                "doubtful": len(verdict.doubtful),
            }
        self.findings |= {
            "duplicate slots": judge.told(entries, "duplicate", "while its slot was held"),
            "lost volumes": judge.lost_volumes(entries, self.workload.volumes.restores),
            "volumes in use twice": judge.told(entries, "shared", "while its volume was in use"),
            "hosts with two owners": judge.hosts_with_two_owners(entries, pool_of),
        }
        self.figures |= {
            "planned stops": stops,
            **self._progress(approvals),
            "restores that tasks saw": sum(entry.what == "lost" for entry in entries)
            - len(self.findings["lost volumes"]),
            "task starts": sum(entry.what == "start" for entry in entries),
            "reloads": sum(entry.what == "loaded" for entry in entries)
            - sum((entry.what, entry.job) == ("start", "web") for entry in entries),
            "batch tasks finished": sum(entry.what == "done" for entry in entries),
        }

    def _progress(self, approvals):
        """Shows whether the work went on among the faults."""
        spans = self.saboteur.spans
        first, last = min(span.began for span in spans), max(span.undone for span in spans)
        times = sorted(
            each.at
            for each in approvals
            if each.job in self.workload.promises and first < each.at < last
        )
        amid = sum(any(span.in_force < at < span.until for span in spans) for at in times)
        return {
            "stops approved": {"with a fault in force": amid, "between faults": len(times) - amid},
            "most seconds without an approval": round(
                max(later - earlier for earlier, later in pairwise([first, *times, last]))
            ),
        }

    def _approvals(self):
        """No deadline concerns the judged jobs, so a stop that was forced counts as unapproved."""
        events = self.api.events.list(kind="operations.approved")
        return [
            judge.Approval(at, job, index, data["kind"], data["cause"], at - data["decided_at"])
            for at, job, data in ((each.at.timestamp(), each.job, each.data) for each in events)
            if data["kind"] in ("restart", "move", "stop")
            for index in data["tasks"]
        ]

    def clear_away(self):
        """With every job deleted, nothing may be left: no process, no volume and no workflow."""
        self.say(f"{time.time():.0f} deleting every job")
        for job in self.api.jobs.list():
            self.api.jobs.delete(job.name, volumes=True)
        hosts = self.stack.folder / "hosts"
        self._await_none("leaked processes", lambda: watchers.task_processes(hosts))
        self._await_none("leaked volumes", lambda: list(map(str, hosts.glob("*/volumes/*"))))
        self.api.entitlements.apply({"name": "shop"})
        self._await_none("stuck workflows", lambda: asyncio.run(self._open_workflows()))

    async def _open_workflows(self):
        env, found = self.stack.env, []
        own = [each["server"] for each in json.loads(env["TW_SHARD_TEMPORALS"]).values()]
        for server in (env["TW_TEMPORAL_SERVER"], *own):
            temporal = await Temporal.connect(server, namespace=env["TW_TEMPORAL_NAMESPACE"])
            async for each in temporal.list_workflows("ExecutionStatus = 'Running'"):
                found.append(f"{each.workflow_type} {each.id} is still running")
        return found
