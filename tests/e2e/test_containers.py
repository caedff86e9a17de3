"""Containers through a whole stack: host-1 keeps them on btrfs, and host-2 on a small ext4."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from support import images
from support.services import (
    QUICK,
    client_of,
    histories,
    logs_of,
    outcome,
    roll_out,
    run_in,
    tasks_of,
)
from support.stack import TW
from support.stock_images import postgres_image, python_image
from support.waiting import wait_until

pytestmark = [
    images.needs_containers(),
    images.needs("docker-registry", "redis-server", "mkfs.btrfs", "mkfs.ext4"),
]

SHOP = Path(__file__).parents[2] / "examples/shop/shop.yaml"
ON_BTRFS, ON_EXT4 = ({"require": {"datacenter": name}} for name in ("dc-1", "dc-2"))
UNTIL_STOPPED = "trap exit TERM; sleep 3600 & wait"


@pytest.fixture(scope="module")
def stack(new_module_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    with (
        images.loop_mount(folder / "hosts/host-1", "btrfs"),
        images.loop_mount(folder / "hosts/host-2", "ext4", "512M"),
    ):
        made = new_module_stack(folder=folder, hosts=2, wait=False)
        try:
            yield made.wait_ready()
        finally:
            made.down()
        assert len(images.mounts_under(folder)) == 2, "the stack has left mounts behind"


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        yield opened


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with images.Registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def publish(registry, tmp_path_factory):
    """Pushes a busybox whose /site/index.html holds `text`. Returns its name and the image."""

    def push(name, text):
        page = images.entry("site/index.html", text)
        image = images.busybox_image(tmp_path_factory.mktemp("image"), page)
        return registry.push(image, name), image

    return push


@pytest.fixture(scope="module")
def busybox(publish):
    return publish("busybox:1", "busybox")[0]


@pytest.fixture(scope="module")
def redis(registry, tmp_path_factory):
    return registry.push(images.redis_image(tmp_path_factory.mktemp("redis")), "redis:7")


def site(name, image, **fields):
    serve = "httpd -p ${host.address}:${ports.http} -h /site; " + UNTIL_STOPPED
    health = {"http": "/", "interval": "200ms", "timeout": "10s"}
    served = {"command": ["sh", "-c", serve], "ports": {"http": "auto"}, "health": health}
    return {"kind": "job", "name": name, "image": image, "update": QUICK} | served | fields


def url_of(task):
    return f"http://{task.address}:{task.ports['http']}"


def served_by(client, job):
    """Each task's pid, and its page as fetched from outside."""
    return [
        (task.pid, httpx.get(url_of(task), trust_env=False, timeout=30).text)
        for task in tasks_of(client, job)
    ]


def ask_redis(task, command):
    with socket.create_connection((task.address, task.ports["redis"]), 30) as connection:
        connection.sendall(f"{command}\r\nQUIT\r\n".encode())
        return connection.makefile().read().split()[-2]


def test_redis_keeps_its_data_through_an_update_on_btrfs_and_on_overlayfs(stack, client, redis):
    arguments = ["--bind", "${host.address}", "--port", "${ports.redis}", "--appendonly", "yes"]
    arguments += ["--protected-mode", "no"]
    job = {
        "name": "redis",
        "count": 2,
        "image": redis,
        "args": arguments,
        "resources": {"cpu": 1, "disk": "50Mi"},
        "ports": {"redis": "auto"},
        "volumes": {"data": {"path": "/data"}},
        "health": {"tcp": "redis", "interval": "200ms"},
        "placement": {"max_per_host": 1},
    }
    roll_out(client, job)
    before = tasks_of(client, "redis")
    for task in before:
        assert ask_redis(task, f"SET owner task-{task.index}") == "+OK"

    roll_out(client, job | {"args": [*arguments, "--maxclients", "77"]})

    roots = {}
    for old, new in zip(before, tasks_of(client, "redis"), strict=True):
        assert (new.host, new.ports) == (old.host, old.ports)
        assert ask_redis(new, "CONFIG GET maxclients") == "77"
        assert ask_redis(new, "GET owner") == f"task-{new.index}"
        mounts = run_in(client, "redis", "cat", "/proc/mounts", task=new.index).splitlines()
        roots[new.host] = next(line.split()[2] for line in mounts if line.split()[1] == "/")
    assert roots == {"host-1": "btrfs", "host-2": "overlay"}

    def steps_on_host_1():
        events = histories(stack, "redis").get("JobControl", [])
        events.sort(key=lambda event: event.event_time.ToNanoseconds())
        asked = [event.activity_task_scheduled_event_attributes for event in events]
        return [each.activity_type.name for each in asked if each.task_queue.name == "host/host-1"]

    set_up = ["FetchImage", "MakeRootFilesystem", "StartTasks"]
    wait_until(steps_on_host_1, holds=lambda steps: in_order(set_up * 2, steps))


