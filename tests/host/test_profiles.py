import asyncio
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opentwine.host.profiles import manager as manager_module
from opentwine.host.profiles import switch as switch_module
from opentwine.host.profiles.kernel import CPU, ONLY_IN_THE_FIRST_NAMESPACE, Kernel
from opentwine.host.profiles.manager import ProfileManager
from opentwine.schemas.messages.host_steps import ApplyProfile
from opentwine.schemas.pool import CpuSettings, ProfileSpec
from support.images import loop_device, needs, run
from support.waiting import eventually

SWAPPINESS = "proc/sys/vm/swappiness"
BACKLOG = "proc/sys/net/core/somaxconn"
PORTS = "proc/sys/net/ipv4/ip_local_port_range"
PAGES = "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
THP = "sys/kernel/mm/transparent_hugepage/enabled"
MACHINE = Kernel(Path("/"))


def request(generation, clear=False, **fields):
    """Builds a request without validating the profile, because a host must check it too."""
    profile = ProfileSpec.model_construct(name="tuned", **fields) if fields else None
    return ApplyProfile.model_construct(generation=generation, profile=profile, clear=clear)


async def settle(manager, asked):
    return await eventually(
        lambda: manager.apply(asked), holds=lambda now: now.state != "working", interval=0.01
    )


@pytest.fixture
def private(tmp_path):
    def make(**options):
        options = {"mode": "private", "volumes": tmp_path / "volumes"} | options
        return ProfileManager(tmp_path / "profile", **options)

    return make


@pytest.fixture
def copy(tmp_path):
    return Kernel(tmp_path / "profile/root")


async def test_a_private_host_applies_a_profile_to_its_copy_and_restores_it(private, copy):
    paths = (SWAPPINESS, PORTS, PAGES, THP)
    before = [MACHINE.read(path) for path in paths]
    manager = private()
    governor = copy.find(f"{CPU}/cpufreq/policy*/scaling_governor")[0]
    first_governor = copy.read(governor)

    outcome = await settle(
        manager,
        request(
            1,
            sysctls={"vm.swappiness": "0x7", "net.ipv4.ip_local_port_range": "20000   30000"},
            hugepages={"2Mi": 16},
            transparent_hugepages="never",
            cpu=CpuSettings(governor="performance", turbo=False),
        ),
    )

    assert (outcome.state, outcome.private) == ("verified", True)
    assert [copy.read(path) for path in paths] == ["0x7", "20000 30000", "16", "never"]
    assert copy.read(governor) == "performance"
    assert [MACHINE.read(path) for path in paths] == before

    assert (await settle(private(), request(2, sysctls={"vm.swappiness": "9"}))).state == "verified"
    assert [copy.read(path) for path in paths] == ["9", *before[1:]]
    assert (await settle(private(), request(3))).state == "verified"
    assert [copy.read(path) for path in (*paths, governor)] == [*before, first_governor]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"sysctls": {"vm.no_such_thing": "1"}}, "no sysctl vm.no_such_thing"),
        ({"sysctls": {"kernel.ostype": "Plan9"}}, "kernel.ostype cannot be set"),
        ({"sysctls": {"vm.dirty_ratio": "high"}}, "Invalid argument"),
        ({"hugepages": {"2Mi": 1000}}, "would leave this host no memory"),
        ({"hugepages": {"4Gi": 1}}, "no huge pages of 4Gi"),
        ({"cpu": CpuSettings(governor="ludicrous")}, "cpu.governor cannot be set"),
    ],
)
async def test_a_failed_switch_goes_back_to_the_profile_before(fields, reason, private, copy):
    manager = private(memory=2**30)
    await settle(manager, request(1, sysctls={"vm.swappiness": "3"}))
    sysctls = {"net.core.somaxconn": "77"} | fields.get("sysctls", {})
    bad = request(2, **fields | {"sysctls": sysctls})

    outcome = await settle(manager, bad)

    assert outcome.state == "failed"
    assert reason in outcome.detail
    assert copy.read(SWAPPINESS) == "3"
    for path in filter(copy.exists, (BACKLOG, PAGES)):
        assert copy.read(path) == MACHINE.read(path)
    assert await private().apply(bad) == outcome
    assert await private().maintain() is None


