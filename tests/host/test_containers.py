import asyncio
import os
import shutil
import signal
import socket
import stat
import tarfile
from pathlib import Path

import pytest

from opentwine.host.commands import running
from opentwine.host.containers import driver as driver_module
from opentwine.host.containers.bundle import command_line
from opentwine.host.containers.check import missing_for_containers
from opentwine.host.containers.gpus import gpu_access
from opentwine.host.containers.mounts import unmount
from opentwine.host.containers.pull import ImageConfig
from opentwine.host.containers.settings import ContainerSettings
from opentwine.host.driver import Exit, TaskFile
from opentwine.host.errors import SetupError
from opentwine.schemas.units import KIB, MIB
from support.containers import ContainerHost, cgroups_of, log_of
from support.images import (
    Registry,
    build_image,
    busybox_image,
    entry,
    folder,
    layer,
    link,
    loop_mount,
    mounts_under,
    needs,
    needs_containers,
    redis_image,
    run,
)
from support.waiting import eventually

pytestmark = needs_containers()

SERVICE = "trap 'echo bye; exit 7' TERM; echo up; while :; do sleep 1000 & wait; done"


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_image(tmp_path_factory.mktemp("busybox"))


@pytest.fixture
async def host(tmp_path, busybox):
    # Commas and spaces mean something in mount options.
    made = ContainerHost(tmp_path / "my agent,1", busybox)
    yield made
    await made.close()


@pytest.fixture(params=["ext4", "btrfs"])
async def any_host(request, tmp_path, busybox):
    if not shutil.which(f"mkfs.{request.param}"):
        pytest.skip(f"needs mkfs.{request.param}")
    with loop_mount(tmp_path / "disk", request.param) as disk:
        made = ContainerHost(disk / "agent", busybox)
        made.root_kind = "btrfs" if request.param == "btrfs" else "overlay"
        yield made
        await made.close()


@pytest.mark.parametrize(
    ("command", "args", "line"),
    [([], [], "entry cmd"), (["c"], [], "c"), ([], ["a"], "entry a"), (["c"], ["a"], "c a")],
)
def test_command_and_args_work_as_in_kubernetes(command, args, line):
    image = ImageConfig(Entrypoint=["entry"], Cmd=["cmd"])
    assert command_line(command, args, image) == line.split()


async def test_a_task_runs_as_its_image_says_and_the_job_overrides(host, tmp_path, monkeypatch):
    monkeypatch.setenv("TW_TOKEN", "the-agent's")
    image = busybox_image(
        tmp_path / "image",
        Entrypoint=["sh", "-c"],
        Cmd=['echo "$(id -u) $(id -G) $PWD $HOME $A $B $TW_TOKEN."'],
        Env=["A=image", "B=x=y"],
        User="app",
        WorkingDir="/srv/app",
    )
    assert await host.output(image=image) == ["1000 1000 50 /srv/app /home/app image x=y ."]
    overridden = await host.output(image=image, user="7:staff", env={"A": "job"})
    assert overridden == ["7 50 /srv/app / job x=y ."]


async def test_the_agents_umask_does_not_lock_a_user_out(any_host, tmp_path):
    shell = entry("deep/down/sh", Path(shutil.which("busybox")).read_bytes(), mode=0o755)
    image = build_image(tmp_path / "image", layer(shell), Entrypoint=["/deep/down/sh"], User="7")
    before = os.umask(0o077)
    try:
        files = [TaskFile("/run/secrets/script", b"echo ran", 0o400, secret=True)]
        lines = await any_host.output(image=image, args=["/run/secrets/script"], files=files)
    finally:
        os.umask(before)
    assert lines == ["ran"]


async def test_a_container_that_cannot_start_says_why(host):
    for fields, reason in [
        ({"command": ["absent"]}, '"absent": executable file not found'),
        ({}, "no entrypoint"),
        ({"command": ["id"], "user": "absent"}, "no user 'absent'"),
        ({"command": ["id"], "files": [TaskFile("/etc", b"")]}, "would replace a folder"),
        ({"command": ["id"], "files": [TaskFile("../x", b"")]}, r"must not contain '\.\.'"),
        ({"command": ["id"], "files": [TaskFile("/proc/sys/a", b"")]}, "belongs to the kernel"),
        ({"command": ["id"], "host_mounts": {"/h": str(host.folder)}}, "belongs to the agent"),
    ]:
        plan = host.plan(**fields)
        with pytest.raises(SetupError, match=reason):
            await host.start(plan)
        assert cgroups_of(plan) == []


