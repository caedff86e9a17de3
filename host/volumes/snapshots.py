"""Copies a volume between two btrfs filesystems with `btrfs send`.

rsync reads every changed file whole. btrfs knows which blocks differ between two snapshots, so a
pass takes only as long as its changes. Each pass makes a snapshot at the source, and sends how it
differs from the one before, which both hosts keep. The copy is a snapshot of the last one received.
"""

import asyncio
import contextlib
import os
import secrets
import time
from asyncio.subprocess import DEVNULL
from pathlib import Path

from ...schemas.messages.volumes import Instructions, WorkReply
from ..commands import exit_code, running
from ..containers.mounts import is_subvolume
from ..containers.tools import ToolError, run_tool
from . import storage, tunnel
from .programs import Outcome, command_for

# The source's first line is this, or the size of the whole volume. It is empty if it cannot send.
_CHANGES = b"changes\n"


def _can_be_sent(volume: Path) -> bool:
    return os.geteuid() == 0 and is_subvolume(volume)


async def _delete_all_but(folder: Path, volume: str, kept: str) -> None:
    for snapshot in folder.glob(f"{volume}.*"):
        if snapshot.name != f"{volume}.{kept}":
            # One that is still being sent cannot be deleted. The next pass tries again.
            with contextlib.suppress(ToolError):
                await run_tool("btrfs", "subvolume", "delete", snapshot)


async def send(volume: Path, name: str, parent: str, writer: asyncio.StreamWriter) -> None:
    """`name` is for the new snapshot, and `parent` is that of the last one that has arrived."""
    folder = volume.with_name(storage.SENT)
    snapshot, earlier = folder / f"{volume.name}.{name}", folder / f"{volume.name}.{parent}"
    if _can_be_sent(volume):
        # On a full disk this fails, and rsync does the copy.
        with contextlib.suppress(OSError, ToolError):
            folder.mkdir(0o700, exist_ok=True)
            await _delete_all_but(folder, volume.name, parent)
            await run_tool("btrfs", "subvolume", "snapshot", "-r", volume, snapshot)
    if not snapshot.exists():
        return
    options = ["-p", str(earlier)] if earlier.exists() else []
    writer.write(_CHANGES if options else b"%d\n" % (await storage.measure(volume))[0])
    command = command_for(["btrfs", "send", "--quiet", *options, snapshot])
    async with running(command, DEVNULL, stderr=DEVNULL) as process:
        assert process.stdout
        while data := await process.stdout.read(tunnel.BUFFER):
            writer.write(data)
            await writer.drain()


async def receive(volume: Path, given: Instructions, progress: WorkReply) -> bool:
    """Brings the copy up to date. Returns False if either host cannot do it this way."""
    if not _can_be_sent(volume):
        return False
    folder = volume.with_name(storage.RECEIVED)
    folder.mkdir(0o700, exist_ok=True)
    # This file names the last snapshot that has arrived whole and is on the disk.
    last = folder / f".{volume.name}"
    name, parent = secrets.token_hex(8), last.read_text() if last.exists() else ""
    reader, writer = await tunnel.connect(given, f"send {volume.name} {name} {parent or 'none'}")
    with contextlib.closing(writer):
        answer = await asyncio.wait_for(reader.readline(), tunnel.SILENCE)
        if answer != _CHANGES:
            last.unlink(missing_ok=True)
        await _delete_all_but(folder, volume.name, parent if answer == _CHANGES else "")
        if not answer:
            return False
        size = 0
        if answer != _CHANGES:
            # What an earlier pass has left would only take up room.
            await storage.delete_volume(volume)
            size = int(answer)
        await _run_receiver(folder, reader, size, given.bytes_per_second, progress)
    await storage.delete_volume(volume)
    await run_tool("btrfs", "subvolume", "snapshot", folder / f"{volume.name}.{name}", volume)
    await storage.flush(folder)
    last.write_text(name)
    return True


async def _run_receiver(
    folder: Path, stream: asyncio.StreamReader, size: int, rate: int, progress: WorkReply
) -> None:
    # With --chroot, nothing that the source sends can write outside the folder.
    command = command_for(["btrfs", "--quiet", "receive", "--chroot", folder])
    began, received = time.monotonic(), 0
    async with running(command, stdout=DEVNULL) as process:
        assert process.stdin and process.stderr
        errors = asyncio.ensure_future(process.stderr.read())
        try:
            # If the receiver has failed, its own message says why.
            with contextlib.suppress(ConnectionError), contextlib.closing(process.stdin):
                while data := await tunnel.read(stream):
                    process.stdin.write(data)
                    await process.stdin.drain()
                    received += len(data)
                    progress.bytes = received
                    progress.percent = min(99, 100 * received // size) if size else 0
                    await asyncio.sleep(began + received / rate - time.monotonic() if rate else 0)
            said = (await errors).decode(errors="replace")
        finally:
            errors.cancel()
            await asyncio.wait([errors])
        Outcome("btrfs receive", await exit_code(process), said).require()
