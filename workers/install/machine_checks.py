"""The checks of `tw doctor` that servers and hosts share: their units and their disks."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ...host.containers.cgroups import systemd_runs
from . import units
from .findings import Finding, ok, problem, warning
from .layout import Layout
from .steps import read

_GIB = 2**30


def check_unit(layout: Layout, unit: str, installer: str) -> Iterator[Finding]:
    file, again = units.file_of(unit), f"Run `tw install {installer}`."
    text = read(layout.units / file)
    if text is None:
        yield problem(unit, "it is not installed", again)
        return
    if text != units.text_of(file):
        remedy = f"{again} Keep changes of your own in `systemctl edit {file}`."
        yield warning(unit, "its file is not this release's", remedy)
    if unit not in units.enabled(layout, file):
        yield problem(unit, "it will not start at boot", f"Run `systemctl enable {unit}`.")
    if not systemd_runs():
        yield problem(unit, "systemd does not run", "Boot this machine with systemd.")
    elif (state := units.state_of(unit))["ActiveState"] != "active":
        remedy = f"Run `systemctl start {unit}`. If it stops again, read `journalctl -u {unit}`."
        yield problem(unit, f"it is {state['ActiveState']} ({state['SubState']})", remedy)
    elif units.is_outdated(layout, unit):
        yield warning(unit, "its program or settings have changed since it started", again)
    else:
        yield ok(unit, "it is active")


def check_disk(folder: Path, remedy: str) -> Finding:
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    message = f"{usage.free / _GIB:.1f} GiB are free for {folder}"
    if usage.free < _GIB / 4:
        return problem("disk", message, remedy)
    if usage.free < min(usage.total / 10, 20 * _GIB):
        return warning("disk", message, remedy)
    return ok("disk", message)