async def test_a_task_is_confined(host):
    script = """
        grep -E '^(NoNewPrivs|Seccomp|CapEff):' /proc/self/status | cut -f2
        echo $$ $(wc -c </proc/timer_list) $(grep -c ' /proc/sys proc ro' /proc/mounts)
        for try in 'unshare -U true' 'mount -t tmpfs x /tmp' 'mknod /tmp/null c 1 3'; do
            $try 2>/dev/null || echo refused
        done
        readlink /proc/self/ns/net
        cat /etc/hosts
    """
    capabilities, *rest = await host.output(script)
    assert int(capabilities, 16) == sum(1 << bit for bit in (0, 1, 3, 5, 6, 7, 8, 10))
    assert rest == [
        *("1", "2", "1 0 1", "refused", "refused", "refused"),
        os.readlink("/proc/self/ns/net"),
        *Path("/etc/hosts").read_text().splitlines(),
    ]


async def test_a_user_gets_a_capability_only_for_a_low_port(host):
    script = "grep CapEff /proc/self/status | cut -f2"
    assert await host.output(script, user="app", ports={"a": 8080}) == [f"{0:016x}"]
    assert await host.output(script, user="app", ports={"a": 80}) == [f"{1 << 10:016x}"]


async def test_running_out_of_memory_is_distinguished_from_other_kills(host):
    hog = host.plan("exec dd if=/dev/zero of=/dev/null bs=200M", resources={"memory": "32Mi"})
    assert await host.finish(hog) == Exit(137, out_of_memory=True)

    plan = host.plan(SERVICE)
    handle = await host.start(plan)
    ending, _ = await asyncio.gather(host.driver.wait(plan, handle), host.driver.kill(plan.folders))
    assert ending == Exit(137, out_of_memory=False)


async def test_process_and_cpu_limits_hold_and_usage_is_measured(host):
    forker = host.plan("for n in $(seq 40); do sleep 9 & done", resources={"pids": 24})
    assert (await host.finish(forker)).code != 0
    assert "can't fork" in log_of(forker)[0]

    script = "dd if=/dev/zero of=/dev/shm/a bs=1M count=20; echo up; while :; do :; done"
    plan = host.plan(script, resources={"cpu": 0.25})
    clock = asyncio.get_running_loop().time
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    began, first = clock(), await host.driver.usage(plan, handle)
    last = await eventually(
        lambda: host.driver.usage(plan, handle),
        holds=lambda now: now.cpu_seconds > first.cpu_seconds + 0.25,
    )
    assert last.cpu_seconds - first.cpu_seconds < 0.25 * (clock() - began) + 0.08
    assert 20 * MIB <= last.memory < 64 * MIB


async def test_files_secrets_volumes_and_endpoints_reach_the_task(host, tmp_path):
    endpoints = tmp_path / "endpoints"
    endpoints.mkdir()
    (endpoints / "endpoints.json").write_text("first\n")
    secret = os.urandom(8).hex()
    plan = host.plan(
        SERVICE,
        user="app",
        env={"PASSWORD": secret},
        files=[
            TaskFile("conf/app.conf", b"plain\n", 0o640),
            TaskFile("/data/in.conf", b"inside\n"),
            TaskFile("/run/secrets/key", secret.encode(), 0o400, secret=True),
        ],
        volumes={"logs": {"path": "/data/logs", "owner": "999:7"}, "data": {"path": "/data"}},
        endpoints=endpoints,
    )
    handle = await host.start(plan)
    (endpoints / "new").write_text("second\n")
    (endpoints / "new").rename(endpoints / "endpoints.json")

    script = """
        stat -c '%u:%g %a' /data /data/logs /conf/app.conf /run/secrets/key
        touch /run/opentwine/x 2>/dev/null || echo read-only
        cat /conf/app.conf /data/in.conf $TW_ENDPOINTS_FILE /run/secrets/key
    """
    assert (await host.execute(plan, handle, "sh", "-c", script)).stdout.splitlines() == [
        *("1000:1000 755", "999:7 755", "1000:1000 640", "1000:1000 400", "read-only"),
        *("plain", "inside", "second", secret),
    ]
    on_disk = run("find", host.folder, "-xdev", "-type", "f").splitlines()
    assert not [file for file in on_disk if secret.encode() in Path(file).read_bytes()]


