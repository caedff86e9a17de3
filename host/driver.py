"""The seam between the supervisor and whatever runs a task: plain processes, or containers.

An attempt is prepared once, started once and again after each crash, and torn down once. A driver
keeps nothing in memory that it cannot rebuild from a `TaskPlan` and a `Handle`, because tasks
outlive the agent. Every method is safe to repeat, and none may block the event loop for long.

Output goes to `plan.log_file` in conmon's k8s-file format, so that one reader serves both drivers:
`2026-01-02T03:04:05.123456789+00:00 stdout F text`, with `P` for a line that is not finished.
Older parts are `output.log.1` (the newest), `output.log.2` and so on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..schemas.task import TaskSpec

LOG_NAME = "output.log"
ENDPOINTS_NAME = "endpoints.json"

# What finds a started task again. It is kept as JSON.
Handle = dict[str, str | int | float | None]


class SetupError(Exception):
    """A task cannot be prepared or started. The text is shown to its owner: no secrets."""


@dataclass(frozen=True)
class TaskFolders:
    """Enough to clean up after an attempt, even one that never started."""

    # Unique on the machine, also among several agents; only [a-z0-9._-].
    id: str
    # The attempt's folder, made by the supervisor and removed by it after `tear_down`.
    # The driver owns everything in it but `attempt.json`.
    root: Path
    # Made by the supervisor. It outlives the attempt.
    logs: Path

    @property
    def log_file(self) -> Path:
        return self.logs / LOG_NAME


@dataclass(frozen=True)
class TaskFile:
    """A rendered `files` entry or a secret. The driver keeps it inside the task's own folders."""

    # As the spec names it; not yet checked for `..` or links.
    path: str
    content: bytes = field(repr=False)
    mode: int = 0o644
    secret: bool = False


@dataclass(frozen=True)
class VolumeMount:
    name: str
    # Exists already. The driver gives it to `owner` (else the task's user) while it is empty.
    source: Path
    # The spec's `path`.
    path: str
    owner: str | None = None
    size: int = 0


@dataclass(frozen=True)
class TaskPlan:
    """One attempt, with every placeholder and template resolved."""

    folders: TaskFolders
    # For `image`, `user`, `resources`, `host_mounts` and `logs`.
    spec: TaskSpec
    image_digest: str | None
    command: list[str]
    args: list[str]
    # The spec's, its secrets, and those that describe the task. The driver adds PATH and HOME
    # where they are missing, and TW_ENDPOINTS_FILE. It passes on nothing of the agent's own.
    env: dict[str, str] = field(repr=False)
    files: list[TaskFile]
    volumes: list[VolumeMount]
    # Positions in the host's list of GPUs.
    gpus: list[int]
    # Holds ENDPOINTS_NAME, which is replaced by renaming: mount the folder, read-only.
    endpoints_folder: Path | None


@dataclass(frozen=True)
class Exit:
    # 128 + N for signal N. None if it is not known, as after a power cut.
    code: int | None
    out_of_memory: bool = False


@dataclass(frozen=True)
class Consumption:
    # Since the task started.
    cpu_seconds: float
    memory: int


@dataclass(frozen=True)
class ExecCommand:
    """What the agent spawns, in a session of its own, to run a command inside a task.

    Its standard streams and exit code are the command's. To end it early, the agent sends SIGTERM
    to its process group, and SIGKILL a moment later.
    """

    argv: list[str]
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    uid: int | None = None
    gid: int | None = None


class Driver(Protocol):
    async def prepare(self, plan: TaskPlan) -> None:
        """Makes the root filesystem and places the files. Raises `SetupError` or `OSError`.

        The slot's older attempt may still be running on the same volumes. It is called again
        after a boot, and before each new try at a start that failed.
        """

    async def start(self, plan: TaskPlan) -> Handle:
        """Starts the task, detached from the agent. Raises `SetupError` or `OSError`.

        `handle["pid"]` is the task's first process as the host sees it. It is never called while
        an earlier run is alive, and `kill` is called first if the agent died during a start.
        """

    async def attach(self, plan: TaskPlan, handle: Handle) -> bool:
        """Whether a task that an earlier agent started, in this boot, is still running."""

    async def wait(self, plan: TaskPlan, handle: Handle) -> Exit:
        """Returns once no process of this run is left; at once if so already. Can be cancelled."""

    async def signal(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        """Asks the task to stop. Does nothing if it has exited."""

    async def kill(self, folders: TaskFolders) -> None:
        """Kills every process of the attempt, if there is any, and returns when they are gone."""

    async def exec_command(
        self, plan: TaskPlan, handle: Handle, command: Sequence[str]
    ) -> ExecCommand:
        """How to run `command` inside the task, as its user and with its environment."""

    async def usage(self, plan: TaskPlan, handle: Handle) -> Consumption | None:
        """None if it has exited. Called about once per heartbeat interval."""

    async def tear_down(self, folders: TaskFolders) -> None:
        """Kills what is left and undoes `prepare`, so that `folders.root` can simply be removed."""