def in_order(wanted, found):
    remaining = iter(found)
    return all(step in remaining for step in wanted)


def test_the_shop_comes_up_from_one_apply_and_uses_both_stores(stack, client, redis, tmp_path):
    text = SHOP.read_text()
    for stock, built in {
        "postgres:17": postgres_image(tmp_path / "postgres").name,
        "python:3.12-slim": python_image(tmp_path / "python").name,
        "redis:7": redis,
    }.items():
        assert f"image: {stock}\n" in text
        text = text.replace(f"image: {stock}\n", f"image: {built}\n")
    password = secrets.token_hex(24)
    stack.tw("secret", "set", "shop-db-password", input=f"{password}\n")

    stack.tw("apply", "-", "--timeout", "200s", input=text)

    first, second = (f"{url_of(task)}/orders" for task in tasks_of(client, "shop-web"))
    with httpx.Client(trust_env=False, timeout=30) as http:
        assert http.post(first, content="teapot").json() == {"orders": ["teapot"], "counted": 1}
        both = {"orders": ["teapot", "it's a cup"], "counted": 2}
        assert http.post(second, content="it's a cup").json() == both
    assert ask_redis(tasks_of(client, "shop-cache")[0], "GET orders") == "2"

    import psycopg

    [db] = tasks_of(client, "shop-db")
    place = {"host": db.address, "port": db.ports["pg"], "user": "shop"}
    with psycopg.connect(**place, password=password) as connection:
        assert connection.execute("SELECT count(*) FROM orders").fetchone() == (2,)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(**place, password="mistyped")
    for job in ("shop-web", "shop-cache", "shop-db"):
        client.jobs.delete(job, volumes=True)


@contextlib.contextmanager
def nearly_full(folder):
    """Leaves less than what images must keep free."""
    filler, disk = folder / "filler", os.statvfs(folder)
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, disk.f_bavail * disk.f_frsize - 8 * 2**20)
    try:
        yield
    finally:
        filler.unlink()


def test_an_image_that_cannot_be_fetched_is_explained_and_stops_nothing(
    stack, client, registry, publish, busybox
):
    job = site("steady", busybox, count=2, placement=ON_EXT4)
    roll_out(client, job)
    serving = served_by(client, "steady")
    corrupt, image = publish("site:corrupt", "never served")
    registry.corrupt(image.layers[-1])
    wrong_digest = f"sha256:{'0' * 64}"

    for name, reason in {
        f"{registry.address}/site:missing": "there is no such image",
        f"{busybox}@{wrong_digest}": f"digest {wrong_digest}: there is no such image",
        corrupt: "a layer is corrupt",
    }.items():
        rollout = outcome(client, client.jobs.apply(job | {"image": name}))
        assert rollout.state == "failed"
        assert f"host-2 cannot fetch {name}" in rollout.reason
        assert reason in rollout.reason
        assert served_by(client, "steady") == serving
    assert "a layer is corrupt" in stack.tw("job", "status", "steady").stdout

    with nearly_full(stack.folder / "hosts/host-2"):
        submitted = client.jobs.apply(job | {"image": publish("site:2", "second")[0]})
        wait_until(
            lambda: client.jobs.summary("steady").waiting, holds=lambda s: "disk is full" in s
        )
        assert served_by(client, "steady") == serving
    assert outcome(client, submitted).state == "succeeded"
    assert [page for _, page in served_by(client, "steady")] == ["second", "second"]


def test_a_revision_keeps_its_digest_when_the_tag_moves(client, publish):
    name, first = publish("pinned:latest", "first")
    job = site("pinned", name, placement={"max_per_host": 1})
    roll_out(client, job)
    publish("pinned:latest", "moved")

    # The second task lands on a host that has yet to fetch it.
    client.jobs.scale("pinned", 2)
    wait_until(lambda: client.jobs.summary("pinned").healthy == 2)
    assert [page for _, page in served_by(client, "pinned")] == ["first", "first"]
    assert client.jobs.revision("pinned", 1).image_digest == first.digest

    roll_out(client, job | {"count": 2, "env": {"RELEASE": "2"}})
    assert [page for _, page in served_by(client, "pinned")] == ["moved", "moved"]

    assert outcome(client, client.jobs.revert("pinned", to=1)).state == "succeeded"
    assert {page for _, page in served_by(client, "pinned")} == {"first"}


