"""One campaign: set the region up, break it wave by wave, let it recover, and judge."""

import asyncio
import json
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from random import Random

import httpx
from temporalio.client import Client as Temporal

from campaign import faults, judge, watchers
from campaign.diary import Diary
from campaign.workload import MESH, MESH_COUNT, Workload, pool_of
from opentwine.schemas.errors import Refusal
from opentwine.sdk import Client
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
    "broken private networks",
    "leaked processes",
    "stuck workflows",
    "parts that died unprovoked",
    "harm from the outage",
)
_SETTINGS = {
    "TW_SUSPECT_AFTER": f"{faults.SUSPECT_AFTER}s",
    "TW_LOST_AFTER": f"{faults.LOST_AFTER}s",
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


def run_campaign(folder, *, count, seed, lull=5.0, outage=0.0, overspend=False, say=print):
    """Returns {"figures": {...}, "findings": {kind: [sentence]}, "doubtful": [sentence]}."""
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(_region(folder))
        campaign = Campaign(stack, cleanup, seed, overspend, say)
        campaign.deploy()
        campaign.break_things(faults.deal(Random(seed), count, HOSTS), lull)
        if campaign.recover():
            campaign.judge_writes()
            campaign.judge_network()
            if outage:
                campaign.sit_out(outage)
        campaign.judge_diary()
        campaign.clear_away()
        return {name: getattr(campaign, name) for name in ("figures", "findings", "doubtful")}


@contextmanager
def _region(folder):
    find_tool(ETCD)
    with ExitStack() as cleanup:
        network = cleanup.enter_context(closing(HostNetwork(HOSTS)))
        for host in HOSTS:
            disk = folder / "hosts" / host
            disk.mkdir(parents=True)
            options = "size=512m,mode=711"
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "campaign", disk], check=True)
            cleanup.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        stack = Stack(folder, network=network, env=_SETTINGS, **_SHAPE)
        for part in faults.CONTROL_PLANE:
            cleanup.callback(shutil.rmtree, folder / part, ignore_errors=True)
        cleanup.callback(stack.down)
        yield stack.up()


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
        self.api = cleanup.enter_context(
            Client(stack.env["TW_URL"], stack.env["TW_TOKEN"], timeout=10)
        )
        self.diary = Diary(stack.folder / "diary")
        self.workload = Workload(self.api, self.diary, HOSTS, Random(seed), overspend=overspend)
        self.saboteur = faults.Saboteur(stack, self.api, self.diary)
        self.web = watchers.WebLoad(stack, "web")
        self.etcd = watchers.EtcdClient(self.diary, "etcd")
        cleanup.callback(self.web.http.close)
        cleanup.callback(self.etcd.http.close)
        cleanup.enter_context(
            _repeating((lambda: watchers.note_deaths(self.diary), 0.1), (self.etcd.probe, 0.5))
        )
        self.figures = {}
        self.findings = {kind: [] for kind in KINDS}
        self.doubtful = []

    def deploy(self):
        self.workload.deploy()
        wait_until(self._unsettled, _PATIENCE, holds=lambda found: not found, ignoring=Refusal)
        self.web.discover()
        # One stop of each job comes before any fault, and when its start is beyond doubt.
        time.sleep(faults.SUSPECT_AFTER)
        for name in self.workload.promises:
            self.workload.roll_out(name)
        wait_until(
            lambda: {entry.job for entry in self.diary.entries() if entry.what == "term"},
            _PATIENCE,
            holds=lambda stopped: stopped >= self.workload.promises.keys(),
        )

    def break_things(self, waves, lull):
        began, inflicted = time.monotonic(), Counter()
        clients = [(self.web.discover, 0.5), (self.web.request, 0.05), (self.etcd.write, 0.05)]
        with (
            _repeating(*clients, (self.workload.keep_changing, 1.5)),
            ThreadPoolExecutor(faults.WAVE) as threads,
        ):
            for wave in waves:
                inflicted.update(fault.kind for fault in wave)
                named = ", ".join(f"{fault.kind} {fault.target}" for fault in wave)
                self.say(f"{time.time():.0f} [{inflicted.total()}] {named}")
                list(threads.map(self.saboteur.inflict, wave))
                time.sleep(lull)
                self._revive()
        self.figures |= {
            "faults": inflicted.total(),
            "faults by kind": dict(sorted(inflicted.items())),
            "seconds of faults": round(time.monotonic() - began),
            "fences": self.saboteur.fences,
            "web requests": dict(self.web.outcomes),
        }

    def _revive(self):
        for name, pid in self.stack.pids().items():
            if pid is None:
                self.findings["parts that died unprovoked"].append(name)
                self.stack.start(name)

    def _unsettled(self):
        waiting = [
            f"job {job.name} is {job.state}: {job.waiting}"
            for job in self.api.jobs.list()
            if job.name in self.workload.releases and not (job.settled and job.state == "running")
        ]
        if not self.workload.follow_maintenance():
            waiting += [f"{m.name}: {m.reason}" for m in self.api.maintenances.list(open_only=True)]
        return waiting + self.workload.moving() + self.workload.unfinished()

    def _await_none(self, kind, look):
        """Whatever is still there when patience ends is a finding."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                found = look()
            except (Refusal, httpx.HTTPError, AssertionError) as error:
                found = [f"cannot tell: {error}"]
            if not found or time.monotonic() > deadline:
                self.findings[kind] += found
                return not found
            time.sleep(0.5)

    def recover(self):
        began = time.monotonic()
        wait_until(lambda: self.workload.wind_down() or True, ignoring=Refusal)
        recovered = self._await_none("stuck workflows", self._unsettled)
        kinds = Counter(event.kind for event in self.api.events.list())
        counted = ("rollout.succeeded", "host.lost", "loan.began", "loan.ended")
        self.figures |= {
            "seconds to settle": round(time.monotonic() - began),
            **self.workload.done,
            # These show that there was work to disturb. They judge nothing.
            "events": {kind: kinds[kind] for kind in counted},
        }
        return recovered

    def judge_writes(self):
        self._await_none("lost writes", self.etcd.lost_writes)
        self.figures["etcd writes"] = {
            "acknowledged": len(self.etcd.acknowledged),
            "refused": self.etcd.refused,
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
            "lost volumes": judge.told(entries, "lost", "without all that it had written"),
            "hosts with two owners": judge.hosts_with_two_owners(entries, pool_of),
        }
        self.figures |= {
            "planned stops": stops,
            "task starts": sum(entry.what == "start" for entry in entries),
            "reloads": sum(entry.what == "loaded" for entry in entries)
            - sum((entry.what, entry.job) == ("start", "web") for entry in entries),
            "batch tasks finished": sum(entry.what == "done" for entry in entries),
        }

    def _approvals(self):
        """No deadline concerns the judged jobs, so a stop that was forced counts as unapproved."""
        return [
            judge.Approval(event.at.timestamp(), event.job, index, kind, event.data["cause"])
            for event in self.api.events.list(kind="operations.approved")
            if (kind := event.data["kind"]) in ("restart", "move", "stop")
            for index in event.data["tasks"]
        ]

    def clear_away(self):
        """With every job deleted, nothing may run: no process on a host, and no workflow."""
        for job in self.api.jobs.list():
            self.api.jobs.delete(job.name, volumes=True)
        hosts = self.stack.folder / "hosts"
        self._await_none("leaked processes", lambda: watchers.task_processes(hosts))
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
