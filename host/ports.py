"""Checks whether another process is using a task's ports."""

import errno
import socket
from pathlib import Path

from ..schemas.messages.agent_api import Launch


def _can_bind(address: str, port: int) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL and address:  # The host is behind NAT.
            return _can_bind("", port)
        return error.errno != errno.EADDRINUSE
    return True


def _only_closed_connections(port: int) -> bool:
    """Whether the port has only closed connections, as in TIME_WAIT, which no process owns."""
    owners = []
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        rows = table.read_text().splitlines()[1:] if table.exists() else []
        owners += [row[9] for row in map(str.split, rows) if row[1].endswith(f":{port:04X}")]
    return set(owners) == {"0"}


def ports_in_use(launch: Launch) -> list[str]:
    return [
        name
        for name, port in launch.ports.items()
        if not _can_bind(launch.address, port) and not _only_closed_connections(port)
    ]