def test_an_out_of_memory_kill_shows_as_one(stack, client, busybox):
    hog = {"kind": "job", "name": "hog", "image": busybox, "command": ["tail", "/dev/zero"]}
    client.jobs.apply(hog | {"resources": {"cpu": 1, "memory": "32Mi"}})
    wait_until(lambda: [task for task in tasks_of(client, "hog") if task.exit_code == 137])

    assert "ran out of memory" in stack.tw("job", "status", "hog").stdout
    client.jobs.delete("hog")


def test_logs_follow_and_exec_reach_into_a_container(stack, client, busybox):
    script = "echo release $RELEASE; mkfifo /tmp/say; (while :; do cat /tmp/say; done) & "
    job = {"name": "talker", "image": busybox, "user": "app", "resources": {"cpu": 1}}
    job |= {"command": ["sh", "-c", script + UNTIL_STOPPED], "env": {"RELEASE": "1"}}
    roll_out(client, job)
    command = [TW, "logs", "talker", "--follow"]
    with subprocess.Popen(
        command, env=stack.client_environment(), stdout=subprocess.PIPE, text=True
    ) as follower:
        try:
            assert follower.stdout.readline() == "release 1\n"
            inside = "cat >/tmp/say; echo $(id -un) $RELEASE $(cat /site/index.html); exit 3"
            ran = stack.tw(
                *("exec", "talker", "--stdin", "--", "sh", "-c", inside),
                input="hello\n",
                check=False,
            )
            assert (ran.returncode, ran.stdout) == (3, "app 1 busybox\n")
            assert follower.stdout.readline() == "hello\n"
            first = tasks_of(client, "talker")[0].generation
            roll_out(client, job | {"env": {"RELEASE": "2"}})
            assert follower.stdout.readline() == "release 2\n"
        finally:
            follower.kill()
    assert logs_of(client, "talker", 0, attempt=first) == "release 1\nhello\n"


def test_a_container_sees_its_endpoints_file_change(client, busybox):
    reader = {"name": "reader", "image": busybox, "command": ["sh", "-c", UNTIL_STOPPED]}
    reader |= {"discover": ["listed"], "user": "app", "resources": {"cpu": 1}}
    roll_out(client, reader, site("listed", busybox))
    [before] = tasks_of(client, "reader")

    def listed():
        file = json.loads(run_in(client, "reader", "sh", "-c", "cat $TW_ENDPOINTS_FILE"))
        return [(each["address"], each["ports"]) for each in file["listed"]]

    for count in (2, 0):
        client.jobs.scale("listed", count)
        client.jobs.wait("listed", 90)
        running = [(t.address, t.ports) for t in tasks_of(client, "listed") if t.healthy]
        assert len(running) == count
        wait_until(listed, holds=running.__eq__)
    assert tasks_of(client, "reader")[0].pid == before.pid


def test_tasks_write_on_while_their_agent_is_dead_and_no_line_is_lost(stack, client, busybox):
    # Far more than a pipe holds, once the test has made the file `go` in the task's volume.
    script = "cd ${volumes.flags}; touch waits; until [ -e go ]; do sleep 0.1; done; seq 50000; "
    script += "touch done; " + UNTIL_STOPPED
    job = {"command": ["sh", "-c", script], "volumes": {"flags": {"path": "/flags"}}}
    job |= {"placement": ON_BTRFS, "resources": {"cpu": 1}}
    roll_out(client, job | {"name": "boxed", "image": busybox}, job | {"name": "plain"})
    volumes = stack.folder / "hosts/host-1/volumes"
    waiting = wait_until(lambda: [*volumes.rglob("waits")], holds=lambda found: len(found) == 2)
    pids = {name: tasks_of(client, name)[0].pid for name in ("boxed", "plain")}

    stack.crash("host-1")
    try:
        for flag in waiting:
            flag.with_name("go").touch()
        wait_until(lambda: all(flag.with_name("done").exists() for flag in waiting))
    finally:
        stack.start("host-1")

    for name, pid in pids.items():
        assert logs_of(client, name).split() == [str(n) for n in range(1, 50001)]
        assert tasks_of(client, name)[0].pid == pid
