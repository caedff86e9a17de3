"""Reads the kernel's command line, and changes it by rebooting."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from ..environment import without_settings
from .commands import failure, run


class Boot:
    """Runs the operator's command, which writes the arguments to the boot loader and reboots."""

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
        env = {"TW_KERNEL_ARGS": " ".join(arguments), "TW_OLD_KERNEL_ARGS": " ".join(instead_of)}
        done = run(*self._command, env=without_settings() | env, check=False)
        # If a signal killed the command, that was the shutdown and not a failure.
        if done.returncode > 0:
            raise failure(done)


class SimulatedBoot(Boot):
    """Simulates a reboot by rewriting the command line and boot id in the private copy."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, ())
        if not (root / "proc/cmdline").exists():
            self._boot_with(["ro", "quiet"])

    @property
    def possible(self) -> bool:
        return True

    def reboot(self, arguments: list[str], instead_of: list[str]) -> None:
        self._boot_with(
            [*(word for word in self.arguments() if word not in instead_of), *arguments]
        )

    def _boot_with(self, arguments: list[str]) -> None:
        boot_id = self._root / "proc/sys/kernel/random/boot_id"
        boot_id.parent.mkdir(parents=True, exist_ok=True)
        boot_id.write_text(f"{uuid.uuid4()}\n")
        (self._root / "proc/cmdline").write_text(" ".join(arguments) + "\n")
