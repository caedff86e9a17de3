"""examples/postgres.yaml with the real Patroni, under writes. The tests share one cluster."""

import contextlib
import itertools
import os
import shutil
import signal
import threading
from pathlib import Path

import psycopg
import pytest

from opentwine.formats.documents import read_documents
from opentwine.sdk import Client
from opentwine.workers.dev.tools import ETCD, find_tool
from support.certificates import Authority
from support.waiting import holds_for, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("patroni"), reason="needs Debian's patroni"),
]
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return read_documents((EXAMPLES / name).read_bytes(), name)[0].document()


class Cluster:
    def __init__(self, stack, client):
        self.stack, self.client, self.password = stack, client, "it's: #1"
        self.spec = example("postgres.yaml")

    def tasks(self):
        return [task for task in self.client.jobs.status("postgres").tasks if task.ports]

    def connect(self, tasks=None, user="postgres", password=None):
        wanted, tasks = "any" if tasks else "read-write", tasks or self.tasks()
        return psycopg.connect(
            host=",".join(task.address for task in tasks),
            port=",".join(str(task.ports["postgres"]) for task in tasks),
            user=user,
            password=password or self.password,
            dbname="postgres",
            target_session_attrs=wanted,
            connect_timeout=3,
            autocommit=True,
        )

    def sql(self, statement, task=None):
        with self.connect(task and [task]) as connection:
            cursor = connection.execute(statement)
            return [row[0] for row in cursor] if cursor.description else None

    def primary(self):
        with self.connect() as connection:
            return next(task for task in self.tasks() if task.address == connection.info.host)

    def timeline(self):
        """Grows by one with each switchover or failover."""
        return int(self.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")[0][:8], 16)

    def settle(self, count=3):
        job = self.client.jobs.wait("postgres", 200)
        assert (job.healthy, job.rollout.state) == (count, "succeeded")
        states = "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming' ORDER BY 1"
        wanted = ["async"] * (count - 2) + ["sync"]
        wait_until(lambda: self.sql(states), holds=wanted.__eq__, ignoring=psycopg.Error)

    @contextlib.contextmanager
    def under_writes(self, switchovers):
        """Checks that every member ends with every acknowledged write. Yields the errors seen."""
        self.sql("TRUNCATE writes")
        acknowledged, errors, stop, timeline = [], [], threading.Event(), self.timeline()

        def write():
            numbers = itertools.count()
            while not stop.wait(0.2):
                try:
                    with self.connect(user="app", password="app") as connection:
                        for number in itertools.islice(numbers, 20):
                            connection.execute("INSERT INTO writes VALUES (%s)", [number])
                            acknowledged.append(number)
                            stop.wait(0.02)
                except psycopg.Error as error:
                    errors.append(error)

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        try:
            wait_until(lambda: acknowledged)
            yield errors
            so_far = len(acknowledged)
            wait_until(lambda: len(acknowledged) > so_far)
        finally:
            stop.set()
            writer.join(60)
        for task in self.tasks():
            wait_until(
                lambda task=task: set(acknowledged) - set(self.sql("TABLE writes", task)),
                holds=lambda missing: not missing,
                ignoring=psycopg.Error,
            )
        assert self.timeline() == timeline + switchovers


@pytest.fixture(scope="module")
def cluster(new_module_stack):
    stack = new_module_stack(
        hosts=5, env={"PATH": f"{find_tool(ETCD).parent}:{os.environ['PATH']}"}
    )
    with Client(stack.env["TW_URL"], stack.env["TW_TOKEN"]) as client:
        cluster = Cluster(stack, client)
        client.secrets.set("postgres-password", cluster.password)
        # The one etcd member fills a host, so that no test drains it.
        whole_host = {"cpu": f"{next(client.hosts.list()).cpu}m"}
        client.jobs.apply(example("etcd.yaml") | {"count": 1, "resources": whole_host})
        client.jobs.wait("etcd", 120)
        client.jobs.apply(cluster.spec)
        cluster.settle()
        cluster.sql("CREATE ROLE app LOGIN PASSWORD 'app'")
        cluster.sql("CREATE TABLE writes (number int); GRANT ALL ON writes TO app")
        yield cluster


def test_a_rollout_waits_for_a_lagging_replica_and_switches_over_once(cluster):
    primary, pids = cluster.primary(), [task.pid for task in cluster.tasks()]
    replica = next(task for task in cluster.tasks() if task.index != primary.index)
    with cluster.under_writes(switchovers=1):
        # Patroni would undo `pg_wal_replay_pause`, so stop the process that replays.
        query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'startup'"
        (replayer,) = cluster.sql(query, replica)
        os.kill(replayer, signal.SIGSTOP)
        try:
            cluster.sql("INSERT INTO writes VALUES (-1)")
            cluster.client.jobs.apply(cluster.spec | {"env": {"RELEASE": "2"}})
            wait_until(
                lambda: cluster.client.jobs.summary("postgres").waiting,
                holds=lambda reason: f"task {replica.index} to catch up" in reason,
            )
            holds_for(lambda: [task.pid for task in cluster.tasks()] == pids, 1)
        finally:
            os.kill(replayer, signal.SIGCONT)
        cluster.settle()
    assert max(cluster.tasks(), key=lambda task: task.generation).index == primary.index


def test_a_drain_of_the_primarys_host_switches_over_once(cluster):
    host = cluster.primary().host
    with cluster.under_writes(switchovers=1):
        cluster.stack.tw("host", "drain", host)
        assert cluster.primary().host != host
        cluster.stack.tw("host", "undrain", host)
        cluster.settle()


def test_the_password_changes_with_no_failed_write(cluster):
    """The recipe in docs/postgres.md."""
    pids, new = [task.pid for task in cluster.tasks()], 'new $word "2" \\n'
    with cluster.under_writes(switchovers=0) as errors:
        script = "ALTER ROLE postgres PASSWORD :'new';\nALTER ROLE replicator PASSWORD :'new';"
        primary = cluster.primary().index
        psql = ["sh", "psql.sh", "-v", "ON_ERROR_STOP=1", "-v", f"new={new}"]
        cluster.stack.tw("exec", "postgres", "--task", primary, "-i", "--", *psql, input=script)
        cluster.password = new
        cluster.stack.tw("secret", "set", "postgres-password", input=new)
    assert errors == [] and [task.pid for task in cluster.tasks()] == pids
    # Replicas that connect again need the new password.
    cluster.sql("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_replication")
    cluster.settle()


def test_retiring_the_primarys_host_switches_over_once_and_replaces_the_member(cluster):
    host, maintenances = cluster.primary().host, cluster.client.maintenances
    with cluster.under_writes(switchovers=1):
        maintenances.apply({"name": "retire", "hosts": [host], "impact": "host_loss"})
        wait_until(lambda: maintenances.status("retire"), holds=lambda m: m.state == "done")
        cluster.settle()
    assert host not in [task.host for task in cluster.tasks()]


def test_members_are_removed_and_added(cluster):
    with cluster.under_writes(switchovers=int(cluster.primary().index == 2)):
        for count in (2, 3):
            cluster.client.jobs.scale("postgres", count)
            cluster.settle(count)


def test_a_rollout_turns_on_tls_for_the_api(cluster):
    authority = Authority()
    addresses = [host.address for host in cluster.client.hosts.list()]
    server = "".join(authority.issue(*addresses))
    cluster.client.secrets.set_many(authority.secrets() | {"server": server})
    spec = example("postgres.yaml")
    spec["secrets"] |= {"ca": {"file": "ca.pem"}, "server": {"file": "server.pem"}}
    spec["env"] = {
        "PATRONI_RESTAPI_CERTFILE": "server.pem",
        "PATRONI_RESTAPI_CAFILE": "ca.pem",
        "PATRONI_RESTAPI_VERIFY_CLIENT": "optional",
        "PATRONI_CTL_CACERT": "ca.pem",
    }
    spec["health"]["https"] = spec["health"].pop("http")
    spec["controller"]["tls"] = {"ca": "ca", "cert": "cert", "key": "key"}
    for release in ("1", "2"):
        with cluster.under_writes(switchovers=1):
            cluster.client.jobs.apply(spec | {"env": spec["env"] | {"RELEASE": release}})
            cluster.settle()
    assert "still uses" in cluster.stack.tw("secret", "delete", "key", check=False).stderr