async def test_a_volume_with_data_keeps_its_owner(host):
    volumes = {"data": {"path": "/data"}}
    await host.output("echo kept >/data/a", user="app", volumes=volumes)
    assert await host.output("stat -c %u /data; cat /data/a", volumes=volumes) == ["1000", "kept"]


async def test_host_mounts_are_read_only_throughout_and_hide_the_agent(host, tmp_path):
    (tmp_path / "visible").write_text("seen\n")
    (host.folder / "token").write_text("secret")
    (tmp_path / "below").mkdir()
    run("mount", "-t", "tmpfs", "tmpfs", tmp_path / "below")
    script = """
        cat /host/visible; ls /host/my*
        for at in /host/a /host/below/a; do touch $at 2>/dev/null || echo refused; done
    """
    try:
        lines = await host.output(script, host_mounts={"/host": str(tmp_path)})
    finally:
        unmount(tmp_path / "below")
    assert lines == ["seen", "refused", "refused"]


async def test_a_crafted_image_cannot_reach_the_host(any_host, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    passwd = "thief:x:5:5::/:/bin/sh\n"
    (outside / "passwd").write_text(passwd)
    image = busybox_image(
        tmp_path / "image",
        link("etc/passwd", outside / "passwd"),
        link("etc/resolv.conf", outside / "passwd"),
        link("conf", "../" * 20 + str(outside)),
        link("data", outside / "volume"),
        entry("zero", kind=tarfile.CHRTYPE, mode=0o666, devmajor=1, devminor=5),
        entry("pipe", kind=tarfile.FIFOTYPE),
        WorkingDir="/conf/work",
    )
    with pytest.raises(SetupError, match="no user 'thief'"):
        await any_host.output("true", image=image, user="thief")
    lines = await any_host.output(
        "head -c1 /zero 2>&1; cat /conf/new /pipe; touch /data/x; grep ' / ' /proc/mounts",
        image=image,
        files=[TaskFile("/conf/new", b"new\n"), TaskFile("/pipe", b"replaced\n")],
        volumes={"data": {"path": "/data"}},
    )
    assert lines[:3] == ["head: /zero: Permission denied", "new", "replaced"]
    assert "nosuid" in lines[3]
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("passwd", passwd)]


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ([link("proc", "/tmp")], "/proc is not a folder"),
        ([link("dev", "/data")], "/dev is not a folder"),
        ([link("data", "etc/../dev")], "belongs to the kernel"),
        ([link("data", "/")], "whole root"),
        ([link("data", "data")], "too many symbolic links"),
        ([entry("etc/passwd", kind=tarfile.FIFOTYPE)], "not an ordinary file"),
        ([folder("a"), link("a/b", "/proc/self/fd"), link("data", "a/b/7")], "to the kernel"),
    ],
)
async def test_an_image_with_unsafe_links_or_special_files_is_refused(
    entries, reason, host, tmp_path
):
    image = busybox_image(tmp_path / "image", *entries)
    with pytest.raises(SetupError, match=reason):
        await host.output("true", image=image, volumes={"data": {"path": "/data"}})


async def test_a_link_left_in_a_volume_cannot_redirect_a_mount(host):
    volumes = {"data": {"path": "/data"}}
    await host.output("ln -s /dev /data/inner", volumes=volumes)
    with pytest.raises(SetupError, match="belongs to the kernel"):
        await host.output("true", volumes=volumes | {"inner": {"path": "/data/inner"}})


