"""Runs a task that has an image."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from ...schemas.units import KIB, MIB
from ..driver import Consumption, ExecCommand, Exit, Handle, TaskFile, TaskFolders, TaskPlan
from ..errors import SetupError
from ..monitor import process_fields
from ..waiting import until_exit
from . import cgroups, log_parts
from .bundle import build_bundle
from .contents import claim_volumes
from .gpus import gpu_access
from .images import Image, ImageStore
from .mounts import mount, remove_tree, unmount
from .paths import View, find_account
from .reloadable import ReloadableFiles
from .renames import RenameWatcher
from .rootfs import RootFilesystem
from .runtime import Container
from .settings import ContainerSettings
from .tools import ToolError

# How often to check whether conmon has rotated the log, in case inotify is not available.
_WATCH_SECONDS = 1.0
# conmon writes up to 8 KiB at a time.
_SMALLEST_LOG = 16 * KIB


class ContainerDriver:
    """Gives every run a fresh root filesystem, so only volumes keep their data after a crash."""

    def __init__(
        self,
        images: ImageStore,
        settings: ContainerSettings | None = None,
        before_command: Callable[[TaskPlan, int], Awaitable[None]] | None = None,
    ) -> None:
        """`before_command` gets the pid of each container that is about to run its command."""
        self._before_command = before_command
        self._images = images
        self._settings = settings or ContainerSettings()
        self._renames = RenameWatcher()

    async def prepare(self, plan: TaskPlan) -> None:
        container = Container(plan.folders)
        if container.monitor() is None:
            image = await self._make_root(plan, container)
            if plan.spec.parts:  # They start first, and may write to the volumes.
                await asyncio.to_thread(_claim_volumes, plan, container, image)

    async def start(self, plan: TaskPlan) -> Handle:
        container = Container(plan.folders)
        image = await self._make_bundle(plan, container)
        log_parts.begin_run(plan.folders.log_file, plan.spec.logs)
        self._watch_log(plan)
        try:
            log_limit = max(plan.spec.logs.max_size, _SMALLEST_LOG)
            pid = await container.create(log_limit, plan.spec.stop.timeout)
            handle: Handle = {
                "pid": pid,
                "started": _start_time(pid),
                "cpu": str(cgroups.cgroup_of(pid, "cpuacct")),
                "memory": str(cgroups.cgroup_of(pid, "memory")),
                "stop_signal": image.config.stop_signal_number,
            }
            if self._before_command:
                await self._before_command(plan, pid)
            container.handle_file.write_text(json.dumps(handle))
            await container.begin()
        except (SetupError, OSError):
            container.handle_file.unlink(missing_ok=True)
            await container.destroy()
            raise
        return handle

    async def recover(self, folders: TaskFolders) -> Handle | None:
        container = Container(folders)
        try:
            handle: Handle = json.loads(container.handle_file.read_bytes())
        except (OSError, ValueError):
            return None
        # Fails, harmlessly, if the command is running already or has ended.
        with contextlib.suppress(ToolError):
            await container.begin()
        return handle

    async def attach(self, plan: TaskPlan, handle: Handle) -> bool:
        return _is_alive(handle)

    async def wait(self, plan: TaskPlan, handle: Handle) -> Exit:
        container = Container(plan.folders)
        self._watch_log(plan)
        # conmon exits last, after writing the log and the exit code. If conmon was killed, the task
        # may still be running, so wait for the task too.
        while pid := container.monitor() or (_is_alive(handle) and _pid(handle)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    await until_exit(pid)
            log_parts.keep_parts(plan.folders.log_file, plan.spec.logs)
        self._renames.forget(plan.folders.logs)
        log_parts.end_run(plan.folders.log_file, plan.spec.logs)
        result = container.exit(Path(str(handle["memory"])))
        await container.destroy()
        container.handle_file.unlink(missing_ok=True)
        return result

    async def signal(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            process = os.pidfd_open(_pid(handle))
            try:
                if _is_alive(handle):
                    signal.pidfd_send_signal(process, number)
            finally:
                os.close(process)

    async def signal_first_process(self, plan: TaskPlan, handle: Handle, number: int) -> None:
        await self.signal(plan, handle, number)

    async def replace_files(self, plan: TaskPlan, files: Sequence[TaskFile]) -> None:
        for file in files:
            ReloadableFiles(Container(plan.folders).tmpfs).replace(file)

    async def kill(self, folders: TaskFolders) -> None:
        await Container(folders).destroy()

    async def exec_command(
        self, plan: TaskPlan, handle: Handle, command: Sequence[str]
    ) -> ExecCommand:
        if not _is_alive(handle):
            raise SetupError("the task is not running")
        return Container(plan.folders).exec_command(_pid(handle), command)

    async def copy_command(self, plan: TaskPlan) -> ExecCommand:
        container = Container(plan.folders)
        await self._make_bundle(plan, container)
        return container.run_command()

    def file_access(self, plan: TaskPlan, handle: Handle) -> dict[str, Any]:
        if not _is_alive(handle):
            raise SetupError("the task is not running")
        bundle = str(Container(plan.folders).tmpfs)
        return {"pid": _pid(handle), "started": handle["started"], "bundle": bundle}

    async def usage(self, plan: TaskPlan, handle: Handle) -> Consumption | None:
        if _is_alive(handle):
            with contextlib.suppress(OSError):
                return cgroups.consumption(Path(str(handle["cpu"])), Path(str(handle["memory"])))
        return None

    async def tear_down(self, folders: TaskFolders) -> None:
        container = Container(folders)
        self._renames.forget(folders.logs)
        await container.destroy()
        await RootFilesystem(container.folder).remove()
        unmount(container.tmpfs)
        await remove_tree(container.folder)
        self._images.release(container.id)

    def _watch_log(self, plan: TaskPlan) -> None:
        folders, limits = plan.folders, plan.spec.logs
        self._renames.watch(folders.logs, lambda: log_parts.keep_parts(folders.log_file, limits))

    async def _make_root(self, plan: TaskPlan, container: Container) -> Image:
        image = await self._images.get(plan.spec.image or "", plan.image_digest)
        container.folder.mkdir(mode=0o700, exist_ok=True)
        self._images.retain(image, container.id, container.folder)
        unused = container.tmpfs / "unused"
        if not unused.exists():
            await container.destroy()
            await RootFilesystem(container.folder).make(image.rootfs, plan.spec.resources.disk)
            unmount(container.tmpfs)
            container.tmpfs.mkdir(exist_ok=True)
            size = 16 * MIB + sum(len(file.content) + 64 * KIB for file in plan.files)
            mount("tmpfs", container.tmpfs, "tmpfs", options=f"mode=700,size={size}")
            unused.touch()
        return image

    async def _make_bundle(self, plan: TaskPlan, container: Container) -> Image:
        image = await self._make_root(plan, container)
        (container.tmpfs / "unused").unlink()
        # This cannot be done in `prepare`: the slot's older attempt is still running then, and
        # could change symbolic links in the volumes after they were checked.
        await asyncio.to_thread(self._write_bundle, plan, container, image)
        return image

    def _write_bundle(self, plan: TaskPlan, container: Container, image: Image) -> None:
        gpus = gpu_access(plan.gpus, required=not self._settings.dev)
        rootfs = RootFilesystem(container.folder).path
        config = build_bundle(plan, image.config, rootfs, container.tmpfs, gpus, self._settings)
        (container.tmpfs / "config.json").write_text(json.dumps(config))


def _claim_volumes(plan: TaskPlan, container: Container, image: Image) -> None:
    view = View(RootFilesystem(container.folder).path)
    claim_volumes(plan, view, find_account(view, plan.spec.user or image.config.user or ""))


def _pid(handle: Handle) -> int:
    return int(handle["pid"] or 0)


def _start_time(pid: int) -> int | None:
    """Returns clock ticks since boot, which distinguish processes that had the same pid."""
    if not (fields := process_fields(pid)):
        return None
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return None if state in b"ZX" and threads <= 1 else started


def _is_alive(handle: Handle) -> bool:
    return handle["started"] is not None and _start_time(_pid(handle)) == handle["started"]
