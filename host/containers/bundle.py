"""Builds the OCI runtime configuration of one task."""

import resource
from pathlib import Path
from typing import Any

from ...schemas.units import MIB
from ..driver import TaskPlan
from ..environment import STANDARD_PATH
from ..errors import SetupError
from . import cgroups
from .capabilities import capability_sets
from .contents import Contents, hostname_of
from .gpus import DRIVER_FOLDER, GpuAccess
from .paths import ROOT, View, find_account
from .pull import ImageConfig
from .seccomp import default_filter
from .settings import ContainerSettings

_MASKED = [
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys"),
    *("/proc/latency_stats", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"),
    *("/sys/devices/virtual/powercap", "/sys/firmware"),
]
_READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"]
_MOST_OPEN_FILES = 2**20
# In a network namespace of its own, any user may listen on any port, as under Docker.
_PRIVATE_SYSCTLS = {"net.ipv4.ip_unprivileged_port_start": "0"}


def build_bundle(
    plan: TaskPlan,
    image: ImageConfig,
    rootfs: Path,
    tmpfs: Path,
    gpus: GpuAccess,
    settings: ContainerSettings,
) -> dict[str, Any]:
    """Writes the task's files to `rootfs` and `tmpfs`, and returns runc's config.json."""
    view = View(rootfs)
    view.check_kernel_folders()
    account = find_account(view, plan.spec.user or image.user or "")
    workdir = plan.spec.workdir or image.workdir or "/"
    contents = Contents(view, account, workdir, tmpfs)
    logins = [settings.auth_file] if settings.auth_file else []
    contents.place(plan, gpus.files, [*settings.protected, *logins])

    env = {"PATH": STANDARD_PATH, "HOME": account.home}
    env |= {name: value for name, _, value in (line.partition("=") for line in image.env or [])}
    env |= plan.env | gpus.env | contents.env
    if gpus.files:
        env["PATH"] += f":{DRIVER_FOLDER}/bin"
        libraries = (env.get("LD_LIBRARY_PATH"), f"{DRIVER_FOLDER}/lib64")
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    for name, value in env.items():
        # runc refuses this too, but its error quotes the value, which may be a secret.
        if not name or "\0" in name + value:
            raise SetupError(f"the variable {name!r} has no name or holds a NUL character")

    open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MOST_OPEN_FILES)
    allowed_devices = [
        {"allow": True, "access": "rw"} | {key: node[key] for key in ("type", "major", "minor")}
        for node in gpus.devices
    ]
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "cgroup")]
    if plan.network:
        namespaces.append({"type": "network", "path": str(plan.network.namespace)})
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(rootfs), "readonly": plan.spec.read_only},
        "hostname": hostname_of(plan),
        "annotations": cgroups.scope_properties(plan.spec.stop.timeout),
        "process": {
            "args": command_line(plan.command, plan.args, image),
            "env": [f"{name}={value}" for name, value in env.items()],
            "cwd": str(view.resolve(ROOT / workdir)),
            "user": {"uid": account.uid, "gid": account.gid, "additionalGids": account.groups},
            "capabilities": capability_sets(plan.spec, account.uid),
            "noNewPrivileges": True,
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files}],
            # Tasks must not inherit the agent's protection from the out-of-memory killer.
            "oomScoreAdj": max(int(Path("/proc/self/oom_score_adj").read_text()), 0),
        },
        "mounts": [*_kernel_mounts(plan.spec.resources.memory or 64 * MIB), *contents.mounts],
        "linux": {
            "namespaces": namespaces,
            "sysctl": _PRIVATE_SYSCTLS if plan.network else {},
            "cgroupsPath": cgroups.cgroups_path(plan.folders.id),
            "resources": cgroups.limits(plan.spec.resources)
            | {"devices": [{"allow": False, "access": "rwm"}, *allowed_devices]},
            "devices": gpus.devices,
            "seccomp": default_filter(plan.spec.capabilities.add if plan.spec.capabilities else ()),
            "maskedPaths": [*_MASKED, *contents.masked],
            "readonlyPaths": _READ_ONLY,
        },
    }


def command_line(command: list[str], args: list[str], image: ImageConfig) -> list[str]:
    """As in Kubernetes, `command` replaces both the image's entrypoint and its arguments."""
    line = [*command, *args] if command else [*(image.entrypoint or []), *(args or image.cmd or [])]
    if not line:
        raise SetupError("the image has no entrypoint, and the job has no command")
    return line


def _kernel_mounts(shared_memory: int) -> list[dict[str, Any]]:
    restricted = "nosuid noexec nodev"
    table = [
        ("/proc", "proc", restricted),
        ("/dev", "tmpfs", "nosuid mode=755 size=64m"),
        ("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5"),
        # Shared memory counts towards the memory limit, so it needs no limit of its own.
        ("/dev/shm", "tmpfs", f"{restricted} mode=1777 size={shared_memory}"),
        ("/dev/mqueue", "mqueue", restricted),
        ("/sys", "sysfs", f"{restricted} ro"),
        ("/sys/fs/cgroup", "cgroup", f"{restricted} ro"),
    ]
    return [
        {"destination": path, "type": kind, "source": kind, "options": options.split()}
        for path, kind, options in table
    ]
