"""Turns a profile into values for kernel files, writes them, and reads them back."""

import contextlib
import re
from dataclasses import dataclass

from ...schemas.pool import ProfileSpec
from ...schemas.units import KIB, parse_bytes
from .kernel import CPU, Kernel, ProfileError

_SYSCTL = re.compile(r"[\w-]+([./][\w@:+-]+)+", re.ASCII)
_LARGEST_HUGE_SHARE = 0.98
# Setting one of a pair zeroes the other, and only setting that other one again undoes it.
_PAIRS = [
    ("dirty_bytes", "dirty_ratio"),
    ("dirty_background_bytes", "dirty_background_ratio"),
    ("overcommit_kbytes", "overcommit_ratio"),
]
PARTNERS = {
    f"proc/sys/vm/{one}": f"proc/sys/vm/{other}"
    for pair in _PAIRS
    for one, other in (pair, pair[::-1])
}


@dataclass(frozen=True)
class Knob:
    # What the profile calls it.
    name: str
    path: str
    value: str


def sysctl_knobs(profile: ProfileSpec, kernel: Kernel) -> list[Knob]:
    knobs = []
    for name, value in profile.sysctls.items():
        # As with sysctl(8), `net.ipv4.conf.eth0/7.rp_filter` is for the interface `eth0.7`.
        dotted = "." in name.partition("/")[0]
        path = "proc/sys/" + (name.translate(str.maketrans("./", "/.")) if dotted else name)
        if not _SYSCTL.fullmatch(name) or not kernel.exists(path):
            raise ProfileError(f"this host's kernel has no sysctl {name}")
        knobs.append(Knob(name, path, " ".join(value.split())))
    return knobs


def knobs_of(profile: ProfileSpec | None, kernel: Kernel) -> list[Knob]:
    if profile is None:
        return []
    knobs = sysctl_knobs(profile, kernel)
    for size, count in profile.hugepages.items():
        path = f"sys/kernel/mm/hugepages/hugepages-{parse_bytes(size) // KIB}kB/nr_hugepages"
        if not kernel.exists(path):
            raise ProfileError(f"this host has no huge pages of {size}")
        # The kernel would take every free page before it gave up, and starve the agent.
        if count * parse_bytes(size) > kernel.memory * _LARGEST_HUGE_SHARE:
            raise ProfileError(f"{count} huge pages of {size} would leave this host no memory")
        knobs.append(Knob(f"the number of {size} huge pages", path, str(count)))
    if profile.transparent_hugepages:
        path = "sys/kernel/mm/transparent_hugepage/enabled"
        knobs.append(Knob("transparent_hugepages", path, profile.transparent_hugepages))
    if profile.cpu.governor:
        knobs += [Knob("cpu.governor", path, profile.cpu.governor) for path in _governors(kernel)]
    if profile.cpu.turbo is not None:
        knobs.append(_turbo(kernel, profile.cpu.turbo))
    return knobs


def _governors(kernel: Kernel) -> list[str]:
    paths = kernel.find(f"{CPU}/cpufreq/policy*/scaling_governor")
    online = [at for at in paths if kernel.read(at.replace("scaling_governor", "affected_cpus"))]
    if not online:
        raise ProfileError("this host has no CPU frequency scaling, so it takes no governor")
    return online


def _turbo(kernel: Kernel, on: bool) -> Knob:
    if kernel.exists(f"{CPU}/intel_pstate/no_turbo"):
        return Knob("cpu.turbo (no_turbo)", f"{CPU}/intel_pstate/no_turbo", str(int(not on)))
    if kernel.exists(f"{CPU}/cpufreq/boost"):
        return Knob("cpu.turbo", f"{CPU}/cpufreq/boost", str(int(on)))
    raise ProfileError("this host's CPU has no turbo switch")


def turn(knobs: list[Knob], kernel: Kernel) -> None:
    """Writes those that differ, and raises unless all then read back as written."""
    refusals: dict[Knob, str] = {}
    # Twice, because the kernel checks some values against others that come later.
    for _ in range(2):
        for knob in knobs:
            refusals.pop(knob, None)
            try:
                if not _holds(knob, kernel):
                    kernel.write(knob.path, knob.value)
            except OSError as error:
                refusals[knob] = f"{knob.name} cannot be set to {knob.value!r}: {error.strerror}"
    faults = [
        refusals.get(knob) or f"{knob.name} reads {kernel.read(knob.path)!r}, not {knob.value!r}"
        for knob in knobs
        if knob in refusals or not _holds(knob, kernel)
    ]
    if faults:
        raise ProfileError("; ".join(dict.fromkeys(faults)))


def _holds(knob: Knob, kernel: Kernel) -> bool:
    actual = kernel.read(knob.path)
    with contextlib.suppress(ValueError):
        # The kernel reads numbers in any base, and takes the first few of a list.
        if wanted := [_number(word) for word in knob.value.split()]:
            return [_number(word) for word in actual.split()][: len(wanted)] == wanted
    return actual == knob.value


def _number(word: str) -> int:
    return int(word, 8 if re.fullmatch("0[0-7]+", word) else 0)
