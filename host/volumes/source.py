"""The source's side of a move: it serves the volume sets that are on offer, read-only."""

import asyncio
import contextlib
import hmac
import os
import tempfile
import time
from asyncio.subprocess import DEVNULL
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from ssl import SSLContext

from ...schemas.messages.volumes import Instructions, Offer
from ..commands import running
from ..containers.tools import run_tool
from ..errors import SetupError
from . import snapshots, storage, tunnel
from .programs import command_for

# An offer that nobody has used for this long is withdrawn.
_IDLE = 120.0
# The kernel stamps files with a clock that lags a little, and some filesystems round to seconds.
_CLOCK_MARGIN = 1.05

# As root, the daemon is confined to the set, so a link that the task makes leads nowhere else.
_CONFIGURATION = """
reverse lookup = no
[volumes]
path = {path}
read only = yes
use chroot = {is_root}
munge symlinks = no
numeric ids = yes
auth users = agent
secrets file = {secrets}
strict modes = no
{account}
"""


@dataclass
class _Offered:
    volume_set: Path
    token: str
    changed_since: float | None
    used_at: float
    connections: int = 0


class Source:
    """Listens only while it has something on offer."""

    def __init__(self, address: str, port: int) -> None:
        self._address, self._port = address, port
        self._offers: dict[Path, _Offered] = {}
        self._server: asyncio.Server | None = None
        self._opening = asyncio.Lock()
        self._serving: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    @cached_property
    def _identity(self) -> tuple[SSLContext, str]:
        return tunnel.new_identity()

    async def offer(self, volume_set: Path, given: Instructions) -> Offer:
        if not volume_set.is_dir():
            raise SetupError(f"the volumes are missing: there is no folder {volume_set}")
        now = time.time() - _CLOCK_MARGIN
        if not given.is_last:
            # A write to a mapped page changes its file's ctime only if the page was clean.
            await storage.flush(volume_set)
        self._offers[volume_set] = _Offered(
            volume_set, given.token, given.changed_since, time.monotonic()
        )
        async with self._opening:
            self._server = self._server or await asyncio.start_server(
                self._accept,
                self._address,
                self._port,
                ssl=self._identity[0],
                ssl_handshake_timeout=tunnel.TIMEOUT,
            )
        port = self._server.sockets[0].getsockname()[1]
        return Offer(port=port, certificate=self._identity[1], at=now)

    def withdraw_idle(self) -> None:
        self._offers = {
            path: each
            for path, each in self._offers.items()
            if each.connections or time.monotonic() - each.used_at < _IDLE
        }
        if self._server and not self._offers:
            self._server.close()
            self._server = None

    def is_offered(self, volume_set: Path) -> bool:
        return volume_set in self._offers

    async def close(self) -> None:
        self._offers = {}
        self.withdraw_idle()
        for writer in self._serving.values():
            writer.transport.abort()
        if self._serving:
            await asyncio.wait(self._serving, timeout=tunnel.TIMEOUT)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._serving[task] = writer
        task.add_done_callback(self._serving.pop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, SetupError):
            line = await asyncio.wait_for(reader.readline(), tunnel.TIMEOUT)
            token, *request = line.decode("ascii").split()
            known = (o for o in self._offers.values() if hmac.compare_digest(o.token, token))
            if (offered := next(known, None)) is None:
                return
            offered.connections += 1
            try:
                writer.write(tunnel.ACCEPTED)
                await _answer(offered, request, (reader, writer))
            finally:
                offered.connections, offered.used_at = offered.connections - 1, time.monotonic()


async def _answer(offered: _Offered, request: list[str], connection: tunnel.Streams) -> None:
    volumes = {path.name: path for path in storage.volumes_in(offered.volume_set)}
    writer = connection[1]
    match request:
        case ["changes", *names]:
            # The last line shows that the list is whole.
            writer.write(await _changed_files(offered, volumes.keys() & names) + tunnel.ACCEPTED)
        case ["send", volume, name, parent] if (name + parent).isalnum() and volume in volumes:
            await snapshots.send(volumes[volume], name, parent, writer)
        case ["rsync"]:
            await _run_daemon(offered, connection)
    await writer.drain()


async def _changed_files(offered: _Offered, names: Iterable[str]) -> bytes:
    """A program can set a file's mtime back, but not its ctime."""
    volumes = [f"./{name}" for name in names]
    if offered.changed_since is None or not volumes:
        return b""
    newer = ("-type", "f", "-newerct", f"@{offered.changed_since:.3f}", "-print0")
    find = ("find", *volumes, "-ignore_readdir_race", *newer)
    return await run_tool(*find, cwd=offered.volume_set, timeout=storage.NO_LIMIT)


async def _run_daemon(offered: _Offered, connection: tunnel.Streams) -> None:
    is_root = os.geteuid() == 0
    # These files are kept in memory, so that a volume can leave a disk that is full.
    with tempfile.TemporaryDirectory(prefix="opentwine-", dir="/dev/shm") as folder:
        secrets, configuration = Path(folder, "secrets"), Path(folder, "rsyncd.conf")
        secrets.write_text(f"agent:{offered.token}\n")
        configuration.write_text(
            _CONFIGURATION.format(
                path=offered.volume_set,
                is_root=is_root,
                secrets=secrets,
                account="uid = 0\ngid = 0" * is_root,
            )
        )
        daemon = command_for(["rsync", "--server", "--daemon", f"--config={configuration}", "."])
        async with running(daemon, stderr=DEVNULL) as process:
            assert process.stdout and process.stdin
            await tunnel.join(connection, (process.stdout, process.stdin))