async def test_a_new_agent_adopts_a_task_and_stops_it(host):
    plan = host.plan(SERVICE, user="app", env={"A": "b"})
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    host.restart()
    await host.driver.prepare(plan)

    assert await host.driver.recover(plan.folders) == handle
    assert await host.driver.attach(plan, handle)
    assert not await host.driver.attach(plan, handle | {"started": 1})
    script = "cat; echo $A $(id -u); exit 3"
    done = await host.execute(plan, handle, "sh", "-c", script, input="in ")
    assert (done.returncode, done.stdout) == (3, "in b 1000\n")

    await host.driver.signal(plan, handle, signal.SIGTERM)
    await eventually(lambda: host.driver.attach(plan, handle), holds=lambda alive: not alive)
    host.restart()
    assert [await host.driver.wait(plan, handle) for _ in range(2)] == [Exit(7)] * 2
    assert log_of(plan) == ["up", "bye"]
    assert await host.driver.usage(plan, handle) is None
    assert await host.driver.recover(plan.folders) is None
    await host.driver.signal(plan, handle, signal.SIGTERM)


async def test_a_cancelled_command_leaves_no_process_in_the_task(host):
    plan = host.plan(SERVICE)
    handle = await host.start(plan)
    stubborn = ["sh", "-c", "trap '' TERM; echo begun; sleep 555; true"]
    async with running(await host.driver.exec_command(plan, handle, stubborn)) as process:
        assert await process.stdout.readline() == b"begun\n"
    await eventually(
        lambda: host.execute(plan, handle, "ps"),
        holds=lambda done: "sleep 1000" in done.stdout and "sleep 555" not in done.stdout,
        timeout=20,
    )


async def test_a_task_whose_monitor_is_killed_is_still_followed(host):
    plan = host.plan("echo up; exec sleep 1000")
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    os.kill(int((plan.folders.root / "container/memory/conmon.pid").read_text()), signal.SIGKILL)
    waiting = asyncio.create_task(host.driver.wait(plan, handle))
    assert (await host.execute(plan, handle, "true")).returncode == 0
    assert not waiting.done()
    await host.driver.kill(plan.folders)
    assert await waiting == Exit(None)


async def test_each_run_has_a_fresh_root_and_nothing_is_left(any_host):
    host = any_host
    plan = host.plan("ls /mark 2>/dev/null; touch /mark; grep ' / ' /proc/mounts | cut -d' ' -f3")
    await host.driver.prepare(plan)
    for reboot in (False, True, False):
        assert await host.finish(plan) == Exit(0)
        for mount in mounts_under(host.folder) * reboot:
            unmount(Path(mount))
    assert log_of(plan) == [host.root_kind] * 3

    service = host.plan(SERVICE)
    handle = await host.start(service)
    assert cgroups_of(service)
    await host.images.clear()
    assert (await host.execute(service, handle, "ls", "/bin/sh")).returncode == 0
    for each in (plan, service, service, host.plan("never prepared")):
        await host.driver.tear_down(each.folders)
        assert (list(each.folders.root.iterdir()), cgroups_of(each)) == ([], [])
    assert not await host.driver.attach(service, handle)
    await host.images.clear()
    assert (mounts_under(host.folder), list(host.images.folder.iterdir())) == ([], [])


@pytest.mark.parametrize("any_host", ["btrfs"], indirect=True)
async def test_a_snapshot_holds_its_task_to_its_disk_quota(any_host):
    script = "for n in 4 40; do dd if=/dev/zero of=/f$n bs=1M count=$n conv=fsync; echo =$?; done"
    lines = await any_host.output(f"({script}) 2>&1", resources={"disk": "16Mi"})
    assert [line for line in lines if line.startswith("=")] == ["=0", "=1"]
    assert "quota exceeded" in " ".join(lines)


