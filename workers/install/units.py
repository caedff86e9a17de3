"""The systemd units: writing, starting and removing them."""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib import resources
from pathlib import Path

import psutil

from ...schemas.errors import Refusal, Unavailable
from .layout import Layout
from .steps import Plan, program_folder, read, run

AGENT = "opentwine-agent.service"
SERVER = "opentwine-server.service"
BROKER = "opentwine-broker.service"
SCHEDULER = "opentwine-scheduler@.service"
POSTGRES = "opentwine-postgres.service"
TEMPORAL = "opentwine-temporal.service"
TEMPORAL_SOCKET = "opentwine-temporal.socket"
BACKUP = "opentwine-backup.service"
BACKUP_TIMER = "opentwine-backup.timer"
# In the order in which they are stopped.
OF_SERVER = (BACKUP_TIMER, BACKUP, SCHEDULER, BROKER, SERVER, TEMPORAL_SOCKET, TEMPORAL, POSTGRES)

_PACKAGE = Path(__file__).parents[2]
# The units' ProtectHome and PrivateTmp hide these from the control plane.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
# On a busy machine a service may miss a deadline of its own, and then start at the next try.
_MOST_RESTARTS = 2
REINSTALL = (
    "in a clone, run `/usr/bin/python3 -m venv /opt/opentwine` and "
    "`/opt/opentwine/bin/pip install -c requirements.txt .`, and use /opt/opentwine/bin/tw"
)


def text_of(unit: str) -> str:
    shipped = resources.files(__package__).joinpath("systemd", unit).read_text()
    return shipped.replace("/opt/opentwine/bin/", f"{program_folder()}/")


def is_hidden(path: Path) -> bool:
    return any(each.is_relative_to(top) for each in (path, path.resolve()) for top in _HIDDEN)


def check_program(plan: Plan, *, sandboxed: bool) -> None:
    folder = program_folder()
    hidden = [path for path in (folder / "python", _PACKAGE) if sandboxed and is_hidden(path)]
    if hidden:
        plan.obstacles.append(f"the services may not read {hidden[0].resolve()}: {REINSTALL}")
    elif not (folder / "tw").exists() or not re.fullmatch(r"[\w./+-]+", str(folder)):
        plan.obstacles.append(f"a unit cannot start {folder / 'tw'}: {REINSTALL}")


def scheduler_of(shard: str) -> str:
    return SCHEDULER.replace("@", f"@{shard}")


def shard_of(unit: str) -> str:
    return unit.partition("@")[2].removesuffix(".service")


def file_of(unit: str) -> str:
    return re.sub(r"@.*\.", "@.", unit)


def enabled(layout: Layout, *files: str) -> list[str]:
    """Those of the units, and of a template's instances, that start at boot."""
    found = sorted({link.name for link in layout.units.glob("*.wants/opentwine-*")})
    return [unit for file in files for unit in found if file_of(unit) == file]


def write(plan: Plan, layout: Layout, files: Iterable[str]) -> None:
    for file in files:
        text = text_of(file)
        if (before := read(layout.units / file)) and before != text:
            plan.file(layout.config / f"{file}.previous", before, 0o600)
        plan.file(layout.units / file, text)


def remove(plan: Plan, layout: Layout, files: Iterable[str]) -> None:
    def disable_and_delete(file: str) -> None:
        systemctl("stop", file.replace("@", "@*"))
        systemctl("disable", file, *enabled(layout, file))
        (layout.units / file).unlink()
        systemctl("daemon-reload")

    for file in files:
        if (layout.units / file).exists():
            plan.add(f"stop and remove {file}", lambda file=file: disable_and_delete(file))  # type: ignore[misc]


def systemctl(*arguments: str) -> str:
    return run("systemctl", *arguments)


def state_of(unit: str) -> dict[str, str]:
    names = "ActiveState,SubState,MainPID,InvocationID,NRestarts,StatusText,Result"
    lines = systemctl("show", f"--property={names}", unit).splitlines()
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


@cache
def _newest_module() -> Path:
    found = os.walk(_PACKAGE, followlinks=True)
    modules = (Path(at, name) for at, _, names in found for name in names if name.endswith(".py"))
    return max(modules, key=os.path.getmtime)


def is_outdated(layout: Layout, unit: str) -> bool:
    """Whether the unit's process started before its program or its settings last changed."""
    try:
        # Process 0 stands for none.
        started = psutil.Process(int(state_of(unit).get("MainPID", 0)) or -1).create_time()
    except (psutil.Error, ValueError):
        return False
    inputs = [layout.units / file_of(unit), *layout.units.glob(f"{file_of(unit)}.d/*.conf")]
    if unit == POSTGRES:
        inputs += [layout.tools / "bin/postgres"]
    elif unit == TEMPORAL:
        inputs += [_newest_module(), *layout.temporal_tls.glob("*")]
    elif unit == AGENT:
        inputs += [_newest_module(), layout.agent_env, layout.agent_ca]
    else:
        inputs += [_newest_module(), layout.control_env, *layout.temporal_tls.glob("*")]
    # The start time is rounded down by up to a second, with the time of the boot.
    return any(path.lstat().st_mtime > started + 1 for path in inputs if path.exists())


def start(layout: Layout, units: Sequence[str]) -> str:
    """Enables and starts the units, and restarts those that are out of date."""
    systemctl("daemon-reload")
    outdated = [unit for unit in units if is_outdated(layout, unit)]
    systemctl("enable", *units)
    if outdated:
        systemctl("restart", *outdated)
    systemctl("start", *units)
    return f"restarted {', '.join(outdated)}" if outdated else ""


def last_lines(unit: str) -> str:
    return run("journalctl", "--unit", unit, "--lines=8", "--output=cat", "--quiet").strip()


def wait_until(check: Callable[[], object], units: Sequence[str], timeout: float) -> None:
    """Repeats `check` while it raises `Unavailable`. Gives up early if a unit keeps exiting."""
    deadline = time.monotonic() + timeout
    before = {unit: int(state_of(unit)["NRestarts"]) for unit in units}
    while True:
        began = time.monotonic()
        try:
            check()
            complaint = ""
        except Unavailable as error:
            complaint = str(error)
        for unit in units:
            state = state_of(unit)
            restarts = int(state["NRestarts"]) - before[unit]
            if state["ActiveState"] == "failed" or restarts > _MOST_RESTARTS:
                raise Refusal(f"{unit} does not stay up. Its log ends with:\n{last_lines(unit)}")
            if state["ActiveState"] != "active":
                complaint = complaint or f"{unit} is {state['ActiveState']}"
        if not complaint:
            return
        if time.monotonic() > deadline:
            logs = "".join(f"\nThe log of {unit} ends with:\n{last_lines(unit)}" for unit in units)
            raise Unavailable(f"gave up after {timeout:g} s: {complaint}{logs}")
        # On a slow machine, most of the processor must be left to the services that are starting.
        time.sleep(min(1 + 3 * (time.monotonic() - began), 15))
