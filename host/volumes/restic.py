"""Backs a volume set up with restic, and restores one."""

import asyncio
import contextlib
import errno
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from ...schemas.messages.volumes import Instructions, WorkReply
from ..containers.mounts import is_subvolume
from ..containers.tools import run_tool
from ..errors import SetupError
from . import storage
from .programs import Outcome, command_for, run_program

# Deleting old backups locks the whole repository. It gives way sooner than a backup or a restore.
_LOCK_TIMEOUT, _LOCK_TIMEOUT_TO_FORGET = 3600.0, 60.0
_NO_REPOSITORY = "Is there a repository at the following location?"
_SOME_FILES_UNREAD, _FILE_ERROR = 3, '"message_type":"error"'


def _has_vanished(folder: Path, line: bytes) -> bool:
    """Whether restic's error is about a file that the running task deleted before it was read."""
    try:
        said = json.loads(line)
        is_missing = said["error"].get("Err") == errno.ENOENT or b"no such file" in line
        return is_missing or not os.path.lexists(folder / said["item"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


class Restic:
    def __init__(self, given: Instructions, cache: Path) -> None:
        self._given = given
        self._env = given.restic_env | {"RESTIC_CACHE_DIR": str(cache), "RESTIC_PROGRESS_FPS": "1"}

    async def _run(
        self,
        *arguments: str | Path,
        cwd: Path = Path("/"),
        on_line: Callable[[bytes], None] = lambda line: None,
        is_harmless: Callable[[bytes], bool] = lambda line: False,
        timeout: float = _LOCK_TIMEOUT,
    ) -> Outcome:
        deadline = time.monotonic() + timeout
        command = command_for(["restic", "--cleanup-cache", *arguments], self._env, cwd)
        while True:
            outcome = await run_program(command, on_line, is_harmless=is_harmless)
            is_locked = outcome.code and "repository is already locked" in outcome.errors
            if not is_locked or time.monotonic() > deadline:
                return outcome
            # This removes only the locks of processes that have died.
            await run_program(command_for(["restic", "unlock"], self._env))
            await asyncio.sleep(random.uniform(0.5, 3))

    async def back_up(self, volume_set: Path, slot: str, progress: WorkReply) -> None:
        """`progress.consistency` says how things stand without a snapshot."""
        names = self._given.volumes
        if missing := [name for name in names if not (volume_set / name).is_dir()]:
            raise SetupError(f"the volume {missing[0]} is missing from {volume_set}")
        snapshots, folder = volume_set / storage.BACKED_UP, volume_set
        await storage.delete(snapshots)
        try:
            if all(is_subvolume(volume_set / name) for name in names):
                snapshots.mkdir(0o700)
                for name in names:
                    await run_tool("btrfs", "subvolume", "snapshot", volume_set / name, snapshots)
                folder = snapshots
                if progress.consistency == "live":
                    progress.consistency = "snapshot"
            await self._save(folder, slot, progress)
        finally:
            await storage.delete(snapshots)

    async def _save(self, folder: Path, slot: str, progress: WorkReply) -> None:
        def note(line: bytes) -> None:
            with contextlib.suppress(ValueError):
                said = json.loads(line)
                progress.bytes = said.get("total_bytes_processed", said.get("bytes_done", 0))
                progress.percent = min(int(100 * said.get("percent_done", 1)), 100)
                progress.snapshot = said.get("snapshot_id", progress.snapshot)

        def is_harmless(line: bytes) -> bool:
            return progress.consistency == "live" and _has_vanished(folder, line)

        # Relative paths put each volume at the top of the backup, whatever host it was on.
        backup = ("backup", "--json", "--host", slot, "--tag", "opentwine", *self._given.volumes)
        outcome = await self._run(*backup, cwd=folder, on_line=note, is_harmless=is_harmless)
        if outcome.code and _NO_REPOSITORY in outcome.errors:
            (await self._run("init")).require()
            outcome = await self._run(*backup, cwd=folder, on_line=note, is_harmless=is_harmless)
        if outcome.code != _SOME_FILES_UNREAD or _FILE_ERROR in outcome.errors:
            if outcome.code and progress.snapshot:
                # restic saves a backup even if it could not read a file. Nobody must rely on it.
                await self._run("forget", progress.snapshot, timeout=0)
            outcome.require()
        if not progress.snapshot:
            raise SetupError("restic did not say which backup it has made")

    async def forget(self) -> None:
        forget = ("forget", "--prune", *self._given.snapshots)
        (await self._run(*forget, timeout=_LOCK_TIMEOUT_TO_FORGET)).require()

    async def restore(self, volume_set: Path) -> None:
        # An interrupted restore may have left files that look whole, so this one starts afresh.
        await storage.begin_filling(volume_set, ())
        await storage.delete(volume_set)
        await storage.begin_filling(volume_set, self._given.volumes)
        sparse = ["--sparse"] * (b"--sparse" in await run_tool("restic", "restore", "--help"))
        options = ("--target", str(volume_set), "--verify", *sparse)
        (await self._run("restore", *self._given.snapshots, *options)).require()
        await storage.flush(volume_set)
