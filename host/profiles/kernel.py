"""Reads and writes the files under /proc/sys and /sys, or a private copy of them."""

import contextlib
import errno
import os
import re
from pathlib import Path

CPU = "sys/devices/system/cpu"
ONLY_IN_THE_FIRST_NAMESPACE = Path("/proc/sys/net/core/netdev_max_backlog")
_SIMULATED_CPUFREQ = {
    "boost": "1",
    "policy0/affected_cpus": "0",
    "policy0/scaling_governor": "schedutil",
    "policy0/scaling_available_governors": "conservative ondemand powersave performance schedutil",
}
_INTEGER = re.compile(r"-?(0x[0-9a-f]+|[0-9]+)")


class ProfileError(Exception):
    """A profile cannot be applied. The text says which setting failed and why."""


class Kernel:
    """Paths are relative, such as `proc/sys/vm/swappiness`."""

    def __init__(self, root: Path, memory: int | None = None) -> None:
        self.root = root
        self.memory = memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # For each file, the value last written, and what the file showed right after that.
        self.last_written: dict[str, tuple[str, str | None]] = {}

    def read(self, path: str) -> str:
        """For a choice such as `always [madvise] never`, returns the selected word."""
        text = " ".join(self._file(path).read_text().split())
        chosen = re.search(r"\[(\S+)\]", text) if path.startswith("sys/") else None
        return chosen[1] if chosen else text

    def try_read(self, path: str) -> str | None:
        """Returns None for a file that is write-only, not set yet, or an offline CPU's."""
        try:
            return self.read(path)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EIO, errno.EBUSY):
                return None
            raise

    def write(self, path: str, value: str) -> None:
        file = os.open(self._file(path), os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(file, f"{value}\n".encode())
        finally:
            os.close(file)

    def exists(self, path: str) -> bool:
        return self._file(path).is_file()

    def find(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self.root)) for path in self.root.glob(pattern))

    def _file(self, path: str) -> Path:
        return self.root / path


def _takes_integers(path: str) -> bool:
    # These take lists such as `1,3-5` or hexadecimal masks, which can look like one integer.
    if path.endswith(("reserved_ports", "mask", "_bitmap")) or not Path("/", path).is_file():
        return False
    words = (Kernel(Path("/")).try_read(path) or "").split()
    return bool(words) and all(map(_INTEGER.fullmatch, words))


class PrivateKernel(Kernel):
    """Copies each file from the machine when it is first used, and never writes to the machine.

    Like the kernel, it refuses unknown and read-only settings, text in place of a number, and a
    choice that is not listed.
    """

    def __init__(self, root: Path, memory: int | None = None) -> None:
        super().__init__(root, memory)
        if root.resolve() == Path("/"):
            raise ValueError("a private copy of /proc/sys and /sys needs a folder of its own")
        machine = Kernel(Path("/"))
        policies = machine.find(f"{CPU}/cpufreq/policy*/scaling_governor")
        for path in policies:
            self._file(path)
        for name, value in _SIMULATED_CPUFREQ.items():
            if name == "boost" or not policies:
                self._seed(f"{CPU}/cpufreq/{name}", f"{value}\n")

    def write(self, path: str, value: str) -> None:
        file = self._file(path)
        before = file.read_text()
        if not file.stat().st_mode & 0o200:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        words = before.replace("[", "").replace("]", "").split()
        if path.startswith("sys/") and "[" in before:
            valid = value in words
            value = " ".join(f"[{word}]" if word == value else word for word in words)
        elif path.endswith("/scaling_governor"):
            valid = value in self.read(path.replace("_governor", "_available_governors")).split()
        elif _takes_integers(path):
            valid = bool(value.split()) and all(map(_INTEGER.fullmatch, value.split()))
            value = " ".join((*value.split(), *words[len(value.split()) :]))
        else:
            valid = True
        if not valid:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        file.write_text(f"{value}\n")

    def _file(self, path: str) -> Path:
        original = Path("/", path)
        if not (self.root / path).exists() and original.is_file():
            text = ""
            with contextlib.suppress(OSError):  # See `try_read`.
                text = original.read_text()
            self._seed(path, text, writable=bool(original.stat().st_mode & 0o200))
        return self.root / path

    def _seed(self, path: str, text: str, *, writable: bool = True) -> None:
        file = self.root / path
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            file.chmod(0o644 if writable else 0o444)


class NamespaceKernel(PrivateKernel):
    """For a test host in a network namespace: `net.*` is real, and the rest is private."""

    def __init__(self, root: Path, memory: int | None = None) -> None:
        if ONLY_IN_THE_FIRST_NAMESPACE.exists():
            raise ValueError("this process has no network namespace of its own")
        super().__init__(root, memory)

    def write(self, path: str, value: str) -> None:
        if self._is_real(path):
            Kernel.write(self, path, value)
        else:
            super().write(path, value)

    def _file(self, path: str) -> Path:
        return Path("/", path) if self._is_real(path) else super()._file(path)

    @staticmethod
    def _is_real(path: str) -> bool:
        # Some connection tracking settings appear in every namespace but affect the whole machine.
        return path.startswith("proc/sys/net/") and "/nf_" not in path