@pytest.mark.parametrize("name", ["vm/../../../outside", "vm.//.//.//.outside", "/outside", "vm"])
async def test_a_sysctl_name_cannot_leave_proc_sys(name, private, tmp_path):
    manager = private()
    (manager.root / "proc/sys/vm").mkdir()
    (manager.root / "outside").write_text("0")
    assert (await settle(manager, request(1, sysctls={name: "1"}))).state == "failed"
    assert (manager.root / "outside").read_text() == "0"


async def test_a_late_request_changes_nothing(private, copy):
    await settle(private(), request(5, sysctls={"vm.swappiness": "5"}))
    late = await settle(private(), request(4, sysctls={"vm.swappiness": "4"}))
    assert (late.state, copy.read(SWAPPINESS)) == ("failed", "5")


async def test_drift_is_undone_or_reported(private, copy):
    await settle(private(), request(1, sysctls={"vm.swappiness": "5"}))
    copy.write(SWAPPINESS, "99")
    assert await private().maintain() is None
    assert copy.read(SWAPPINESS) == "5"

    copy.write(SWAPPINESS, "99")
    (copy.root / SWAPPINESS).chmod(0o444)
    assert "vm.swappiness cannot be set" in await private().maintain()


async def test_old_data_is_cleared_once_and_a_slow_switch_says_working(private, monkeypatch):
    monkeypatch.setattr(manager_module, "_REPLY_SECONDS", 0.01)
    may_finish, calls = asyncio.Event(), []

    async def clear():
        calls.append(await may_finish.wait())

    manager = private(clear=clear)
    assert (await manager.apply(request(1, clear=True))).state == "working"
    may_finish.set()
    for asked in (request(1, clear=True), request(1, clear=True), request(2)):
        assert (await settle(manager, asked)).state == "verified"
    assert calls == [True]


async def test_a_host_that_cannot_be_cleared_is_not_handed_over(private, copy):
    async def clear():
        raise OSError("the disk is read-only")

    outcome = await settle(private(clear=clear), request(1, True, sysctls={"vm.swappiness": "5"}))
    assert (outcome.state, copy.read(SWAPPINESS)) == ("failed", MACHINE.read(SWAPPINESS))
    assert "the disk is read-only" in outcome.detail


async def test_a_private_host_simulates_reboots_and_formats(private, copy, tmp_path):
    manager = private()
    asked = request(1, kernel_args=["iommu=pt"], filesystem="xfs")
    assert (await manager.apply(asked)).state == "working"
    assert (await settle(manager, asked)).state == "verified"
    assert "iommu=pt" in copy.read("proc/cmdline")

    (tmp_path / "volumes/db.0.0").mkdir(parents=True)
    assert (
        "holds a volume (db.0.0)" in (await settle(manager, request(2, filesystem="ext4"))).detail
    )
    assert (await settle(manager, request(3))).state == "verified"
    assert "iommu=pt" not in copy.read("proc/cmdline")


