"""The embedded Temporal, as `opentwine-temporal.service` runs it.

Temporal's own program trusts whoever connects, on any of its ports. So the unit runs it in a
network namespace of its own. systemd passes in one socket from outside, and this process forwards
from that socket only the connections that show the control plane's client certificate.
"""

import asyncio
import contextlib
import os
import socket
import sqlite3
import ssl
import sys
from pathlib import Path

import uvloop

from ..dev.temporal import TUNING
from ..dev.tools import TEMPORAL
from . import certificates
from .layout import EMBEDDED_TEMPORAL, Layout

NAMESPACE = "opentwine"
_INNER_PORT = 7233
# The first descriptor that systemd passes to a service.
_SOCKET = 3


def client_settings(folder: Path) -> dict[str, str]:
    return {
        "TW_TEMPORAL_SERVER": EMBEDDED_TEMPORAL,
        "TW_TEMPORAL_NAMESPACE": NAMESPACE,
        "TW_TEMPORAL_TLS_CA": str(folder / "ca.crt"),
        "TW_TEMPORAL_TLS_CERT": str(folder / "client.crt"),
        "TW_TEMPORAL_TLS_KEY": str(folder / "client.key"),
    }


def make_certificates(folder: Path, group: str | None) -> None:
    """The authority's key is not kept, so it can sign no other client."""
    authority, lifetime = certificates.new_authority(), certificates.AUTHORITY_LIFETIME
    for name in ("server", "client"):
        pair = certificates.issue(authority, ["127.0.0.1"], lifetime, client=name == "client")
        pair.save(folder / name, group)
    certificates.save(authority.certificate, folder / "ca.crt")


async def forward(listener: socket.socket, folder: Path, port: int) -> asyncio.Server:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(folder / "server.crt", folder / "server.key")
    tls.set_alpn_protocols(["h2"])

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            answers, requests = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(_copy(reader, requests), _copy(answers, writer))

    return await asyncio.start_server(connect, sock=listener, ssl=tls, ssl_handshake_timeout=10)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while (data := await reader.read(2**16)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()


def prepare_file(folder: Path) -> Path:
    """Deletes what Temporal could not start from. Work under way then resumes from PostgreSQL.

    The program does not migrate an older version's file, and creates its tables only if there is
    no file. So it would never recover from a first start that was interrupted.
    """
    file = folder / f"temporal-{TEMPORAL.version}.db"
    usable = file.exists() and _has_namespace(file)
    for other in folder.glob("temporal-*.db*"):
        if not (usable and other.name.startswith(file.name)):
            print(f"deleting {other}, which Temporal cannot use", flush=True)
            other.unlink()
    return file


def _has_namespace(file: Path) -> bool:
    """Temporal adds it after the last table."""
    try:
        with contextlib.closing(sqlite3.connect(file)) as database:
            found = database.execute("SELECT 1 FROM namespaces WHERE name = ?", [NAMESPACE])
            return found.fetchone() is not None
    except sqlite3.Error as error:
        # Any other error, such as a full disk, says nothing about the file.
        if error.sqlite_errorname not in ("SQLITE_ERROR", "SQLITE_CORRUPT", "SQLITE_NOTADB"):
            raise
        return False


async def serve(layout: Layout) -> int:
    file = prepare_file(layout.temporal)
    temporal = await asyncio.create_subprocess_exec(
        layout.tools / "bin/temporal",
        *("server", "start-dev", "--headless", "--log-level=warn", *TUNING),
        *("--ip=127.0.0.1", f"--port={_INNER_PORT}", f"--namespace={NAMESPACE}"),
        f"--db-filename={file}",
        env={"PATH": os.defpath, "HOME": str(layout.temporal)},
    )
    listener = socket.socket(fileno=_SOCKET)
    with contextlib.closing(await forward(listener, layout.temporal_tls, _INNER_PORT)):
        return await temporal.wait()


if __name__ == "__main__":
    sys.exit(uvloop.run(serve(Layout())))
