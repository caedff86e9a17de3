"""The control plane is down, Temporal is wiped, the database goes back in time."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import httpx
import psutil
import psycopg
import pytest

from opentwine.schemas.errors import Conflict, NotFound, Refusal
from opentwine.sdk import Client
from opentwine.workers.dev.tools import POSTGRES, find_tool
from support.waiting import holds_for, wait_until

LOST_AFTER = 4
SETTINGS = {
    "TW_HEARTBEAT_INTERVAL": "0.5s",
    "TW_SUSPECT_AFTER": "3s",
    "TW_LOST_AFTER": f"{LOST_AFTER}s",
    # The brake would hide hosts that are wrongly taken for lost.
    "TW_BRAKE_SHARE": "1",
}


class Region:
    """A stack whose tasks write down their own starts, so that tests need not ask the product."""

    def __init__(self, stack):
        self.stack = stack
        self.api = Client(stack.env["TW_URL"], stack.env["TW_TOKEN"])
        self._starts = stack.folder / "starts"
        self._starts.touch()

    def job(self, name, release, *, run="sleep 3600", **fields):
        script = f'echo {name} ${{task.index}} {release} $$ >> "$STARTS"; exec {run}'
        return {
            "name": name,
            "command": ["sh", "-c", script],
            "env": {"STARTS": str(self._starts)} | fields.pop("env", {}),
            "ports": {"http": "auto"},
            "update": {"max_unavailable": 1, "min_healthy": "0s"} | fields.pop("update", {}),
            **fields,
        }

    def deploy(self, name, release, **fields):
        self.api.jobs.apply(self.job(name, release, **fields))
        self.settle(name)

    def settle(self, name):
        wait_until(
            lambda: self.stack.get(f"jobs/{name}/summary"),
            holds=lambda job: job["settled"] and job["state"] == "running",
        )

    def starts(self, *jobs):
        lines = map(str.split, self._starts.read_text().splitlines())
        return [(j, int(i), int(r), int(pid)) for j, i, r, pid in lines if j in jobs]

    def running(self, *jobs):
        return sorted(start for start in self.starts(*jobs) if is_alive(start[3]))

    def releases(self, job):
        return [release for _, _, release, _ in self.running(job)]

    def remove(self, *jobs):
        for job in jobs:
            self.api.jobs.delete(job, volumes=True)
        wait_until(lambda: not {job["name"] for job in self.stack.get("jobs")} & set(jobs))

    @contextmanager
    def down(self, *names):
        for name in names:
            self.stack.crash(name)
        yield
        for name in reversed(names):
            self.stack.start(name)

    def postgres_tool(self, name, *arguments):
        tool = find_tool(POSTGRES).resolve().with_name(name)
        subprocess.run([tool, *arguments], check=True, timeout=120)

    def back_up(self):
        dump = self.stack.folder / "backup.dump"
        url = self.stack.env["TW_DATABASE_URL"]
        self.postgres_tool("pg_dump", "--format=custom", f"--file={dump}", url)
        return dump

    def administer(self, *statements):
        with psycopg.connect(
            self.stack.env["TW_DATABASE_URL"], dbname="postgres", autocommit=True
        ) as connection:
            for statement in statements:
                connection.execute(statement)

    def restore(self, dump):
        """As docs/backup.md says. The scheduler is back first, and has heard from no host."""
        with self.down("server", "scheduler"):
            self.administer("DROP DATABASE opentwine WITH (FORCE)", "CREATE DATABASE opentwine")
            url = f"--dbname={self.stack.env['TW_DATABASE_URL']}"
            self.postgres_tool("pg_restore", "--single-transaction", "--no-owner", url, dump)

    def strays(self):
        found = self.stack.get("strays")
        assert all(stray["entitlement"] for stray in found), "some are not described yet"
        return [(stray["job"], stray["index"]) for stray in found]

    def concerns(self):
        return self.stack.get("recovery")["concerns"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def region(new_module_stack):
    region = Region(new_module_stack(hosts=3, env=SETTINGS))
    with region.api:
        yield region


def test_tasks_outlive_the_control_plane_and_nothing_moves_when_it_returns(region):
    serve = "python3 -m http.server --bind ${host.address} ${ports.http}"
    region.deploy("site", 1, count=3, run=serve, health={"http": "/", "interval": "0.5s"})
    tasks = region.stack.get("jobs/site")["tasks"]
    last_event = max(event["id"] for event in region.stack.get("events"))

    with httpx.Client(trust_env=False, timeout=30) as http:

        def all_serve():
            return all(http.get(f"http://{t['address']}:{t['ports']['http']}/") for t in tasks)

        with region.down("scheduler", "server", "temporal", "postgres"):
            os.kill(tasks[0]["pid"], signal.SIGKILL)
            wait_until(lambda: len(region.starts("site")) == 4)
            wait_until(all_serve, ignoring=httpx.TransportError)
            holds_for(all_serve, 3 * LOST_AFTER, interval=0.5)
    running = region.running("site")

    wait_until(lambda: region.stack.get("jobs/site")["tasks"][0]["restarts"] == 1)
    holds_for(lambda: region.running("site") == running, LOST_AFTER + 1)
    after = region.stack.get("jobs/site")["tasks"]
    assert [task["host"] for task in after] == [task["host"] for task in tasks]
    kinds = {e["kind"] for e in region.stack.get("events") if e["id"] > last_event}
    assert not kinds & {"host.lost", "operations.approved", "recovery.began"}
    region.remove("site")


def begin_held_rollout(region, name):
    """Three tasks, of which one has the new release and the others wait for it to be opened."""
    gate = region.stack.folder / f"{name}.open"
    health = {"command": ["test", "-e", str(gate)], "interval": "0.2s"}
    region.deploy(name, 1, count=3)
    region.api.jobs.apply(region.job(name, 2, count=3, health=health, update={"auto_revert": True}))
    wait_until(lambda: sorted(region.releases(name)) == [1, 1, 2])
    return gate


def assert_rolled_out_once(region, name):
    region.settle(name)
    assert region.stack.get(f"jobs/{name}")["rollout"]["state"] == "succeeded"
    assert region.releases(name) == [2, 2, 2]
    assert len(region.starts(name)) == 6


def test_a_rollout_resumes_after_temporals_data_is_wiped(region):
    gate = begin_held_rollout(region, "wiped")
    with region.down("temporal"):
        shutil.rmtree(region.stack.folder / "temporal")
    gate.touch()
    assert_rolled_out_once(region, "wiped")
    region.remove("wiped")


@pytest.mark.parametrize("outcome", ["goes-on", "reverts"])
async def test_a_rollout_resumes_after_its_workflows_are_terminated_by_hand(region, outcome):
    gate = begin_held_rollout(region, outcome)
    temporal = await region.stack.temporal_client(direct=True)
    rollout = region.stack.get(f"jobs/{outcome}")["rollout"]["workflow_id"]
    for workflow in (rollout, f"job/{outcome}"):
        await temporal.get_workflow_handle(workflow).terminate("by hand")
    if outcome == "goes-on":
        gate.touch()
        assert_rolled_out_once(region, outcome)
    else:
        # Reverting is the rollout workflow's own part.
        region.api.jobs.abort(outcome)
        wait_until(lambda: region.releases(outcome) == [1, 1, 1])
        assert len(region.starts(outcome)) == 5
    region.remove(outcome)


def test_a_backup_that_still_fits_the_fleet_needs_no_operator(region):
    region.deploy("steady", 1, count=2)
    running = region.running("steady")
    region.restore(region.back_up())
    wait_until(lambda: "recovery.ended" in {e["kind"] for e in region.stack.get("events")})
    assert region.running("steady") == running == sorted(region.starts("steady"))
    region.deploy("steady", 2, count=2)
    region.remove("steady")


def test_an_old_backup_restarts_nothing_and_its_strays_are_adopted_or_stopped(region):
    api, stack = region.api, region.stack
    jobs = ("web", "db", "halfway", "gone", "newer", "unwanted")
    store = {"volumes": {"data": {"path": "/data"}}}
    client = {"count": 2, "env": {"DB": "${jobs.db.address}:${jobs.db.ports.http}"}}
    region.deploy("db", 1, **store)
    region.deploy("web", 1, **client)
    region.deploy("gone", 1)
    gate = begin_held_rollout(region, "halfway")
    dump = region.back_up()

    gate.touch()
    region.remove("gone")
    api.jobs.replace("db", 0, discard_volume=True)
    wait_until(lambda: len(region.starts("db")) == 2 and len(region.starts("web")) == 4)
    region.deploy("web", 2, **client | {"count": 3})
    region.deploy("newer", 1, count=2, update={"max_unavailable": 2}, **store)
    region.deploy("unwanted", 1)
    for job in ("db", "halfway"):
        region.settle(job)
    running, starts = region.running(*jobs), region.starts(*jobs)
    endpoints = stack.get("jobs/web/endpoints")["endpoints"]
    db = stack.get("jobs/db")["tasks"][0]

    region.restore(dump)
    expected = [("db", 0), ("halfway", 1), ("halfway", 2), ("newer", 0), ("newer", 1)]
    expected += [("unwanted", 0), ("web", 0), ("web", 1), ("web", 2)]
    wait_until(region.strays, holds=lambda found: found == expected)
    wait_until(
        region.concerns,
        holds=lambda found: (
            [concern.split(":")[0] for concern in found] == ["job gone", "job halfway"]
        ),
    )
    wait_until(lambda: "tw stray adopt" in stack.get("jobs/web")["waiting"])
    assert stack.get("jobs/web/endpoints")["endpoints"] == endpoints
    assert "unwanted" in stack.tw("stray", "list").stdout
    host = stack.get(f"hosts/{db['host']}")
    assert host["closed"] == "running strays"
    assert db["pid"] in [stray["pid"] for stray in host["strays"]]
    holds_for(lambda: region.starts(*jobs) == starts and region.running(*jobs) == running, 3)

    api.recovery.stop("unwanted")
    wait_until(lambda: not region.running("unwanted"))
    assert api.recovery.adopt("web", 0).undecided == 7
    assert stack.tw_json("stray", "adopt", "--all") == {"strays": 7, "undecided": 0}
    with pytest.raises(NotFound):
        api.recovery.adopt(all=True)
    api.jobs.delete("gone")
    api.recovery.finish()
    with pytest.raises(Conflict):
        api.recovery.finish()

    for job in ("web", "db", "halfway", "newer"):
        region.settle(job)
        pids = [task["pid"] for task in stack.get(f"jobs/{job}")["tasks"]]
        assert pids == [pid for name, _, _, pid in running if name == job]
    assert region.starts(*jobs) == starts
    assert stack.get("jobs/db")["tasks"][0]["host"] == db["host"]
    assert sum(host["tenants"] for host in stack.get("hosts")) == 3 + 1 + 3 + 2
    assert not any(host["closed"] for host in stack.get("hosts"))
    # The job that the backup lacked is whole again: its own file changes nothing.
    again = region.job("newer", 1, count=2, update={"max_unavailable": 2}, **store)
    assert not api.jobs.apply(again).changed
    region.deploy("web", 3, **client)
    assert region.releases("web") == [3, 3]
    region.remove("web", "db", "halfway", "newer")


def test_hosts_show_up_a_database_whose_files_were_put_back(region):
    region.deploy("copied", 1, count=2)
    with region.down("server", "scheduler"):
        region.administer("CREATE DATABASE snapshot TEMPLATE opentwine")
    region.deploy("copied", 2, count=2)
    running = region.running("copied")
    with region.down("server", "scheduler"):
        region.administer(
            "DROP DATABASE opentwine WITH (FORCE)", "ALTER DATABASE snapshot RENAME TO opentwine"
        )
    wait_until(region.strays, holds=lambda found: len(found) == 2)
    began = [e["message"] for e in region.stack.get("events") if e["kind"] == "recovery.began"]
    assert any("the database is behind" in message for message in began)
    region.api.recovery.adopt("copied")
    region.settle("copied")
    assert region.running("copied") == running
    assert len(region.starts("copied")) == 4


def test_an_empty_database_takes_over_a_live_fleet_without_a_restart(region):
    stack = region.stack
    region.deploy("copied", 2, count=2)
    running, url = region.running("copied"), stack.env["TW_DATABASE_URL"]
    with psycopg.connect(url) as old:
        tokens = old.execute("SELECT json_agg(tokens)::text FROM tokens").fetchone()
    with region.down("server", "scheduler"):
        region.administer("DROP DATABASE opentwine WITH (FORCE)", "CREATE DATABASE opentwine")
        stack.tw("migrate")
        # Stands in for making new tokens and handing them to the agents.
        with psycopg.connect(url) as new:
            new.execute(
                "INSERT INTO tokens SELECT * FROM json_populate_recordset(NULL::tokens, %s)", tokens
            )
    wait_until(region.strays, holds=lambda found: len(found) == 2)
    assert "knew no running host" in region.concerns()[0]

    # Its team applies the file again, which must not start the tasks a second time.
    wait_until(lambda: region.api.jobs.apply(region.job("copied", 2, count=2)), ignoring=Refusal)
    wait_until(lambda: "stray" in stack.get("jobs/copied")["waiting"])
    region.api.recovery.adopt(all=True)
    region.api.recovery.finish()
    region.settle("copied")
    assert region.running("copied") == running
    assert stack.get("jobs/copied")["revision"] == 1
