"""Turns a profile into values for kernel files, writes them, and reads them back."""

import re
from dataclasses import dataclass

from ...schemas.pool import ProfileSpec
from ...schemas.units import KIB, parse_bytes
from .kernel import CPU, Kernel, ProfileError

_SYSCTL = re.compile(r"[\w-]+([./][\w@:+-]+)+", re.ASCII)
_LARGEST_HUGE_SHARE = 0.98
_LONGEST_TICK_MS = 10
# Setting one sysctl of a pair makes the kernel zero the other, so both are saved and restored.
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
class Setting:
    # The setting's name in error messages.
    name: str
    path: str
    value: str


def sysctl_settings(profile: ProfileSpec, kernel: Kernel) -> list[Setting]:
    settings = []
    for name, value in profile.sysctls.items():
        # As with sysctl(8), `net.ipv4.conf.eth0/7.rp_filter` is for the interface `eth0.7`.
        dotted = "." in name.partition("/")[0]
        path = "proc/sys/" + (name.translate(str.maketrans("./", "/.")) if dotted else name)
        if not _SYSCTL.fullmatch(name) or not kernel.exists(path):
            raise ProfileError(f"this host's kernel has no sysctl {name}")
        settings.append(Setting(name, path, " ".join(value.split())))
    return settings


def settings_of(profile: ProfileSpec | None, kernel: Kernel) -> list[Setting]:
    if profile is None:
        return []
    settings = sysctl_settings(profile, kernel)
    huge_bytes = 0
    for size, count in profile.hugepages.items():
        huge_bytes += count * parse_bytes(size)
        path = f"sys/kernel/mm/hugepages/hugepages-{parse_bytes(size) // KIB}kB/nr_hugepages"
        if not kernel.exists(path):
            raise ProfileError(f"this host has no huge pages of {size}")
        # The kernel would take every free page before giving up, leaving none for the agent.
        if huge_bytes > kernel.memory * _LARGEST_HUGE_SHARE:
            raise ProfileError(f"{count} huge pages of {size} would leave this host no memory")
        settings.append(Setting(f"the number of {size} huge pages", path, str(count)))
    if profile.transparent_hugepages:
        path = "sys/kernel/mm/transparent_hugepage/enabled"
        settings.append(Setting("transparent_hugepages", path, profile.transparent_hugepages))
    if profile.cpu.governor:
        settings += [
            Setting("cpu.governor", path, profile.cpu.governor) for path in _governors(kernel)
        ]
    if profile.cpu.turbo is not None:
        settings.append(_turbo(kernel, profile.cpu.turbo))
    return settings


def _governors(kernel: Kernel) -> list[str]:
    paths = kernel.find(f"{CPU}/cpufreq/policy*/scaling_governor")
    online = [
        at for at in paths if kernel.try_read(at.replace("scaling_governor", "affected_cpus"))
    ]
    if not online:
        raise ProfileError("this host has no CPU frequency scaling, so no governor can be set")
    return online


def _turbo(kernel: Kernel, on: bool) -> Setting:
    if kernel.exists(f"{CPU}/intel_pstate/no_turbo"):
        return Setting("cpu.turbo (no_turbo)", f"{CPU}/intel_pstate/no_turbo", str(int(not on)))
    if kernel.exists(f"{CPU}/cpufreq/boost"):
        return Setting("cpu.turbo", f"{CPU}/cpufreq/boost", str(int(on)))
    raise ProfileError("this host's CPU has no turbo switch")


def write_settings(settings: list[Setting], kernel: Kernel) -> None:
    """Writes the settings that differ. Raises `ProfileError` unless all read back as written."""
    refusals: dict[Setting, str] = {}
    # Write twice, because the kernel checks some values against others that come later.
    for _ in range(2):
        for setting in settings:
            refusals.pop(setting, None)
            try:
                if not _is_applied(setting, kernel):
                    kernel.write(setting.path, setting.value)
                    shown = kernel.try_read(setting.path)
                    kernel.last_written[setting.path] = (setting.value, shown)
            except OSError as error:
                refusals[setting] = (
                    f"{setting.name} cannot be set to {setting.value!r}: {error.strerror}"
                )
    faults = [
        refusals.get(setting)
        or f"{setting.name} reads {kernel.try_read(setting.path)!r}, not {setting.value!r}"
        for setting in settings
        if setting in refusals or not _is_applied(setting, kernel)
    ]
    if faults:
        raise ProfileError("; ".join(dict.fromkeys(faults)))


def _is_applied(setting: Setting, kernel: Kernel) -> bool:
    actual = kernel.try_read(setting.path)
    wanted, found = _numbers(setting.value), _numbers(actual or "")
    surplus = setting.path.replace("kB/nr_hugepages", "kB/surplus_hugepages")
    if found and surplus != setting.path and kernel.exists(surplus):
        # The count includes pages that tasks hold beyond the configured pool.
        found[0] -= int(kernel.read(surplus))
    # The kernel lets a write set only the start of a list.
    if actual == setting.value or (wanted and found[: len(wanted)] == wanted):
        return True
    # A sysctl may show a value that it has accepted in another form: it merges ranges, pads keys,
    # and rounds to clock ticks or a power of two. But fewer huge pages are a failure.
    if not setting.path.startswith("proc/sys/") or "nr_hugepages" in setting.path:
        return False
    if kernel.last_written.get(setting.path) != (setting.value, actual):
        return False
    if not wanted or not found or setting.path.endswith("mask"):
        return True
    return len(found) >= len(wanted) and all(map(_is_rounding, wanted, found))


def _is_rounding(wanted: int, found: int) -> bool:
    return wanted > 0 and wanted - _LONGEST_TICK_MS < found < 2 * wanted + _LONGEST_TICK_MS


def _numbers(text: str) -> list[int]:
    """Reads decimal, octal and hexadecimal numbers, as the kernel does. Other text gives []."""
    try:
        return [int(word, 8 if re.fullmatch("-?0[0-7]+", word) else 0) for word in text.split()]
    except ValueError:
        return []
