"""Reserves ports and loopback subnets, so that dev stacks on one machine do not collide."""

import random
import socket
from collections.abc import Callable, Iterable
from pathlib import Path

from ...schemas.errors import Unavailable

# Tasks' automatic ports are 20000 to 29999.
_PORTS = (range(10000, 20000), range(30000, 65536))


class Claims:
    """A claim is an abstract Unix socket. Only one process can bind it, and its exit frees it.

    A claim also keeps other stacks off a port while the process that listens on it is down.
    """

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def port(self, preferred: int | None = None) -> int:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        quiet = [port for ports in _PORTS for port in ports if not low <= port <= high]
        return self.take("port", quiet or _PORTS[0], preferred, _is_free)

    def loopback_subnet(self, preferred: int | None = None) -> int:
        """The x of 127.0.x.0/24. Debian gives 127.0.1.1 to the machine's own name."""
        return self.take("subnet", range(2, 255), preferred)

    def take(
        self,
        kind: str,
        choices: Iterable[int],
        preferred: int | None = None,
        is_free: Callable[[int], bool] = lambda _: True,
    ) -> int:
        numbers = list(choices)
        # Use a private generator, because tests give the shared one the same seed.
        random.Random().shuffle(numbers)
        for number in numbers if preferred is None else [preferred, *numbers]:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0opentwine-dev/{kind}/{number}")
            except OSError:
                claim.close()
                continue
            if is_free(number):
                self._held.append(claim)
                return number
            claim.close()
        raise Unavailable(f"this machine has no free {kind} left")

    def close(self) -> None:
        while self._held:
            self._held.pop().close()


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
