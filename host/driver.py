"""The interface that the process driver and the container driver implement.

An attempt is prepared, started, restarted after each crash, and finally torn down. Tasks outlive
the agent, so a driver must be able to rebuild its state from a `TaskPlan` and a `Handle`.
Every method is safe to repeat, and none may block the event loop for long.

Output goes to `plan.log_file` in conmon's k8s-file format, so that one reader serves both drivers:
`2026-01-02T03:04:05.123456789+00:00 stdout F text`, with `P` for a line that is not finished.
Rotated files are `output.log.1` (the newest), `output.log.2` and so on. The supervisor adds
a record of the stream `mark` when a run has ended and the task will be restarted.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..schemas.messages.streams import Terminal
from ..schemas.task import TaskSpec

LOG_NAME = "output.log"
ENDPOINTS_NAME = "endpoints.json"

# Identifies a started task, also to a later agent process. It is saved as JSON.
Handle = dict[str, str | int | float | None]


@dataclass(frozen=True)
class TaskFolders:
    """All that a driver needs to clean up after an attempt, even one that never started."""

    # Unique on the machine, even if several agents share it. Uses only [a-z0-9._-].
    id: str
    # The supervisor creates this folder and removes it after `tear_down`. The driver owns its
    # contents, except for `network`, `parts` and `scratch`.
    root: Path
    # The supervisor creates this folder, and keeps it after the attempt is removed.
    logs: Path

    @property
    def log_file(self) -> Path:
        return self.logs / LOG_NAME

    @property
    def network(self) -> "NetworkFolder":
        return NetworkFolder(self.root / "network")

    def of_part(self, name: str) -> "TaskFolders":
        """A driver runs an init step or a sidecar as it runs a task, in folders of its own."""
        return TaskFolders(
            f"{self.id}.{name}", self.root / "parts" / name, self.logs / "parts" / name
        )

    def with_parts(self) -> list["TaskFolders"]:
        """The folders of the parts that have any on the disk, and then these."""
        return [*(self.of_part(path.name) for path in self.root.glob("parts/*")), self]


@dataclass(frozen=True)
class NetworkFolder:
    """What a task with `network: private` is given. It is ready when the driver starts the task."""

    root: Path

    @property
    def namespace(self) -> Path:
        return self.root / "namespace"

    @property
    def etc(self) -> Path:
        """Has `hosts` and `resolv.conf`. They are replaced by a rename, so mount the folder."""
        return self.root / "etc"


@dataclass(frozen=True)
class TaskFile:
    """A rendered `files` entry or a secret. The driver keeps it inside the task's own folders."""

    # The path from the spec. The driver must check it for `..` and symbolic links.
    path: str
    content: bytes = field(repr=False)
    mode: int = 0o644
    secret: bool = False
    # `replace_files` may change it while the task runs.
    reloadable: bool = False


@dataclass(frozen=True)
class VolumeMount:
    name: str
    # An existing folder. If it is empty, the driver gives it to `owner` or the task's user.
    source: Path
    # Where the volume is mounted in a container.
    path: str
    owner: str | None = None
    size: int = 0
    mode: int = 0o755


@dataclass(frozen=True)
class TaskPlan:
    """One attempt, with every placeholder and template resolved."""

    folders: TaskFolders
    # For the fields that have no placeholders.
    spec: TaskSpec
    image_digest: str | None
    command: list[str]
    args: list[str]
    # The spec's variables and secrets. The driver adds TW_ENDPOINTS_FILE, and defaults for PATH and
    # HOME. The task inherits none of the agent's variables.
    env: dict[str, str] = field(repr=False)
    files: list[TaskFile]
    # With the scratch folders.
    volumes: list[VolumeMount]
    # Positions in the host's list of GPUs.
    gpus: list[int]
    # The endpoints file is replaced by a rename, so mount its folder and not the file.
    endpoints_folder: Path | None
    # The default is the host's own.
    hostname: str | None = None
    network: NetworkFolder | None = None
    # For an init step or a sidecar: the folders of its task's main process.
    part_of: TaskFolders | None = None


@dataclass(frozen=True)
class Exit:
    # 128 + N for signal N. None if it is not known, as after a power cut.
    code: int | None
    out_of_memory: bool = False
    # On cgroup v1 the kernel may kill other processes of a task, and leave its first one running.
    oom_kills: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Consumption:
    # Total CPU time since the task started.
    cpu_seconds: float
    memory: int
    # So far in this run.
    oom_kills: int = 0


@dataclass(frozen=True)
class ExecCommand:
    """A short command that the agent runs with `commands.running`."""

    argv: list[str]
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: Path = Path("/")
    # A uid and gid. The default is the agent's own.
    user: tuple[int, int] | None = None
    # -1 keeps the agent's.
    umask: int = -1
    # A cgroup that is created for the command. `argv` must move the command into it.
    cgroup: Path | None = None
    # Set if `argv` only starts the command, writes the command's pid to this file, and exits.
    pid_file: Path | None = None
    # Set if a runtime must make the command's terminal. It gives the `argv` to use instead, which
    # sends the terminal's master to the Unix socket at the path.
    with_console: Callable[[Terminal, Path], AbstractContextManager[list[str]]] | None = None


class Driver(Protocol):
    async def prepare(self, plan: TaskPlan) -> None:
        """Creates the root filesystem and writes the files. Raises `SetupError` or `OSError`.

        The slot's older attempt may still be running on the same volumes. This is called again
        after a reboot, and before a failed start is retried.
        """

    async def start(self, plan: TaskPlan) -> Handle:
        """Starts the task, detached from the agent. Raises `SetupError` or `OSError`.

        `handle["pid"]` is the task's first process as the host sees it. `handle["stop_signal"]`,
        if set, is the number of its image's STOPSIGNAL. This is never called while an earlier run
        is alive, and `kill` is called first if the agent died during a start.
        """

    async def recover(self, folders: TaskFolders) -> Handle | None:
        """Finds a run whose agent died after starting it and before saving its handle."""

    async def attach(self, plan: TaskPlan, handle: Handle) -> bool:
        """Whether a task that an earlier agent started, in this boot, is still running."""

    async def wait(self, plan: TaskPlan, handle: Handle) -> Exit:
        """Waits until every process of this run has exited. Safe to cancel."""

    async def signal(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        """Asks the task to stop. Does nothing if it has exited."""

    async def signal_first_process(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        """Sends a signal that is not meant to stop the task."""

    async def replace_files(self, plan: TaskPlan, files: Sequence[TaskFile]) -> None:
        """Gives a running task new contents for files that were reloadable at its start."""

    async def kill(self, folders: TaskFolders) -> None:
        """Kills every process of the attempt, if there is any, and returns when they are gone."""

    async def exec_command(
        self, plan: TaskPlan, handle: Handle, command: Sequence[str]
    ) -> ExecCommand:
        """Returns how to run `command` inside the task, as its user and with its environment."""

    async def copy_command(self, plan: TaskPlan) -> ExecCommand:
        """Returns how to run the plan once, attached to the agent. `tear_down` must follow."""

    def file_access(self, plan: TaskPlan, handle: Handle) -> dict[str, Any]:
        """Tells `copier.py` where the task's files are, and as whom to open them."""

    async def usage(self, plan: TaskPlan, handle: Handle) -> Consumption | None:
        """Returns None if the task has exited. Called about once per heartbeat interval."""

    async def tear_down(self, folders: TaskFolders) -> None:
        """Kills all processes and undoes `prepare`, so that `folders.root` can be removed."""
