"""The agent's line in `systemctl status`, which `tw install` and `tw doctor` read too."""

import contextlib
import os
import socket

ENROLLED = "Enrolled"


class ServiceStatus:
    def __init__(self) -> None:
        # No child may inherit the variable: runc would wait for each container to report too.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")

    def show(self, text: str) -> None:
        if self._address:
            address = self._address.replace("@", "\0", self._address.startswith("@"))
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as s,
            ):
                s.sendto(f"STATUS={text}".encode(), socket.MSG_DONTWAIT, address)
