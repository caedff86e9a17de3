"""Runs a task as a plain process, under a monitor. It sets no limits and isolates nothing."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from .driver import (
    ENDPOINTS_NAME,
    Consumption,
    ExecCommand,
    Exit,
    Handle,
    TaskFile,
    TaskFolders,
    TaskPlan,
)
from .environment import STANDARD_PATH
from .errors import SetupError
from .monitored import Monitored

# A file is written under this name and then renamed, so that a running task never reads half of it.
_NEW_FILE = ".opentwine-new"

Owner = tuple[int, int]


def _monitored(folders: TaskFolders) -> Monitored:
    return Monitored(folders.root, folders.id)


def _work_folder(plan: TaskPlan) -> Path:
    return (plan.part_of or plan.folders).root / "work"


def _write_file(file: TaskFile, folder: Path, owner: Owner | None) -> None:
    """Writes the file without following symbolic links, which an earlier run may have created."""
    path = PurePosixPath(file.path)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise SetupError(
            f"the file {file.path!r} would be outside the task's folder: "
            "a job without an image names its files by relative paths"
        )
    with contextlib.ExitStack() as opened:

        def open_owned(name: str | Path, flags: int, parent: int | None) -> int:
            descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=parent)
            opened.callback(os.close, descriptor)
            if owner:
                os.fchown(descriptor, *owner)
            return descriptor

        parent = open_owned(folder, os.O_DIRECTORY, None)
        for part in path.parts[:-1]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, 0o755, dir_fd=parent)
            try:
                parent = open_owned(part, os.O_DIRECTORY, parent)
            except NotADirectoryError:
                raise SetupError(f"cannot write {file.path!r}: {part!r} is not a folder") from None
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_NEW_FILE, dir_fd=parent)
        descriptor = open_owned(_NEW_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, parent)
        with open(descriptor, "wb", closefd=False) as writer:
            writer.write(file.content)
        os.fchmod(descriptor, file.mode & 0o777)
        os.rename(_NEW_FILE, path.name, src_dir_fd=parent, dst_dir_fd=parent)


class ProcessDriver:
    def __init__(self, owner: Owner | None = None, path: str = STANDARD_PATH) -> None:
        """Tasks run as `owner`, a uid and gid, or else as the agent's own user."""
        self._owner = owner
        self._path = path

    async def prepare(self, plan: TaskPlan) -> None:
        await asyncio.to_thread(self._prepare, plan)

    def _prepare(self, plan: TaskPlan) -> None:
        work = _work_folder(plan)
        work.mkdir(exist_ok=True)
        for folder in (work, *(volume.source for volume in plan.volumes)):
            if not any(folder.iterdir()):
                folder.chmod(0o700)
                if self._owner:
                    os.chown(folder, *self._owner)
        for file in plan.files:
            _write_file(file, work, self._owner)

    def _environment(self, plan: TaskPlan) -> dict[str, str]:
        env = {"PATH": self._path, "HOME": str(_work_folder(plan)), **plan.env}
        if plan.endpoints_folder:
            env["TW_ENDPOINTS_FILE"] = str(plan.endpoints_folder / ENDPOINTS_NAME)
        if plan.gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, plan.gpus))
        return env

    async def start(self, plan: TaskPlan) -> Handle:
        log = (str(plan.folders.log_file), plan.spec.logs.max_size, plan.spec.logs.max_files)
        pid = await _monitored(plan.folders).start(
            plan.command + plan.args, self._environment(plan), _work_folder(plan), self._owner, log
        )
        return {"pid": pid}

    async def recover(self, folders: TaskFolders) -> Handle | None:
        monitored = _monitored(folders)
        pid = monitored.task_pid()
        return {"pid": pid} if pid and monitored.monitor_pid() else None

    async def attach(self, plan: TaskPlan, handle: Handle) -> bool:
        return _monitored(plan.folders).monitor_pid() is not None

    async def wait(self, plan: TaskPlan, handle: Handle) -> Exit:
        return Exit(await _monitored(plan.folders).wait())

    async def signal(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        _monitored(plan.folders).signal(number)

    async def signal_first_process(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        _monitored(plan.folders).signal_first_process(number)

    async def replace_files(self, plan: TaskPlan, files: Sequence[TaskFile]) -> None:
        for file in files:
            _write_file(file, _work_folder(plan), self._owner)

    async def kill(self, folders: TaskFolders) -> None:
        await _monitored(folders).kill()

    async def exec_command(
        self, plan: TaskPlan, handle: Handle, command: Sequence[str]
    ) -> ExecCommand:
        env = _monitored(plan.folders).marked(self._environment(plan))
        return ExecCommand(list(command), env, _work_folder(plan), self._owner)

    async def copy_command(self, plan: TaskPlan) -> ExecCommand:
        return await self.exec_command(plan, {}, plan.command + plan.args)

    def file_access(self, plan: TaskPlan, handle: Handle) -> dict[str, Any]:
        return {"folder": str(_work_folder(plan)), "owner": self._owner}

    async def usage(self, plan: TaskPlan, handle: Handle) -> Consumption | None:
        return await asyncio.to_thread(_monitored(plan.folders).usage)

    async def tear_down(self, folders: TaskFolders) -> None:
        await self.kill(folders)


class DisabledProcessDriver(ProcessDriver):
    """Starts nothing, but still watches and stops tasks from before the driver was turned off."""

    _REFUSAL = "this host's process driver is off: run `tw agent --check`"

    async def prepare(self, plan: TaskPlan) -> None:
        raise SetupError(self._REFUSAL)

    async def exec_command(
        self, plan: TaskPlan, handle: Handle, command: Sequence[str]
    ) -> ExecCommand:
        raise SetupError(self._REFUSAL)

    def file_access(self, plan: TaskPlan, handle: Handle) -> dict[str, Any]:
        raise SetupError(self._REFUSAL)
