"""The host's cache of unpacked images.

Each image is a folder named after its digest, renamed into place once it is complete. It contains
`rootfs`, `config.json` and `users`. The folder `users` has a link to each container that uses the
image, and its modification time is when the image was last requested.
"""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ...schemas.messages.host_steps import MOST_IMAGE_VOLUMES, FetchedImage, FetchImage
from ...schemas.units import GIB, MIB
from .mounts import on_btrfs, remove_tree
from .pull import ImageConfig, Pull
from .reference import DIGEST, BadImage, ImageError, Reference, parse_reference
from .settings import ContainerSettings
from .tools import ToolError, run_tool

T = TypeVar("T")

_SCRATCH_PREFIX = "scratch-"
# Unused images are removed, oldest first, while less than this share of the disk is free.
_MIN_FREE_SHARE = 0.15
_MIN_FREE_INODES = 1000
_PARALLEL_PULLS = 3


@dataclass(frozen=True)
class Image:
    digest: str
    rootfs: Path
    config: ImageConfig


class ImageStore:
    def __init__(self, folder: Path, settings: ContainerSettings | None = None) -> None:
        self.folder = folder.resolve()
        self._settings = settings or ContainerSettings()
        self._pulls: dict[tuple[Reference, str], asyncio.Task[None]] = {}
        self._scratches: set[Path] = set()
        self._pull_limit = asyncio.Semaphore(_PARALLEL_PULLS)
        self._collecting = asyncio.Lock()
        # Images contain setuid files, which the host's other users must not reach.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def fetch(self, request: FetchImage) -> FetchedImage:
        try:
            image = await self.get(request.image, request.digest)
            others = {name: await self.get(name, known) for name, known in request.others.items()}
        except ImageError as error:
            return FetchedImage(error=str(error)[:2000], permanent=isinstance(error, BadImage))
        volumes = [path[:255] for path in sorted(image.config.volumes or ())]
        return FetchedImage(
            digest=image.digest,
            others={name: other.digest for name, other in others.items()},
            volumes=volumes[:MOST_IMAGE_VOLUMES],
        )

    async def get(self, name: str, digest: str | None = None) -> Image:
        """Fetches the image unless `digest` is already cached. Raises `ImageError`."""
        try:
            return await self._get(parse_reference(name, self._settings), digest)
        except (ImageError, ToolError, OSError) as error:
            kind = BadImage if isinstance(error, BadImage) else ImageError
            raise kind(f"cannot fetch the image {name[:300]}: {error}") from None

    async def look_up(self, name: str) -> str:
        """The digest that the tag points at now. Raises `ImageError`."""
        return await self._resolve(parse_reference(name, self._settings))

    async def _resolve(self, reference: Reference) -> str:
        async with self._scratch() as scratch:
            return await Pull(reference, scratch, self._settings).resolve()

    def retain(self, image: Image, user: str, container: Path) -> None:
        """Keeps the image until `release`, or until the folder `container` is gone."""
        with contextlib.suppress(FileExistsError):
            (image.rootfs.parent / "users" / user).symlink_to(container)

    def release(self, user: str) -> None:
        for link in self.folder.glob("*/users"):
            (link / user).unlink(missing_ok=True)

    async def collect_garbage(self, room: int = 0) -> list[str]:
        """Removes expired images, and more until `room` bytes are free. Returns their digests."""
        async with self._collecting:
            for stale in set(self.folder.glob(f"{_SCRATCH_PREFIX}*")) - self._scratches:
                await _remove_image_folder(stale)
            removed = []
            for folder in sorted(self._folders(), key=_idle_seconds, reverse=True):
                disk = shutil.disk_usage(self.folder)
                low_on_space = disk.free < disk.total * _MIN_FREE_SHARE or self._room() < room
                keep_for = (
                    self._settings.min_image_age if low_on_space else self._settings.max_image_age
                )
                if _idle_seconds(folder) >= keep_for and await self._remove_unused(folder):
                    removed.append(f"sha256:{folder.name}")
            return removed

    async def clear(self) -> None:
        """Removes every image that no container uses."""
        async with self._collecting:
            for folder in self._folders():
                await self._remove_unused(folder)

    async def close(self) -> None:
        """Cancels the running fetches."""
        pulls = list(self._pulls.values())
        for pull in pulls:
            pull.cancel()
        await asyncio.gather(*pulls, return_exceptions=True)

    async def _get(self, reference: Reference, digest: str | None) -> Image:
        if digest and not DIGEST.fullmatch(digest):
            raise BadImage(f"{digest[:80]!r} is not a digest")
        if digest and reference.digest not in (None, digest):
            raise BadImage(f"its digest is not the revision's, {digest}")
        digest = digest or reference.digest or await self._resolve(reference)

        folder = self.folder / digest.removeprefix("sha256:")
        key = (reference, digest)
        if not folder.exists():
            if key not in self._pulls:
                self._pulls[key] = asyncio.create_task(self._pull(reference, digest, folder))
                self._pulls[key].add_done_callback(lambda _: self._forget(key))
            # Keep pulling if this caller is cancelled: other callers or its retry need the image.
            await asyncio.shield(self._pulls[key])
        os.utime(folder / "users")
        config = ImageConfig.model_validate_json((folder / "config.json").read_bytes())
        return Image(digest, folder / "rootfs", config)

    def _forget(self, key: tuple[Reference, str]) -> None:
        pull = self._pulls.pop(key)
        if not pull.cancelled():
            pull.exception()  # Mark the error as retrieved, in case all callers were cancelled.

    async def _pull(self, reference: Reference, digest: str, folder: Path) -> None:
        async with self._pull_limit, self._scratch() as scratch:
            pull = Pull(reference, scratch, self._settings)
            # The image needs room for the download, and at least as much for the unpacked files.
            needed = 2 * await pull.measure(digest)
            if self._room() < needed:
                await self.collect_garbage(needed)
            if self._room() < needed:
                raise ImageError(
                    f"this host's disk is full: the image needs at least {needed / MIB:.0f} MiB, "
                    f"and {max(self._room(), 0) / MIB:.0f} MiB are available"
                )
            if on_btrfs(scratch):
                await run_tool("btrfs", "subvolume", "create", scratch / "rootfs")
            config = await self._while_there_is_room(pull.unpack())
            for entry in scratch.iterdir():
                if entry.name != "rootfs":
                    await remove_tree(entry)
            (scratch / "config.json").write_text(config.model_dump_json(by_alias=True))
            (scratch / "users").mkdir()
            # Sync before the rename, or a power cut could leave a cached image with empty files.
            await run_tool("sync", "--file-system", scratch, timeout=1800)
            if not folder.exists():
                scratch.rename(folder)

    async def _while_there_is_room(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancels `work` if the disk fills up. Manifests do not give an image's unpacked size."""
        task = asyncio.create_task(work)
        try:
            while True:
                await asyncio.wait([task], timeout=0.05)
                if self._room() < 0:
                    raise ImageError("this host's disk is full: the unpacked image does not fit")
                if task.done():
                    return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _room(self) -> int:
        """Returns how many more bytes images may use."""
        disk = os.statvfs(self.folder)
        if disk.f_files and disk.f_favail < _MIN_FREE_INODES:
            return -1
        reserve = self._settings.keep_free
        if reserve is None:
            reserve = min(disk.f_blocks * disk.f_frsize // 20, 2 * GIB)
        return disk.f_bavail * disk.f_frsize - reserve

    def _folders(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if DIGEST.fullmatch(f"sha256:{path.name}")]

    async def _remove_unused(self, folder: Path) -> bool:
        if any(link.exists() for link in (folder / "users").iterdir()):
            return False
        await _remove_image_folder(folder.rename(self.folder / f"{_SCRATCH_PREFIX}{folder.name}"))
        return True

    @contextlib.asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self.folder))
        self._scratches.add(scratch)
        try:
            yield scratch
        finally:
            try:
                await _remove_image_folder(scratch)
            finally:
                self._scratches.discard(scratch)


def _idle_seconds(folder: Path) -> float:
    return time.time() - (folder / "users").stat().st_mtime


async def _remove_image_folder(folder: Path) -> None:
    await remove_tree(folder / "rootfs")
    await remove_tree(folder)
