"""The agent's folder: its layout, its lock, and writes that survive a power cut."""

import contextlib
import errno
import fcntl
import os
import shutil
import subprocess
import uuid
from pathlib import Path

from ..schemas.errors import Refusal
from .driver import SetupError, TaskFolders

FORMAT = 1
# A task's user must be able to pass through to its own folders, but not to list the others.
PASSABLE = 0o711


def write_atomically(path: Path, data: bytes, mode: int = 0o600, durable: bool = True) -> None:
    draft = path.with_name(f".{path.name}.new")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        parent = os.open(path.parent, os.O_DIRECTORY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def make_folder(path: Path, mode: int) -> None:
    """With exactly this mode, whatever the umask. One that exists is left as it is."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(mode)
        path.chmod(mode)


def remove_tree(path: Path) -> None:
    """Follows no link."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if path.exists():  # Read-only or very deeply nested folders, which these tools cope with.
        subprocess.run(["chmod", "-R", "u+rwX", "--", path], capture_output=True, check=False)
        removal = subprocess.run(["rm", "-rf", "--", path], capture_output=True, check=False)
        if removal.returncode:
            raise OSError(removal.stderr.decode(errors="replace").partition("\n")[0])


def describe(error: BaseException) -> str:
    """An error as part of a sentence for the task's owner."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the host's disk is full"
    if isinstance(error, SetupError | OSError | Refusal) and str(error):
        return str(error)[:1500]
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:1500]


class AgentFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.slots = self.root / "slots"
        self.attempts = self.root / "attempts"
        self.logs = self.root / "logs"
        self.volumes = self.root / "volumes"
        self.endpoints = self.root / "endpoints"
        self.actions = self.root / "action-runs"
        self.images = self.root / "images"
        self.profile = self.root / "profile"
        self._lock: int | None = None

    def open(self) -> None:
        """Makes the folder if need be, and takes its lock."""
        self.root.parent.mkdir(parents=True, exist_ok=True)
        make_folder(self.root, PASSABLE)
        self._lock = os.open(self.root / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise Refusal(f"another agent is using {self.root}") from None
        found = self._kept("format", str(FORMAT))
        if found != str(FORMAT):
            self.close()
            raise Refusal(
                f"{self.root} has format {found[:20]}, and this release reads format {FORMAT}: "
                "run the release that wrote it, or a later one"
            )
        for path in (self.attempts, self.volumes, self.endpoints):
            make_folder(path, PASSABLE)
        for path in (self.slots, self.logs, self.actions):
            make_folder(path, 0o700)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _kept(self, name: str, first_value: str) -> str:
        path = self.root / name
        if not path.exists():
            write_atomically(path, f"{first_value}\n".encode())
        return path.read_text(errors="replace").strip()

    @property
    def agent_id(self) -> str:
        return self._kept("agent_id", uuid.uuid4().hex)

    @property
    def simulated_boot_id(self) -> str:
        return self._kept("boot_id", str(uuid.uuid4()))

    def attempts_present(self) -> list[tuple[str, int, int]]:
        """The job, index and generation of each attempt that has a folder."""
        names = (path.name.split(".") for path in self.attempts.glob("*.[0-9]*.[0-9]*"))
        return [(job, int(index), int(generation)) for job, index, generation in names]

    def of_attempt(self, job: str, index: int, generation: int) -> TaskFolders:
        name = f"{job}.{index}.{generation}"
        # Several agents may share a machine, and its cgroups and container names.
        tag = uuid.uuid5(uuid.NAMESPACE_URL, str(self.root)).hex[:8]
        return TaskFolders(f"{name}.{tag}", self.attempts / name, self.logs / name)

    def of_volumes(self, job: str, index: int, volume_id: int) -> Path:
        return self.volumes / f"{job}.{index}.{volume_id}"
