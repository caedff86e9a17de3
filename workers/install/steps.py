"""An installer first makes a plan, which changes nothing. `--dry-run` stops there."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...host.containers.cgroups import systemd_runs
from ...host.files import write_atomically
from ...schemas.errors import Refusal, Unavailable

# What systemd gives a service, whatever the PATH of the shell that installs it.
SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Step:
    description: str
    # It may return a sentence about what it found or did.
    run: Callable[[], object]


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    # What keeps the plan from running on this machine, each with its remedy.
    obstacles: list[str] = field(default_factory=list)
    # The steps put here what the user needs afterwards.
    results: dict[str, str] = field(default_factory=dict)

    def add(self, description: str, run: Callable[[], object]) -> None:
        self.steps.append(Step(description, run))

    def folder(self, path: Path, mode: int, owner: str = "root") -> None:
        def make() -> None:
            path.mkdir(mode, parents=True, exist_ok=True)
            path.chmod(mode)
            shutil.chown(path, owner, owner)

        if not has(path, mode, owner):
            self.add(f"make the folder {path}, for {owner}", make)

    def file(self, path: Path, content: str, mode: int = 0o644, detail: str = "") -> None:
        """Adds a step unless the file has this content and mode."""
        if read(path) != content:
            description = f"write {path}{f' ({detail})' if detail else ''}"
            self.add(description, lambda: write_atomically(path, content.encode(), mode))
        elif path.stat().st_mode & 0o777 != mode:
            self.add(f"change the mode of {path} to {mode:o}", lambda: path.chmod(mode))


def new_plan() -> Plan:
    plan = Plan()
    if os.geteuid() != 0:
        plan.obstacles.append("it needs root: run it with sudo")
    if not systemd_runs():
        plan.obstacles.append(
            "this machine does not run systemd: use `tw dev` to try OpenTwine, "
            "or start `tw server`, `tw scheduler` and `tw agent` with a supervisor of your own"
        )
    return plan


def has(path: Path, mode: int, owner: str) -> bool:
    try:
        return path.stat().st_mode & 0o777 == mode and path.owner() == owner
    except (OSError, KeyError):
        return False


def read(path: Path) -> str | None:
    try:
        return path.read_text()
    except FileNotFoundError:
        return None
    except PermissionError:
        raise Refusal(f"only root may read {path}: run this with sudo") from None
    except (OSError, UnicodeDecodeError) as error:
        raise Refusal(f"{path} cannot be read: {error}") from None


def program_folder() -> Path:
    """Where this Python's `tw` is. The units start it from there."""
    return Path(sys.executable).parent


def run(*command: str | Path, **options: Any) -> str:
    """Returns the command's output. If it fails, the error has its last lines."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd="/", **options
        )
    except OSError as error:
        raise Unavailable(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = "\n".join((done.stderr or done.stdout).strip().splitlines()[-10:])
        raise Unavailable(f"{name} exited with {done.returncode}: {said}")
    return str(done.stdout)
