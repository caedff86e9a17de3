"""The kernel's command line, which only a reboot changes."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from .commands import failure, run


class Boot:
    """The operator's command puts the arguments into the boot loader, and reboots."""

    def __init__(self, root: Path, command: Sequence[str]) -> None:
        self._root = root
        self._command = command

    @property
    def possible(self) -> bool:
        return bool(self._command)

    def id(self) -> str:
        return (self._root / "proc/sys/kernel/random/boot_id").read_text().strip()

    def arguments(self) -> list[str]:
        return (self._root / "proc/cmdline").read_text().split()

    def reboot(self, arguments: list[str], instead_of: list[str]) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith("TW_")}
        env |= {"TW_KERNEL_ARGS": " ".join(arguments), "TW_OLD_KERNEL_ARGS": " ".join(instead_of)}
        done = run(*self._command, env=env, check=False)
        # Death by a signal is the shutdown itself.
        if done.returncode > 0:
            raise failure(done)


class SimulatedBoot(Boot):
    """Rewrites the private copy's command line and boot id. It runs nothing."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, ())
        if not (root / "proc/cmdline").exists():
            self._come_up(["ro", "quiet"])

    @property
    def possible(self) -> bool:
        return True

    def reboot(self, arguments: list[str], instead_of: list[str]) -> None:
        self._come_up([*(word for word in self.arguments() if word not in instead_of), *arguments])

    def _come_up(self, arguments: list[str]) -> None:
        boot_id = self._root / "proc/sys/kernel/random/boot_id"
        boot_id.parent.mkdir(parents=True, exist_ok=True)
        boot_id.write_text(f"{uuid.uuid4()}\n")
        (self._root / "proc/cmdline").write_text(" ".join(arguments) + "\n")
