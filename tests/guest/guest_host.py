"""Tests that change a whole machine. Only scripts/test-guest runs them, in a qemu guest."""

import asyncio
import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest

from opentwine.host.containers import cgroups
from opentwine.host.containers.check import missing_for_containers
from opentwine.host.containers.gpus import gpu_access
from opentwine.host.driver import Exit, VolumeMount
from opentwine.host.profiles.data_disk import Device
from opentwine.host.profiles.kernel import Kernel
from opentwine.host.profiles.manager import ProfileManager
from opentwine.host.volumes import storage
from opentwine.schemas.messages.host_steps import ApplyProfile
from opentwine.schemas.units import MIB
from support.containers import ContainerHost, cgroups_of, log_of
from support.images import busybox_image, loop_device, run
from support.waiting import eventually

if not os.environ.get("OPENTWINE_TEST_GUEST"):
    pytest.skip("changes the whole machine: run scripts/test-guest", allow_module_level=True)

KERNEL = Kernel(Path("/"))
SERVICE = "trap 'exit 7' TERM; echo up; sleep 1000 & wait"

# An agent in a unit of its own, which starts one task and waits to be stopped.
AGENT = """
import asyncio, json, pathlib, sys, time
from support.containers import ContainerHost

async def main(folder, image, script):
    host = ContainerHost(pathlib.Path(folder), image)
    plan = host.plan(script)
    print(json.dumps([plan.folders.id, await host.start(plan)]), flush=True)

asyncio.run(main(*sys.argv[1:]))
time.sleep(1000)
"""


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_image(tmp_path_factory.mktemp("busybox"))


@pytest.fixture
async def host(tmp_path, busybox):
    made = ContainerHost(tmp_path / "agent", busybox)
    yield made
    await made.close()
    assert [cgroups_of(plan) for plan in made.plans] == [[] for _ in made.plans]
    await eventually(lambda: run("systemctl", "list-units", "-q", "opentwine-*") == "", 20)
    assert run("btrfs", "subvolume", "list", "/").count("agent/") == 0


def test_the_guest_is_what_it_should_be(tmp_path):
    assert cgroups.is_unified()
    assert cgroups.systemd_runs()
    assert missing_for_containers(tmp_path) == []


async def test_a_task_runs_in_a_scope_with_its_limits(host):
    plan = host.plan(SERVICE, resources={"cpu": 0.5, "memory": "64Mi", "pids": 32})
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    scope = f"opentwine-{plan.folders.id}.scope"
    run("systemctl", "daemon-reload")

    assert run("systemctl", "is-active", scope) == "active\n"
    assert cgroups.cgroup_of(handle["pid"], "memory") == cgroups.own_slice(plan.folders.id) / scope
    files = [f"/sys/fs/cgroup/{name}.max" for name in ("cpu", "memory", "memory.swap", "pids")]
    inside = await host.execute(plan, handle, "cat", *files)
    assert inside.stdout.splitlines() == ["50000 100000", str(64 * MIB), "0", "32"]
    usage = await host.driver.usage(plan, handle)
    assert usage.cpu_seconds > 0
    assert 0 < usage.memory < 64 * MIB

    await host.driver.signal(plan, handle, signal.SIGTERM)
    assert await host.driver.wait(plan, handle) == Exit(7)


async def test_a_command_has_the_tasks_limits_and_leaves_no_process(host):
    plan = host.plan(SERVICE, resources={"pids": 24})
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    done = await host.execute(plan, handle, "sh", "-c", "(setsid sleep 555 &); sleep 1; exit 3")
    assert done.returncode == 3
    forker = await host.execute(plan, handle, "sh", "-c", "for n in $(seq 40); do sleep 555 & done")
    assert b"can't fork" in forker.stderr
    scope = Path(handle["cpu"])
    assert not list(scope.glob("exec-*"))
    assert len((scope / "cgroup.procs").read_text().split()) == 2


async def test_a_shutdown_waits_for_a_task_as_long_as_its_job_says(host):
    plan = host.plan(SERVICE, stop={"timeout": "10m"})
    await host.start(plan)
    show = ["systemctl", "show", "--value", "--property=TimeoutStopUSec"]
    assert run(*show, f"opentwine-{plan.folders.id}.scope") == "10min\n"
    assert run(*show, f"opentwine-monitor-{plan.folders.id}-*").startswith("10min ")


async def test_a_gpu_survives_a_reload_of_systemd(host, tmp_path, monkeypatch):
    # No driver has this number, so opening the node gives ENXIO if it is allowed, and else EPERM.
    machine = tmp_path / "machine"
    (card := machine / "proc/driver/nvidia/gpus/0000:3b:00.0").mkdir(parents=True)
    (card / "information").write_text("Device Minor: 0\n")
    (machine / "dev").symlink_to("/dev")
    os.mknod("/dev/nvidia0", stat.S_IFCHR | 0o666, os.makedev(195, 0))
    monkeypatch.setitem(gpu_access.__kwdefaults__, "root", machine)
    plan = host.plan(SERVICE, gpus=[0])
    handle = await host.start(plan)
    await host.until_logged(plan, "up")
    for _ in range(2):
        opened = await host.execute(plan, handle, "cat", "/dev/nvidia0")
        assert b"No such device or address" in opened.stderr
        run("systemctl", "daemon-reload")


