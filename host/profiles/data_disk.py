"""The filesystem that holds the host's volumes."""

import os
import shutil
from pathlib import Path
from typing import Protocol

from ..files import nearest_existing
from .commands import run
from .kernel import ProfileError

_FORCE = {"btrfs": "-f", "xfs": "-f", "ext4": "-F"}
_NOTHING_FOUND = 2


class DataDisk(Protocol):
    def mount(self) -> None:
        """Mounts the device at the volumes' folder, if the device has a filesystem."""

    def kind(self) -> str | None:
        """Returns the type of the filesystem that the volumes are on now."""

    def check(self, kind: str) -> None:
        """Raises `ProfileError` if `format` would be refused."""

    def format(self, kind: str) -> None: ...


class Device:
    """The one block device that the operator has given to the agent to format."""

    def __init__(self, device: Path, volumes: Path) -> None:
        self._device = device
        self._volumes = volumes

    def mount(self) -> None:
        if self._is_mounted() or (found := self._signature()) not in _FORCE:
            return
        _require_no_volumes(self._volumes, f"mount {self._device} over {self._volumes}")
        self._volumes.mkdir(parents=True, exist_ok=True)
        mode = self._volumes.stat().st_mode
        # Make the mount point immutable, so no task gets an empty volume if the device is missing.
        run("chattr", "+i", self._volumes, check=False)
        mount = ("mount", "-t", found, self._device, self._volumes, "-o")
        # XFS enforces volumes' sizes only with project quotas, which not every kernel has.
        if found != "xfs" or run(*mount, "nosuid,nodev,prjquota", check=False).returncode:
            run(*mount, "nosuid,nodev")
        self._volumes.chmod(mode & 0o777)

    def kind(self) -> str | None:
        return self._signature() if self._is_mounted() else None

    def check(self, kind: str) -> None:
        if not shutil.which(f"mkfs.{kind}"):
            raise ProfileError(f"mkfs.{kind} is not installed")
        if (found := self._signature()) and found not in _FORCE:
            raise ProfileError(f"{self._device} holds {found}: wipe it to let the agent use it")
        self.mount()
        _require_no_volumes(self._volumes, f"change the filesystem to {kind}")

    def format(self, kind: str) -> None:
        self.check(kind)
        if self._is_mounted():
            run("umount", self._volumes)
        try:
            try:
                os.close(os.open(self._device, os.O_RDONLY | os.O_EXCL))
            except OSError as error:
                raise ProfileError(f"{self._device} is in use: {error.strerror}") from None
            run("wipefs", "--all", self._device)
            run(f"mkfs.{kind}", "-q", _FORCE[kind], self._device)
        finally:
            self.mount()

    def _is_mounted(self) -> bool:
        if not os.path.ismount(self._volumes):
            return False
        source = run("findmnt", "-nv", "-o", "SOURCE", "--mountpoint", self._volumes).stdout.strip()
        if Path(source).resolve() != self._device.resolve():
            raise ProfileError(f"{self._volumes} is on {source}, not on {self._device}")
        return True

    def _signature(self) -> str:
        """Returns what the device contains, or "" if it is certainly blank."""
        if not self._device.is_block_device():
            raise ProfileError(f"the data device {self._device} is not a block device")
        probe = run("blkid", "--probe", "--output", "export", self._device, check=False)
        if probe.returncode == _NOTHING_FOUND and not probe.stderr:
            return ""
        tags = dict(line.partition("=")[::2] for line in probe.stdout.splitlines())
        if probe.returncode:
            raise ProfileError(f"cannot tell what {self._device} holds: {probe.stderr.strip()}")
        return "a partition table" if "PTTYPE" in tags else tags.get("TYPE", "")


class NoDevice:
    """Without a data device, the volumes must already be on the profile's type of filesystem."""

    def __init__(self, volumes: Path) -> None:
        self._volumes = volumes

    def mount(self) -> None:
        pass

    def kind(self) -> str | None:
        folder = nearest_existing(self._volumes)
        return run("findmnt", "-n", "-o", "FSTYPE", "--target", folder).stdout.split()[-1]

    def check(self, kind: str) -> None:
        raise ProfileError(f"the agent was given no data device on which to make {kind}")

    def format(self, kind: str) -> None:
        self.check(kind)


class SimulatedDevice:
    """Records the filesystem type in a file. Like `Device`, it refuses while volumes exist."""

    def __init__(self, file: Path, volumes: Path) -> None:
        self._file = file
        self._volumes = volumes

    def mount(self) -> None:
        pass

    def kind(self) -> str | None:
        return self._file.read_text().strip() if self._file.exists() else None

    def check(self, kind: str) -> None:
        _require_no_volumes(self._volumes, f"change the filesystem to {kind}")

    def format(self, kind: str) -> None:
        self.check(kind)
        self._file.write_text(f"{kind}\n")


def _require_no_volumes(volumes: Path, action: str) -> None:
    for entry in volumes.iterdir() if volumes.exists() else ():
        if entry.name != "lost+found" or any(entry.iterdir()):
            raise ProfileError(f"cannot {action} while it holds a volume ({entry.name})")