class Rebootable:
    """A manager in real mode, with a folder as its root and a reboot command that only logs."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "proc/sys/kernel/random").mkdir(parents=True)
        (folder / "proc/sys/vm").mkdir()
        (folder / "asked").touch()
        self.options = {
            "reboot_command": [
                *("sh", "-c", 'echo "$TW_OLD_KERNEL_ARGS>$TW_KERNEL_ARGS" >>"$0"'),
                str(folder / "asked"),
            ]
        }
        self.boot("quiet")

    def boot(self, arguments):
        (self.folder / "proc/cmdline").write_text(arguments)
        (self.folder / "proc/sys/kernel/random/boot_id").write_text(os.urandom(8).hex())
        (self.folder / SWAPPINESS).write_text("60")

    def agent(self):
        places = {"root": self.folder, "volumes": self.folder / "volumes"}
        return ProfileManager(self.folder / "profile", mode="real", **places, **self.options)

    async def apply(self, asked):
        manager = self.agent()
        return await eventually(
            lambda: manager.apply(asked), holds=lambda now: now.state != "working" or now.detail
        )

    def asked(self):
        return (self.folder / "asked").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Rebootable(tmp_path)


async def test_kernel_arguments_take_one_reboot_each_way(machine):
    asked = request(1, kernel_args=["quiet", "iommu=pt"], sysctls={"vm.swappiness": "1"})
    assert [(await machine.apply(asked)).state for _ in range(3)] == ["working"] * 3
    machine.boot("quiet iommu=pt")
    assert await machine.agent().maintain() is None
    assert (machine.folder / SWAPPINESS).read_text() == "1\n"
    outcome = await machine.apply(asked)
    assert (outcome.state, outcome.private) == ("verified", False)
    assert (await machine.apply(request(2, kernel_args=["iommu=pt"]))).state == "verified"

    assert (await machine.apply(request(3))).state == "working"
    machine.boot("quiet")
    assert (await machine.apply(request(3))).state == "verified"
    assert machine.asked() == [">iommu=pt", "iommu=pt>"]


async def test_arguments_that_the_boot_loader_ignores_cause_no_reboot_loop(machine):
    asked = request(1, kernel_args=["iommu=pt"])
    for _ in range(5):
        outcome = await machine.apply(asked)
        machine.boot("quiet")
        await machine.agent().maintain()
    assert (outcome.state, outcome.detail) == ("failed", "the kernel came up without iommu=pt")
    assert machine.asked() == [">iommu=pt", "iommu=pt>"]


async def test_a_boot_without_the_arguments_is_reported_and_causes_no_reboot(machine):
    asked = request(1, kernel_args=["iommu=pt"], sysctls={"vm.swappiness": "1"})
    await machine.apply(asked)
    machine.boot("iommu=pt")
    await machine.apply(asked)
    machine.boot("quiet")
    assert await machine.agent().maintain() == "the kernel was booted without iommu=pt"
    assert (machine.folder / SWAPPINESS).read_text() == "1\n"
    assert machine.asked() == [">iommu=pt"]


@pytest.mark.parametrize(
    ("options", "fields", "reason"),
    [
        ({"reboot_command": []}, {}, "need a reboot command"),
        ({"reboot_command": ["sh", "-c", "echo no grub >&2; exit 3"]}, {}, "with 3: no grub"),
        ({"reboot_command": ["true"], "reboot_timeout": 0}, {}, "did not reboot"),
        ({}, {"sysctls": {"vm.typo": "1"}}, "no sysctl vm.typo"),
    ],
)
async def test_a_reboot_that_cannot_work_fails_the_switch(options, fields, reason, machine):
    machine.options |= options
    outcome = await settle(machine.agent(), request(1, kernel_args=["iommu=pt"], **fields))
    assert outcome.state == "failed"
    assert reason in outcome.detail
    assert machine.asked() == []


async def test_without_a_data_device_nothing_is_formatted(machine):
    present = run("findmnt", "-no", "FSTYPE", "--target", machine.folder).split()[-1]
    other = "xfs" if present != "xfs" else "ext4"
    assert "no data device" in (await machine.apply(request(1, filesystem=other))).detail


@pytest.fixture
def device(machine):
    volumes = machine.folder / "volumes"
    with loop_device(machine.folder / "data.img") as path:
        machine.options["data_device"] = path
        yield path
        subprocess.run(["umount", "--quiet", volumes])
        subprocess.run(["chattr", "-f", "-i", volumes])


@needs("mkfs.xfs", "mkfs.btrfs", "mkfs.ext4")
async def test_the_data_device_is_formatted_only_while_it_holds_no_volume(machine, device):
    volumes = machine.folder / "volumes"
    for generation, kind in enumerate(("ext4", "btrfs", "xfs")):
        assert (await machine.apply(request(generation, filesystem=kind))).state == "verified"
        assert run("findmnt", "-no", "FSTYPE,SOURCE", volumes).split() == [kind, str(device)]
    (volumes / "db.0.0").mkdir()

    run("umount", volumes)
    with pytest.raises(PermissionError):
        (volumes / "db.0.0").mkdir()
    assert "holds a volume" in (await machine.apply(request(3, filesystem="ext4"))).detail

    run("umount", volumes)
    assert await machine.agent().maintain() is None
    assert os.listdir(volumes) == ["db.0.0"]


@needs("mkswap", "mkfs.ext4")
async def test_a_device_that_holds_something_else_is_left_alone(machine, device):
    run("mkswap", device)
    assert "holds swap" in (await machine.apply(request(1, filesystem="ext4"))).detail
    assert run("blkid", "-p", "-o", "value", "-s", "TYPE", device) == "swap\n"


IN_A_NAMESPACE = """
import asyncio, pathlib, sys
from opentwine.host.profiles.manager import ProfileManager
from opentwine.schemas.messages.host_steps import ApplyProfile