async def test_logs_are_capped_and_older_parts_are_kept(host):
    plan = host.plan(SERVICE, logs={"max_size": "32Ki", "max_files": 3})
    handle = await host.start(plan)

    async def write(first, last):
        await host.execute(plan, handle, "sh", "-c", f"seq {first} {last} >/proc/1/fd/1")
        await host.until_logged(plan, str(last))

    def sizes():
        return {file.name: file.stat().st_size for file in plan.folders.logs.iterdir()}

    await write(1, 20_000)
    assert max(sizes().values()) <= 32 * KIB

    await host.driver.kill(plan.folders)
    await host.driver.wait(plan, handle)
    looping = host.plan("seq 400", logs={"max_size": "16Ki", "max_files": 3})
    for _ in range(4):
        await host.finish(looping)
    assert sorted(os.listdir(looping.folders.logs)) == [
        "output.log",
        "output.log.1",
        "output.log.2",
    ]

    rotating = host.plan("seq 1000", logs={"max_size": "32Ki"})
    await host.finish(rotating)
    assert (rotating.folders.logs / "output.log.1").exists()
    assert log_of(rotating) == [str(n) for n in range(1, 1001)]


async def test_a_rotation_is_noticed_without_polling(host, monkeypatch):
    monkeypatch.setattr(driver_module, "_WATCH_SECONDS", 3600)
    plan = host.plan(SERVICE, logs={"max_size": "16Ki", "max_files": 10})
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    for first in range(1, 1500, 250):
        await host.execute(plan, handle, "sh", "-c", f"seq {first} {first + 249} >/proc/1/fd/1")
        await host.until_logged(plan, str(first + 249))
    assert (plan.folders.logs / "output.log.3").exists()
    assert log_of(plan) == ["up", *map(str, range(1, 1501))]


@needs("redis-server", "docker-registry")
async def test_redis_from_a_registry_keeps_its_data_across_images(any_host, tmp_path, claims):
    port = claims.port()

    def ask(line):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
            connection.sendall(f"{line}\r\n".encode())
            return connection.recv(100).split()[-1].decode()

    with Registry(tmp_path / "registry") as registry:
        for version in (1, 2):
            image = redis_image(tmp_path / "redis", Env=[f"VERSION={version}"])
            plan = any_host.plan(
                image=registry.push(image, f"redis:{version}"),
                args=["--port", str(port), "--bind", "127.0.0.1", "--appendonly", "yes"],
                volumes={"data": {"path": "/data"}},
            )
            handle = await any_host.start(plan)
            await eventually(lambda: ask("PING") == "+PONG", ignoring=OSError)
            assert ask("INCR starts") == f":{version}"
            await any_host.driver.signal(plan, handle, signal.SIGTERM)
            assert await any_host.driver.wait(plan, handle) == Exit(0)


async def test_only_assigned_gpus_are_passed(host, tmp_path, monkeypatch):
    machine = tmp_path / "machine"
    (machine / "dev").mkdir(parents=True)
    # Bus order differs from node order here. Each node is really /dev/zero.
    for bus, minor in (("0000:3b:00.0", 1), ("0000:af:00.0", 0)):
        card = machine / "proc/driver/nvidia/gpus" / bus
        card.mkdir(parents=True)
        (card / "information").write_text(f"Model: \t A100\nDevice Minor: \t {minor}\n")
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        os.mknod(machine / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(1, 5))
    (machine / "usr/lib64").mkdir(parents=True)
    (machine / "usr/lib64/libcuda.so.1").write_text("library\n")
    monkeypatch.setitem(gpu_access.__kwdefaults__, "root", machine)

    script = "echo /dev/nvidia* $CUDA_VISIBLE_DEVICES; cat $LD_LIBRARY_PATH/libcuda.so.1"
    assert await host.output(script, gpus=[1]) == ["/dev/nvidia0 /dev/nvidiactl 0", "library"]
    assert (machine / "dev/char/1:5").resolve() == machine / "dev/nvidia0"
    with pytest.raises(SetupError, match="no device for GPU 2"):
        gpu_access([2], required=True)


def test_the_check_names_what_is_lacking(tmp_path, monkeypatch):
    assert missing_for_containers(tmp_path / "not/made/yet") == []
    (tmp_path / "auth.json").write_text("user:password")
    monkeypatch.setenv("PATH", str(tmp_path))
    lacks = missing_for_containers(tmp_path, ContainerSettings(auth_file=tmp_path / "auth.json"))
    assert "runc is not installed" in lacks
    assert "are not JSON" in lacks[-1]
