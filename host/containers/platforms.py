"""Decides which of an image's platforms this host's CPU can run."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from ...schemas.base import Message

# The kernel's names for architectures, where images use another.
_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "i686": "386",
    "loongarch64": "loong64",
    **dict.fromkeys(("armv6l", "armv7l", "armv8l"), "arm"),
}
# The flags in /proc/cpuinfo that each variant needs, besides those of the variants above it.
_VARIANTS = {
    "amd64": {
        "v1": "",
        "v2": "cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3",
        "v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
        "v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    },
    "arm64": {
        "v8": "",
        "v8.1": "atomics asimdrdm crc32",
        "v8.2": "dcpop",
        "v8.3": "jscvt lrcpc",
        "v8.4": "flagm ilrcpc",
        "v8.5": "frint sb",
        "v9": "sve2",
    },
    "arm": {"v5": "", "v6": "vfp", "v7": "vfpv3", "v8": "crc32"},
}
ARCHITECTURE = _ARCHITECTURES.get(platform.machine(), platform.machine())


class Platform(Message):
    """As in an image index or an image's configuration. An empty field matches any host."""

    os: str = ""
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))


@dataclass(frozen=True)
class Cpu:
    architecture: str
    flags: frozenset[str]

    def __str__(self) -> str:
        supported = [variant for variant, runs in self._variants().items() if runs]
        return "/".join(["linux", self.architecture, *supported[-1:]])

    def _variants(self) -> dict[str, bool]:
        needed: set[str] = set()
        supported = {}
        for variant, flags in _VARIANTS.get(self.architecture, {}).items():
            needed.update(flags.split())
            supported[variant] = needed <= self.flags
        return supported

    def _supports(self, variant: str | None) -> bool | None:
        """Returns None for a variant that is not in the table."""
        name = "v" + variant.removeprefix("v").removesuffix(".0") if variant else None
        return self._variants().get(name) if name else True

    def can_run(self, image: Platform) -> bool:
        """Allows an unknown variant, because some build tools write one that means nothing."""
        architecture = _ARCHITECTURES.get(image.architecture, image.architecture)
        return (
            image.os in ("", "linux")
            and architecture in ("", self.architecture)
            and self._supports(image.variant) is not False
        )

    def surely_runs(self, image: Platform) -> bool:
        return self.can_run(image) and bool(image.architecture and self._supports(image.variant))


def this_cpu() -> Cpu:
    line = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return Cpu(ARCHITECTURE, frozenset(line[1].split() if line else ()))