async def main(folder):
    manager = ProfileManager(folder, mode="namespace", volumes=folder / "volumes")
    for generation, value in enumerate(("777", "-5", None)):
        sysctls = {"net.core.somaxconn": value, "vm.swappiness": "7"}
        profile = value and {"name": "tuned", "sysctls": sysctls}
        asked = ApplyProfile(generation=generation, profile=profile)
        while (outcome := await manager.apply(asked)).state == "working":
            pass
        print(outcome.state, pathlib.Path("/proc/sys/net/core/somaxconn").read_text().strip())
        print((manager.root / "proc/sys/vm/swappiness").read_text().strip())

print(pathlib.Path("/proc/sys/net/core/somaxconn").read_text().strip())
asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


@needs("unshare")
def test_in_a_network_namespace_only_network_settings_are_real(tmp_path):
    before = [MACHINE.read(BACKLOG), MACHINE.read(SWAPPINESS)]
    printed = run("unshare", "--net", sys.executable, "-c", IN_A_NAMESPACE, tmp_path)
    first, *lines = printed.splitlines()
    assert lines == ["verified 777", "7", "failed 777", "7", f"verified {first}", before[1]]
    assert [MACHINE.read(BACKLOG), MACHINE.read(SWAPPINESS)] == before


@pytest.mark.skipif(not ONLY_IN_THE_FIRST_NAMESPACE.exists(), reason="runs in a namespace")
def test_the_namespace_mode_needs_a_namespace(private):
    with pytest.raises(ValueError, match="no network namespace of its own"):
        private(mode="namespace")


@pytest.mark.parametrize("writes_that_fit", [0, 2], ids=["at its start", "at its end"])
async def test_a_full_disk_delays_a_switch_and_a_restart_does_not_undo_it(
    private, copy, monkeypatch, writes_that_fit
):
    manager, asked = private(), request(1, sysctls={"vm.swappiness": "7"})
    room, write = [None] * writes_that_fit, switch_module.write_atomically

    def write_while_there_is_room(*arguments):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(switch_module, "write_atomically", write_while_there_is_room)
        for _ in range(2):
            outcome = await eventually(lambda: manager.apply(asked), holds=lambda now: now.detail)
            assert outcome.state == "working" and "disk is full" in outcome.detail
    assert (await settle(manager, asked)).state == "verified"
    assert await private().maintain() is None
    assert (copy.root / SWAPPINESS).read_text().strip() == "7"


