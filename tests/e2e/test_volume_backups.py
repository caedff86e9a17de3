"""Real services on volumes: PostgreSQL with backups in a real S3 server, and etcd as it moves."""

import contextlib
import json
import socket
import subprocess
import threading
from pathlib import Path

import psycopg
import pytest

from opentwine.workers.dev.tools import ETCD, Tool, find_tool
from support import images
from support.stock_images import postgres_image
from support.volumes import Writer
from support.waiting import wait_until

pytestmark = [images.needs_containers(), images.needs("rsync", "restic", "mkfs.btrfs")]

MINIO = Tool("minio-server", "2025.01.20.14.49.07", ("minio",))
SECRETS = {"backup-password": "pass phrase é", "s3-id": "test-user", "s3-key": "test-s3-key-8731"}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory, claims):
    folder, port = tmp_path_factory.mktemp("s3"), claims.port()
    env = {"MINIO_ROOT_USER": SECRETS["s3-id"], "MINIO_ROOT_PASSWORD": SECRETS["s3-key"]}
    # It must not look for updates on the internet.
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    command = [find_tool(MINIO), "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "s3"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(
                lambda: socket.create_connection(("127.0.0.1", port)), ignoring=OSError
            ).close()
            yield f"s3:http://127.0.0.1:{port}/backups"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def stack(new_module_stack, tmp_path_factory, bucket):
    folder = tmp_path_factory.mktemp("backups")
    with contextlib.ExitStack() as disks:
        for host in ("host-1", "host-2"):
            disks.enter_context(images.loop_mount(folder / "hosts" / host / "volumes", "btrfs"))
        made = new_module_stack(folder=folder, hosts=6, wait=False)
        disks.callback(made.down)
        yield made.wait_ready()


def apply(stack, **document):
    stack.tw("apply", "-", input=json.dumps(document))


class Orders(threading.Thread):
    """Commits one numbered row after another."""

    def __init__(self, stack):
        super().__init__()
        self.stack, self.committed, self.stopping = stack, 0, threading.Event()

    def connect(self):
        (task,) = self.stack.get("jobs/orders")["tasks"]
        where = {"host": task["address"], "port": task["ports"]["sql"], "connect_timeout": 10}
        return psycopg.connect(**where, user="shop", password=SECRETS["s3-id"], autocommit=True)

    def run(self):
        with self.connect() as connection:
            connection.execute("CREATE TABLE orders (id int PRIMARY KEY, note text)")
            while not self.stopping.wait(0.005):
                row = [self.committed + 1]
                connection.execute("INSERT INTO orders VALUES (%s, repeat('x', 500))", row)
                self.committed += 1

    def count(self):
        with self.connect() as connection:
            connection.execute("SET enable_seqscan = off")
            query = "SELECT count(note), max(id) FROM orders WHERE id > 0"
            rows, highest = connection.execute(query).fetchone()
        assert rows == highest
        return rows


