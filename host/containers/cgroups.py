"""Sets a task's cgroup limits and reads its usage, on cgroup v1 or v2."""

from pathlib import Path
from typing import Any

from ...schemas.task import Resources
from ..driver import Consumption

CGROUP_ROOT = Path("/sys/fs/cgroup")
SLICE = "opentwine.slice"
_PERIOD_MICROSECONDS = 100_000


def is_unified() -> bool:
    return (CGROUP_ROOT / "cgroup.controllers").exists()


def systemd_runs() -> bool:
    return Path("/run/systemd/system").is_dir()


def cgroups_path(container: str) -> str:
    """Without systemd the path is relative, so that the agent's own limits cover its tasks too."""
    if not systemd_runs():
        return f"opentwine-{container}"
    return f"{own_slice(container).name if is_unified() else SLICE}:opentwine:{container}"


def own_slice(container: str) -> Path:
    """Returns the slice around a task's scope on cgroup v2.

    systemd removes an empty scope at once, often before conmon has seen an out-of-memory kill. The
    slice outlives the scope and keeps the count of such kills.
    """
    # In a slice's name, each hyphen is one level.
    return CGROUP_ROOT / SLICE / f"opentwine-{container.replace('-', '_')}.slice"


def limits(resources: Resources) -> dict[str, Any]:
    """The `linux.resources` of the runtime's configuration."""
    settings: dict[str, Any] = {"pids": {"limit": resources.pids}}
    if resources.cpu_milli:
        settings["cpu"] = {
            "shares": min(max(resources.cpu_milli * 1024 // 1000, 2), 262_144),
            # The kernel's smallest quota is one millisecond.
            "quota": max(resources.cpu_milli * _PERIOD_MICROSECONDS // 1000, 1000),
            "period": _PERIOD_MICROSECONDS,
        }
    if resources.memory:
        settings["memory"] = {"limit": resources.memory}
        # `swap` counts memory and swap together, so this allows none.
        if is_unified() or (CGROUP_ROOT / "memory/memory.memsw.limit_in_bytes").exists():
            settings["memory"]["swap"] = resources.memory
    if is_unified():
        # If the limit kills one process, kill them all so that the task restarts cleanly.
        settings["unified"] = {"memory.oom.group": "1"}
    return settings


def scope_properties(stop_timeout: float) -> dict[str, str]:
    """What runc does not tell systemd by itself."""
    # When the host shuts down, systemd stops the task, and by default kills it after 90 s.
    properties = {"TimeoutStopUSec": round(max(stop_timeout, 1) * 1e6)}
    if is_unified():
        # A reload of systemd would otherwise reset the swap limit.
        properties["MemorySwapMax"] = 0
    return {f"org.systemd.property.{name}": f"uint64 {value}" for name, value in properties.items()}


def cgroup_of(pid: int, controller: str) -> Path:
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers if is_unified() else controller in controllers.split(","):
            return CGROUP_ROOT / controllers / path.lstrip("/")
    raise FileNotFoundError(f"this host has no {controller} cgroup")


def unified_cgroup_of(pid: int) -> tuple[str, int]:
    """Its cgroup v2 as a path from `CGROUP_ROOT`, and the cgroup's depth in its hierarchy."""
    path = Path(f"/proc/{pid}/cgroup").read_text().partition("0::/")[2].partition("\n")[0]
    return path if is_unified() else f"unified/{path}", path.count("/") + 1


def consumption(cpu: Path, memory: Path) -> Consumption:
    """Reports memory as the working set, which leaves out inactive file cache."""
    statistics = counters(memory / "memory.stat")
    if is_unified():
        seconds = counters(cpu / "cpu.stat")["usage_usec"] / 1e6
        used = int((memory / "memory.current").read_text()) - statistics["inactive_file"]
    else:
        seconds = int((cpu / "cpuacct.usage").read_text()) / 1e9
        used = int((memory / "memory.usage_in_bytes").read_text())
        used -= statistics["total_inactive_file"]
    return Consumption(seconds, max(used, 0), oom_kills(memory))


def oom_kills(memory: Path) -> int:
    """Returns 0 if the cgroup is gone."""
    try:
        events = counters(memory / ("memory.events" if is_unified() else "memory.oom_control"))
    except OSError:
        return 0
    return events.get("oom_kill", 0)


def counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}
