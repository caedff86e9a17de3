"""The /etc/hosts and /etc/resolv.conf of private tasks, made from the host's."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path
from typing import Self

from .settings import RESOLVERS

# The stub of systemd-resolved answers only on the loopback interface. This file lists the name
# servers that it asks.
_STUB, _BEHIND_STUB = "127.0.0.53", Path("/run/systemd/resolve/resolv.conf")
_NAME_SERVER = re.compile(r"(?m)^nameserver[ \t]+(\S+).*\n?")


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


@dataclass(frozen=True)
class NameFiles:
    """The text of the host's own files."""

    hosts: str
    resolv_conf: str

    @classmethod
    def of_host(cls) -> Self:
        resolv_conf = _read(Path("/etc/resolv.conf"))
        if _STUB in _NAME_SERVER.findall(resolv_conf):
            resolv_conf = _read(_BEHIND_STUB) or resolv_conf
        return cls(_read(Path("/etc/hosts")), resolv_conf)

    def name_servers(self) -> dict[str, str]:
        """The address that a task uses for each of the host's IPv4 name servers, and the server."""
        servers = []
        for text in _NAME_SERVER.findall(self.resolv_conf):
            with contextlib.suppress(ValueError):
                servers.append(IPv4Address(text))
        return {
            str(RESOLVERS[int(each) % RESOLVERS.num_addresses] if each.is_loopback else each): (
                str(each)
            )
            # With no server listed, the C library asks this one.
            for each in servers or [IPv4Address("127.0.0.1")]
        }

    def task_resolv_conf(self) -> str:
        servers = "".join(f"nameserver {address}\n" for address in self.name_servers())
        return servers + _NAME_SERVER.sub("", self.resolv_conf)

    def task_hosts(self, addresses: Mapping[str, str]) -> str:
        """A name in `addresses` is removed from the host's lines, or it would resolve to both."""
        lines = ["127.0.0.1 localhost"]
        lines += [f"{address} {name}" for name, address in addresses.items()]
        for line in self.hosts.splitlines():
            address, *names = line.partition("#")[0].split() or [""]
            if kept := [name for name in names if name.lower() not in addresses]:
                lines.append(" ".join([address, *kept]))
        return "\n".join(dict.fromkeys(lines)) + "\n"
