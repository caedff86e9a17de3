"""The router: a network namespace, with no process, between a host and its private tasks.

It holds the tasks' links and the rules for their names. The host's own namespace gets only one
interface and one nftables table.
"""

import os
import socket
from pathlib import Path

from ..containers.mounts import unmount
from ..containers.tools import ToolError, run_tool
from ..files import remove_tree
from ..folder import AgentFolder
from . import rules
from .settings import UPLINKS

_IPV4 = Path("/proc/sys/net/ipv4")
# Its loopback interface stays down, so that addresses in 127.0.0.0/8 lead to the host.
_ROUTER_SYSCTLS = ("ip_forward", "conf/all/route_localnet", "conf/all/rp_filter")


async def make_namespace(path: Path, script: str) -> None:
    """Makes a network namespace that lasts while it is mounted at `path`. Runs a script in it."""
    path.touch()
    await run_tool("unshare", f"--net={path}", "sh", "-ec", script)


class Router:
    def __init__(self, folder: AgentFolder) -> None:
        self._folder = folder.network / "router"
        self.namespace = self._folder / "namespace"
        self.leases = self._folder / "leases"
        self.interface = rules.INTERFACE_PREFIX + folder.tag
        self.enter = ("nsenter", f"--net={self.namespace}")
        # Written last, so it shows that the router is complete.
        self._address_file = self._folder / "address"

    def exists(self) -> bool:
        return os.path.ismount(self.namespace) and self._address_file.exists()

    @property
    def address(self) -> str:
        return self._address_file.read_text()

    async def make(self) -> None:
        await self.remove()
        self._folder.mkdir(mode=0o700, parents=True)
        await make_namespace(
            self.namespace, "\n".join(f"echo 1 >{_IPV4 / name}" for name in _ROUTER_SYSCTLS)
        )
        link = ("link", "add", self.interface, "type", "veth", "peer", "name", rules.UPLINK)
        await run_tool("ip", *link, "netns", self.namespace)
        # Dev hosts share a namespace, in which only the interface's index is sure to be unique.
        offset = 2 * socket.if_nametoindex(self.interface) % UPLINKS.num_addresses
        host, router = UPLINKS[offset], UPLINKS[offset + 1]
        outside = f"address add {host}/31 dev {self.interface}\nlink set {self.interface} up\n"
        await run_tool("ip", "-batch", "-", input=outside)
        inside = f"address add {router}/31 dev {rules.UPLINK}\nlink set {rules.UPLINK} up\n"
        await run_tool(
            *self.enter, "ip", "-batch", "-", input=f"{inside}route add default via {host}"
        )
        self._address_file.with_suffix(".new").write_text(str(router))
        self._address_file.with_suffix(".new").replace(self._address_file)

    def allow_forwarding(self, *, for_all_interfaces: bool) -> None:
        names = [f"conf/{self.interface}/{name}" for name in ("forwarding", "route_localnet")]
        for name in [*names, "ip_forward"] if for_all_interfaces else names:
            if (_IPV4 / name).read_text().strip() != "1":
                (_IPV4 / name).write_text("1")

    async def load_own_rules(self, text: str) -> None:
        await _load(text, *self.enter)

    async def load_host_rules(self, text: str) -> None:
        await _load(text)

    async def has_host_rules(self) -> bool:
        return rules.host_table(self.interface).encode() in await run_tool("nft", "list", "tables")

    async def remove(self) -> None:
        """Removes all of a router, or what a crash left of one."""
        if not self._folder.exists():
            return
        self._address_file.unlink(missing_ok=True)
        await _load(rules.removal(rules.host_table(self.interface)))
        # A namespace that is unmounted ends only later, so its link is deleted now.
        if self.interface in (name for _, name in socket.if_nameindex()):
            await run_tool("ip", "link", "delete", self.interface)
        unmount(self.namespace)
        remove_tree(self._folder)


async def _load(text: str, *enter: str) -> None:
    try:
        await run_tool(*enter, "nft", "-f", "-", input=text)
    except ToolError as error:
        # The cause is on nft's first line, and the lines after it quote the rule.
        cause = error.errors.decode(errors="replace").partition("\n")[0] or error
        raise ToolError(f"nft refused the rules: {cause}") from None