@pytest.mark.slow
def test_postgresql_under_writes_comes_back_from_s3_on_a_new_host(stack, bucket, tmp_path):
    names = ("RESTIC_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    backups = {"repository": bucket, "secrets": dict(zip(names, SECRETS, strict=True))}
    apply(stack, kind="entitlement", name="shop", backups=backups)
    for name, value in SECRETS.items():
        stack.tw("secret", "set", name, "--entitlement", "shop", input=value)
    backup = {"before": ["pg_isready", "-p", "${ports.sql}"]}
    volume = {"path": "/var/lib/postgresql/data", "size": "500Mi", "backup": backup}
    apply(
        stack,
        kind="job",
        name="orders",
        entitlement="shop",
        image=postgres_image(tmp_path / "image").name,
        user="postgres",
        args=["postgres", "-h", "${host.address}", "-p", "${ports.sql}"],
        env={"POSTGRES_USER": "shop", "POSTGRES_PASSWORD_FILE": "/run/secrets/password"},
        secrets={"s3-id": {"file": "/run/secrets/password"}},
        resources={"cpu": 1, "memory": "512Mi"},
        ports={"sql": "auto"},
        volumes={"data": volume},
        health={
            "command": ["pg_isready", "-p", "${ports.sql}"],
            "interval": "500ms",
            "timeout": "10s",
        },
        stop={"signal": "INT"},
        update={"min_healthy": "0s"},
        placement={"prefer": {"rack": "dc-1-rack-1"}},
    )
    orders = Orders(stack)
    orders.start()
    try:
        before = wait_until(lambda: orders.committed, holds=lambda rows: rows > 100)
        stack.tw("volume", "backup", "orders")
        after = orders.committed
        wait_until(lambda: orders.committed > after)
    finally:
        orders.stopping.set()
        orders.join()
    (backup,) = stack.tw_json("volume", "backups", "orders")
    assert (backup["consistency"], backup["host"]) == ("snapshot", "host-1")

    stack.tw("volume", "move", "orders", "--task", 0, "--to", "host-2")
    assert orders.count() == orders.committed

    stack.crash("host-2", power_off=True)
    wait_until(lambda: stack.get("hosts/host-2")["state"] == "lost")
    stack.tw("host", "fence", "host-2")
    wait_until(lambda: "tw volume restore orders" in stack.get("jobs/orders")["waiting"])
    assert stack.tw_json("volume", "restore", "orders", "--task", 0)["to_host"] != "host-2"
    assert before <= orders.count() <= after + 1

    refusal = stack.tw("secret", "delete", "s3-key", "--entitlement", "shop", check=False)
    assert "backups of entitlement shop need" in refusal.stderr
    places = [*stack.folder.glob("logs/*"), *stack.folder.glob("temporal/*.db*")]
    assert not [path for path in places if SECRETS["s3-key"].encode() in path.read_bytes()]
    stack.start("host-2")
    stack.tw("job", "delete", "orders", "--volumes")


@pytest.mark.slow
def test_a_schedule_backs_every_task_up_into_a_new_repository(stack, tmp_path):
    volumes = {"data": {"path": "/data", "backup": {"schedule": "* * * * *"}}}
    job = Writer(stack, "timed", tmp_path, count=3, command=["sleep", "600"], volumes=volumes)
    found = wait_until(lambda: stack.get("jobs/timed/backups"), 150, holds=lambda b: len(b) >= 3)
    assert {(each["index"], each["author"]) for each in found} == {(0, ""), (1, ""), (2, "")}
    assert len(list(stack.folder.glob("backups/default/keys/*"))) == 1
    stack.tw("job", "delete", job.name, "--volumes")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_etcd_member_that_moves_with_its_data_stays_the_same_member(stack):
    etcdctl = find_tool(ETCD).with_name("etcdctl")
    stack.tw("apply", Path(__file__).parents[2] / "examples/etcd.yaml")

    def members():
        tasks = stack.get("jobs/etcd")["tasks"]
        endpoint = f"--endpoints={tasks[0]['address']}:{tasks[0]['ports']['client']}"
        listed = subprocess.check_output([etcdctl, endpoint, "member", "list", "-w", "json"])
        found = {each["ID"]: each["peerURLs"][0] for each in json.loads(listed)["members"]}
        assert set(found.values()) == {f"http://{t['address']}:{t['ports']['peer']}" for t in tasks}
        return set(found)

    before = members()
    used = {task["host"] for task in stack.get("jobs/etcd")["tasks"]}
    to = next(host["name"] for host in stack.get("hosts") if host["name"] not in used)
    stack.tw("volume", "move", "etcd", "--task", 0, "--to", to)
    assert wait_until(members, ignoring=subprocess.CalledProcessError) == before


@pytest.mark.slow
def test_a_job_in_a_shards_own_database_is_moved_backed_up_and_restored(new_stack, tmp_path):
    stack = new_stack(hosts=2, shards=2, separate_stores=True)
    apply(stack, kind="entitlement", name="far")
    stack.tw("entitlement", "move", "far", "--shard", "shard-2")
    job = Writer(stack, "far", tmp_path, entitlement="far")
    to = "host-1" if job.host == "host-2" else "host-2"
    (job.folder() / "note").write_text("backed up")
    stack.tw("volume", "backup", "far")
    (job.folder() / "note").write_text("later")
    stack.tw("volume", "move", "far", "--task", 0, "--to", to)
    job.assert_nothing_lost(to)
    stack.tw("volume", "restore", "far", "--task", 0)
    assert (job.folder() / "note").read_text() == "backed up"
    wait_until(lambda: job.volumes("in_use")[0]["used"])
