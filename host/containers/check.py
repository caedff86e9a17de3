"""Checks whether this host can run containers."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from ..files import nearest_existing
from . import cgroups
from .mounts import mount, on_btrfs, unmount
from .settings import ContainerSettings

_TOOLS = ("runc", "conmon", "skopeo", "umoci")
# Recursive read-only mounts need this version.
_OLDEST_KERNEL = (5, 12)


def missing_for_containers(folder: Path, settings: ContainerSettings | None = None) -> list[str]:
    """Returns a sentence for each unmet requirement. `folder` is the agent's folder."""
    missing = [f"{tool} is not installed" for tool in _TOOLS if not shutil.which(tool)]
    if tuple(map(int, re.findall("[0-9]+", os.uname().release)[:2])) < _OLDEST_KERNEL:
        missing.append(f"Linux {os.uname().release} is older than 5.12")
    missing += [f"the {name} cgroup controller is off" for name in _missing_controllers()]
    if cgroups.systemd_runs() and not shutil.which("systemd-run"):
        missing.append("systemd-run is not installed")
    if os.geteuid() != 0:
        missing.append("the agent does not run as root")
    else:
        missing += _storage_problems(nearest_existing(folder))
    return missing + _settings_problems(settings or ContainerSettings())


def _missing_controllers() -> list[str]:
    if cgroups.is_unified():
        present = (cgroups.CGROUP_ROOT / "cgroup.controllers").read_text().split()
        return [name for name in ("cpu", "memory", "pids") if name not in present]
    needed = ("cpu", "cpuacct", "memory", "pids", "devices")
    return [name for name in needed if not (cgroups.CGROUP_ROOT / name / "tasks").exists()]


def _storage_problems(folder: Path) -> list[str]:
    if on_btrfs(folder):
        return [] if shutil.which("btrfs") else ["btrfs-progs is not installed"]
    try:
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            for name in ("lower", "upper", "work", "root"):
                Path(trial, name).mkdir()
            # Use the descriptor's path, so that no character needs escaping in the options.
            opened = os.open(trial, os.O_PATH)
            try:
                at = f"/proc/self/fd/{opened}"
                options = f"lowerdir={at}/lower,upperdir={at}/upper,workdir={at}/work"
                mount("overlay", Path(trial, "root"), "overlay", options=options)
            finally:
                os.close(opened)
            unmount(Path(trial, "root"))
    except OSError as error:
        return [f"{folder} is not on btrfs, and overlayfs does not work there ({error.strerror})"]
    return []


def _settings_problems(settings: ContainerSettings) -> list[str]:
    if settings.auth_file:
        try:
            json.loads(settings.auth_file.read_bytes())
        except OSError as error:
            return [f"the registry logins in {settings.auth_file} cannot be read: {error.strerror}"]
        except ValueError:
            return [f"the registry logins in {settings.auth_file} are not JSON"]
    return []
