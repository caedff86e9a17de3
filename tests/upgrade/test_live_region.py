"""A region that runs release 0.1.0 is upgraded in the middle of its work, as the manual says."""

import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from opentwine.host.power import kill_tasks
from opentwine.sdk import Client
from opentwine.workers.dev.processes import is_alive
from support.stack import TW
from support.waiting import wait_until
from upgrade.scenes import ABSENT_CONTROLLER, QUIET, job

RELEASE_COMMIT = "e8e33f7"
HOSTS = [f"host-{number}" for number in range(1, 5)]


class Region:
    """A dev stack of the old release, whose parts can be replaced by today's."""

    def __init__(self, new_stack, folder, cleanup):
        repository = Path(__file__).parents[2]
        archive = subprocess.check_output(["git", "-C", repository, "archive", RELEASE_COMMIT])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        self._old = {"PYTHONPATH": str(folder / "src")}
        self._starts, self._cleanup = folder / "starts", cleanup
        self.stack = new_stack(hosts=len(HOSTS), env=QUIET | self._old)
        self.api = cleanup.enter_context(
            Client(self.stack.env["TW_URL"], self.stack.env["TW_TOKEN"])
        )

    def old_tw(self, *arguments, **options):
        return self.stack.tw(*arguments, env=self._old, **options)

    def apply(self, *documents):
        self.old_tw("apply", "--detach", "-", input="\n---\n".join(map(json.dumps, documents)))

    def job(self, name, **fields):
        command = ["sh", "-c", f"echo {name} $$ >>{self._starts}; exec sleep 3600"]
        return job(name, kind="job", command=command, **fields)

    def starts(self):
        """The job and pid of every task that has ever started."""
        lines = self._starts.read_text().splitlines() if self._starts.exists() else []
        return [(name, int(pid)) for name, pid in map(str.split, lines)]

    def running(self):
        return [each for each in self.starts() if _runs(each[1])]

    def hosts(self):
        return map(self.api.hosts.status, HOSTS)

    def wait_for(self, path, **wanted):
        wait_until(lambda: self.stack.get(path), 180, holds=lambda it: wanted.items() <= it.items())

    def stop(self, part):
        """Returns what starts the part again, with the same settings and today's code."""
        process = psutil.Process(self.stack.pids()[part])
        command, env = process.cmdline(), process.environ()
        assert env.pop("PYTHONPATH") == self._old["PYTHONPATH"]
        self.stack.crash(part)

        def start():
            if part in HOSTS:
                self._cleanup.callback(kill_tasks, self.stack.folder / "hosts" / part)
            with (self.stack.folder / f"logs/new-{part}.log").open("w") as log:
                started = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            self._cleanup.enter_context(started)
            self._cleanup.callback(started.kill)

        return start


def _runs(pid):
    return psutil.pid_exists(pid) and is_alive(psutil.Process(pid))


@pytest.fixture
def region(new_stack, tmp_path):
    with ExitStack() as cleanup:
        yield Region(new_stack, tmp_path, cleanup)


def begin_work(region):
    """A rollout waits at its canary, a drain for a controller, and a lent host for its recall."""
    web = region.job("web", entitlement="shop", count=3, placement={"max_per_host": 1})
    region.apply(
        {"kind": "entitlement", "name": "shop", "lend": {}},
        {"kind": "entitlement", "name": "research", "opportunistic": True},
        region.job("held", controller=ABSENT_CONTROLLER),
        web,
    )
    region.wait_for("jobs/web", settled=True)
    region.wait_for("jobs/held", settled=True)
    host = region.stack.get("jobs/held")["tasks"][0]["host"]
    region.apply(
        web | {"count": 2, "env": {"RELEASE": "2"}, "update": {"canary": 1, "min_healthy": "0s"}},
        region.job("fit", entitlement="research", type="batch"),
        {"kind": "maintenance", "name": "patch", "hosts": [host], "run": "noop"},
    )
    region.wait_for("jobs/web", state="canary")
    wait_until(lambda: [name for name, _ in region.running()].count("fit"), 180)
    wait_until(lambda: region.stack.get("jobs/held")["operations"])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_task_restarts_and_the_work_in_flight_finishes(region):
    stack, api = region.stack, region.api
    begin_work(region)
    starts, running = region.starts(), region.running()
    assert sorted(name for name, _ in running) == ["fit", "held", "web", "web"]

    parts = [region.stop("scheduler"), region.stop("server")]
    subprocess.run([TW, "migrate"], env=stack.client_environment(), check=True)
    upgraded_at = time.time()
    for start in parts:
        start()
    wait_until(lambda: stack.get("jobs"), 180, ignoring=httpx.TransportError)
    # The old agents report to the new server, and start a task for the new scheduler.
    wait_until(lambda: all(each.seen_at.timestamp() > upgraded_at for each in region.hosts()))
    region.apply(region.job("new", entitlement="shop"))
    region.wait_for("jobs/new", settled=True)
    assert region.starts()[:-1] == starts and region.running()[:-1] == running
    assert api.jobs.summary("web").state == "canary"
    assert api.maintenances.status("patch").state == "running"
    assert [loan.ended_at for loan in api.entitlements.loans("shop")] == [None]

    # Each piece of work then stops and starts just the tasks that it still had to.
    region.old_tw("job", "promote", "web")
    region.wait_for("jobs/web", settled=True, state="running")
    api.jobs.approve("held")
    region.wait_for("maintenances/patch", state="done")
    api.entitlements.recall("shop", deadline="60s", keep_for="10m")
    wait_until(lambda: all(loan.ended_at for loan in api.entitlements.loans("shop")), 180)
    api.jobs.delete("fit")
    later = [name for name, _ in region.starts()[len(starts) :] if name != "fit"]
    assert later == ["new", "web", "held"]
    wait_until(lambda: "fit" not in dict(region.running()))

    starts, running = region.starts(), region.running()
    assert not any(each.features for each in region.hosts()), "only today's agents have features"
    for start in [region.stop(host) for host in HOSTS]:
        start()
    wait_until(lambda: all(each.features for each in region.hosts()), 180)
    api.jobs.restart("new")
    wait_until(lambda: len(region.starts()) > len(starts))
    region.wait_for("jobs/new", settled=True)
    assert region.starts()[:-1] == starts
    assert region.running()[:-1] == [each for each in running if each[0] != "new"]
    assert not list(api.events.list(kind="host.lost"))