SPELLINGS = """
import asyncio, pathlib, sys
from opentwine.host.profiles.manager import ProfileManager
from opentwine.schemas.messages.host_steps import ApplyProfile

async def main(folder):
    def manager():
        return ProfileManager(folder, mode="namespace", volumes=folder / "volumes")

    profile = {"name": "tuned", "sysctls": dict(pair.split("=") for pair in sys.argv[2:])}
    for asked in (ApplyProfile(generation=1, profile=profile), ApplyProfile(generation=2)):
        first = manager()
        while (outcome := await first.apply(asked)).state == "working":
            pass
        ports = pathlib.Path("/proc/sys/net/ipv4/ip_local_reserved_ports")
        ports.write_text("99")
        print(outcome.state + outcome.detail, await first.maintain(), await manager().maintain())
        print(ports.read_text().strip())

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


@needs("unshare")
def test_a_sysctl_passes_in_the_kernels_own_spelling(tmp_path):
    sysctls = [
        "net.ipv4.ip_local_reserved_ports=9000,8080,8081",
        "net.ipv4.neigh.lo.retrans_time_ms=1001",
        "net.ipv4.neigh.lo.locktime=101",
        "net.ipv4.tcp_fastopen_key=A-B-c-1",
        "net.ipv6.conf.lo.stable_secret=::1:2",
        "net.ipv4.route.flush=1",
    ]
    printed = run("unshare", "--net", sys.executable, "-c", SPELLINGS, tmp_path, *sysctls)
    verified = "verified None None"
    assert printed.splitlines() == [verified, "8080-8081,9000", verified, "99"]


async def test_a_private_host_takes_port_lists_and_write_only_sysctls(private):
    ports = "net.ipv4.ip_local_reserved_ports"
    for generation, sysctls in enumerate(
        [{ports: "80"}, {ports: "80,90-99", "vm.compact_memory": "1"}, {ports: "80"}, {}]
    ):
        outcome = await settle(private(), request(generation, sysctls=sysctls))
        assert (outcome.state, outcome.detail) == ("verified", "")


@pytest.mark.parametrize(
    ("name", "kept"), [("vm.swappiness", "0"), ("vm.nr_hugepages", "99"), ("vm.swappiness", "300")]
)
async def test_a_number_that_the_kernel_accepts_but_does_not_keep_fails(
    machine, monkeypatch, name, kept
):
    (machine.folder / "proc/sys" / name.replace(".", "/")).write_text(kept)
    monkeypatch.setattr(Kernel, "write", lambda *_: None)
    outcome = await machine.apply(request(1, sysctls={name: "100"}))
    assert (outcome.state, outcome.detail) == ("failed", f"{name} reads '{kept}', not '100'")


async def test_huge_pages_of_all_sizes_together_must_leave_some_memory(private, copy):
    gigantic = copy.root / PAGES.replace("2048", "1048576")
    gigantic.parent.mkdir(parents=True)
    gigantic.write_text("0")
    outcome = await settle(private(memory=2**31), request(1, hugepages={"2Mi": 512, "1Gi": 1}))
    assert "would leave this host no memory" in outcome.detail


async def test_surplus_huge_pages_are_not_drift(machine):
    pages = machine.folder / PAGES
    pages.parent.mkdir(parents=True)
    for name in ("nr_hugepages", "surplus_hugepages"):
        pages.with_name(name).write_text("0")
    assert (await machine.apply(request(1, hugepages={"2Mi": 4}))).state == "verified"
    pages.write_text("6")
    pages.with_name("surplus_hugepages").write_text("2")
    assert (await machine.agent().maintain(), pages.read_text()) == (None, "6")


async def test_an_offline_cpu_is_skipped_and_put_right_when_it_is_back(machine, monkeypatch):
    policies = [machine.folder / CPU / "cpufreq" / f"policy{number}" for number in range(2)]
    for number, policy in enumerate(policies):
        policy.mkdir(parents=True)
        (policy / "affected_cpus").write_text(str(number))
        (policy / "scaling_governor").write_text("schedutil")
    offline, read = {"policy1"}, Kernel.read

    def read_as_cpufreq_does(kernel, path):
        if Path(path).parent.name in offline:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return read(kernel, path)

    async def governors():
        assert await machine.agent().maintain() is None
        return [(policy / "scaling_governor").read_text().strip() for policy in policies]

    monkeypatch.setattr(Kernel, "read", read_as_cpufreq_does)
    outcome = await machine.apply(request(1, cpu=CpuSettings(governor="performance")))
    assert (outcome.state, await governors()) == ("verified", ["performance", "schedutil"])
    offline.clear()
    assert await governors() == ["performance", "performance"]
    offline.add("policy1")
    assert (await machine.apply(request(2))).state == "verified"
    assert await governors() == ["schedutil", "performance"]
    offline.clear()
    assert await governors() == ["schedutil", "schedutil"]