async def test_the_limits_hold(host):
    hog = host.plan("dd if=/dev/zero of=/dev/null bs=200M; sleep 99", resources={"memory": "48Mi"})
    for _ in range(6):
        assert await host.finish(hog) == Exit(137, out_of_memory=True)

    forker = host.plan("for n in $(seq 40); do sleep 99 & done", resources={"pids": 24})
    assert (await host.finish(forker)).code != 0
    assert "can't fork" in log_of(forker)[0]

    spinner = host.plan("while :; do :; done", resources={"cpu": 0.3})
    handle = await host.start(spinner)
    statistics = Path(handle["cpu"], "cpu.stat")
    throttled = cgroups.counters(statistics)["nr_throttled"]
    await eventually(lambda: cgroups.counters(statistics)["nr_throttled"] > throttled)
    waiting = asyncio.create_task(host.driver.wait(spinner, handle))
    await host.driver.kill(spinner.folders)
    assert await waiting == Exit(137, out_of_memory=False)


async def test_the_root_is_a_snapshot_with_a_quota(host):
    script = """
        grep ' / ' /proc/mounts | cut -d' ' -f3
        for n in 4 40; do dd if=/dev/zero of=/f$n bs=1M count=$n conv=fsync 2>&-; echo $?; done
    """
    assert await host.output(script, resources={"disk": "16Mi"}) == ["btrfs", "0", "1"]
    assert "container/snapshot" in run("btrfs", "subvolume", "list", "-s", "/")


async def test_stopping_the_agents_unit_stops_no_task(host, busybox, tmp_path):
    report = tmp_path / "report"
    (tmp_path / "agent.py").write_text(AGENT)
    unit = ["--unit=agent", "-E", "PYTHONPATH=/src:/src/tests", f"-pStandardOutput=file:{report}"]
    agent = [sys.executable, tmp_path / "agent.py", host.folder, busybox.name, SERVICE]
    run("systemd-run", *unit, *agent)
    name, handle = await eventually(
        lambda: json.loads(report.read_text()), 300, ignoring=(OSError, ValueError), interval=1
    )
    run("systemctl", "stop", "agent")

    plan = host.plan(SERVICE, name=name)
    assert await host.driver.attach(plan, handle)
    await host.until_logged(plan, "up")
    await host.driver.signal(plan, handle, signal.SIGTERM)
    assert await host.driver.wait(plan, handle) == Exit(7)


async def switch(manager, generation, **fields):
    profile = fields | {"name": "tuned"} if fields else None
    asked = ApplyProfile(generation=generation, profile=profile)
    return await eventually(lambda: manager.apply(asked), holds=lambda now: now.state != "working")


def settings():
    vm = ("swappiness", "dirty_bytes", "dirty_ratio", "nr_hugepages")
    thp = KERNEL.read("sys/kernel/mm/transparent_hugepage/enabled")
    return [*(KERNEL.read(f"proc/sys/vm/{name}") for name in vm), thp]


async def test_a_profile_changes_the_kernel_and_a_release_restores_it(tmp_path):
    volumes = tmp_path / "volumes"
    manager = ProfileManager(tmp_path, mode="real", volumes=volumes, data_device=Path("/dev/vdc"))
    before = settings()
    tuned = ["1", str(64 * MIB), "0", "8", "never"]

    outcome = await switch(
        manager,
        1,
        sysctls={"vm.swappiness": 1, "vm.dirty_bytes": 64 * MIB},
        hugepages={"2Mi": 8},
        transparent_hugepages="never",
        filesystem="xfs",
    )
    assert (outcome.state, outcome.detail, outcome.private) == ("verified", "", False)
    assert settings() == tuned != before
    assert run("findmnt", "-no", "FSTYPE", volumes) == "xfs\n"

    KERNEL.write("proc/sys/vm/dirty_ratio", "33")
    KERNEL.write("proc/sys/vm/nr_hugepages", "0")
    assert await manager.maintain() is None
    assert settings() == tuned

    refused = await switch(manager, 2, sysctls={"vm.swappiness": 9999}, hugepages={"2Mi": 4})
    assert refused.detail == "vm.swappiness cannot be set to '9999': Invalid argument"
    assert settings() == tuned
    too_many = await switch(manager, 3, hugepages={"2Mi": 100_000})
    assert (too_many.state, settings()) == ("failed", tuned)

    assert (await switch(manager, 4)).state == "verified"
    assert settings() == before


async def test_on_xfs_a_volume_cannot_grow_past_its_size_until_that_is_raised(tmp_path):
    volumes = tmp_path / "volumes"
    data, other = volumes / "job.0.1/data", volumes / "job.1.2/data"

    async def provide(volume, mebibytes):
        await storage.provide([VolumeMount("data", volume, "/data", size=mebibytes * MIB)])

    with loop_device(tmp_path / "disk.img", "400M") as device:
        Device(Path(device), volumes).format("xfs")
        try:
            await provide(data, 16)
            await provide(other, 0)
            (data / "folder").mkdir()
            with pytest.raises(OSError, match="No space left"):
                (data / "folder/file").write_bytes(bytes(24 * MIB))
            used, enforced = await storage.measure(data)
            assert enforced and 8 * MIB < used <= 16 * MIB
            await provide(data, 64)
            (data / "folder/file").write_bytes(bytes(24 * MIB))

            (other / "file").write_bytes(bytes(24 * MIB))
            await provide(other, 16)
            (other / "more").write_bytes(bytes(MIB))
            used, enforced = await storage.measure(other)
            assert used >= 25 * MIB and not enforced
        finally:
            run("umount", volumes)
            run("chattr", "-i", volumes)
