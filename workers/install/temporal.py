"""The embedded Temporal, as `opentwine-temporal.service` runs it.

Temporal's own program trusts whoever connects, on any of its ports. So the unit runs it in a
network namespace of its own. systemd passes in one socket from outside, and this process forwards
from that socket only the connections that show the control plane's client certificate.
"""

import asyncio
import contextlib
import os
import socket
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


async def serve(layout: Layout) -> int:
    # The program does not migrate its file, so a new version starts with an empty one. Work under
    # way then resumes from PostgreSQL.
    file = layout.temporal / f"temporal-{TEMPORAL.version}.db"
    for other in layout.temporal.glob("temporal-*.db*"):
        if not other.name.startswith(file.name):
            other.unlink()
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
