"""A container's writable root: a btrfs snapshot of its image, or an overlay on it."""

import asyncio
import contextlib
import os
import re
import stat
from pathlib import Path

from ...schemas.units import MIB
from .mounts import MS_BIND, MS_REMOUNT, is_subvolume, mount, remove_tree, unmount
from .tools import ToolError, run_tool

# Even a new snapshot uses a few blocks of its quota.
_SMALLEST_QUOTA = MIB


class RootFilesystem:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "rootfs"
        self._snapshot = folder / "snapshot"
        self._overlay = folder / "overlay"

    async def make(self, image: Path, quota: int) -> None:
        """Replaces any earlier root. `quota` limits what the task writes, and 0 means no limit."""
        await self.remove()
        self.path.mkdir()
        if is_subvolume(image):
            await self._make_snapshot(image, quota)
        else:
            await asyncio.to_thread(self._make_overlay, image)

    async def remove(self) -> None:
        await asyncio.to_thread(unmount, self.path)
        if is_subvolume(self._snapshot):
            group = await run_tool("btrfs", "inspect-internal", "rootid", self._snapshot)
            await remove_tree(self._snapshot)
            # Older kernels never remove the quota group. Newer ones do, and then this fails.
            with contextlib.suppress(ToolError):
                await run_tool("btrfs", "qgroup", "destroy", f"0/{int(group)}", self.path.parent)
        await remove_tree(self._overlay)
        with contextlib.suppress(FileNotFoundError):
            self.path.rmdir()

    async def _make_snapshot(self, image: Path, quota: int) -> None:
        if quota:
            await self._enable_quotas(image)
        await run_tool("btrfs", "subvolume", "snapshot", image, self._snapshot)
        if quota:
            limit = str(max(quota, _SMALLEST_QUOTA))
            await run_tool("btrfs", "qgroup", "limit", "-e", limit, self._snapshot)
        mount(str(self._snapshot), self.path, "bind", MS_BIND)
        mount("", self.path, "bind", MS_BIND | MS_REMOUNT)

    @staticmethod
    async def _enable_quotas(path: Path) -> None:
        try:
            await run_tool("btrfs", "qgroup", "show", path)
        except ToolError:
            await run_tool("btrfs", "quota", "enable", path)

    def _make_overlay(self, image: Path) -> None:
        upper, work = self._overlay / "upper", self._overlay / "work"
        upper.mkdir(parents=True)
        work.mkdir()
        # The overlay's root takes its owner and mode from the upper folder.
        top = image.stat()
        os.chown(upper, top.st_uid, top.st_gid)
        upper.chmod(stat.S_IMODE(top.st_mode))
        layers = {"lowerdir": image, "upperdir": upper, "workdir": work}
        options = ",".join(f"{name}={_escape(path)}" for name, path in layers.items())
        mount("overlay", self.path, "overlay", options=options)


def _escape(path: Path) -> str:
    return re.sub(r"([\\,:])", r"\\\1", str(path))
