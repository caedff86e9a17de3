"""Puts the private tasks' routes into effect, in the router and on the host."""

import asyncio
import contextlib
import socket
from collections.abc import Collection, Mapping
from ipaddress import IPv4Address

from ..containers import cgroups
from ..containers.tools import ToolError
from ..errors import SetupError
from . import rules
from .directory import NameBook
from .flows import forget_flows
from .layout import Layout, PrivateTask, lay_out
from .router import Router
from .settings import NetworkSettings

_LOOKUP_SECONDS = 2.0


class Routing:
    """Remembers what it has loaded, and loads only what differs. Call one method at a time."""

    def __init__(self, router: Router, settings: NetworkSettings, address: str) -> None:
        self._router, self._settings, self._address = router, settings, address
        # By its id, the entitlement and the pid of each container on the host's network.
        self.neighbours: dict[str, tuple[str, int]] = {}
        self._ipv4: dict[str, str] = {}
        self._layout = Layout({}, {})
        self._router_rules = self._host_rules = ""
        self.has_stale_flows = False

    def forget(self, *, host_only: bool = False) -> None:
        """The next `load` loads the rules even if their text is the same."""
        self._host_rules = ""
        self._router_rules = self._router_rules if host_only else ""

    async def is_intact(self) -> bool:
        """False after the host's firewall was flushed, or while a host's name does not resolve."""
        if self._host_rules:
            self._allow_forwarding()
            if not await self._router.has_host_rules():
                self.forget(host_only=True)
                return False
        return all(self._ipv4.values())

    async def load(
        self,
        tasks: Collection[PrivateTask],
        books: Mapping[str, NameBook],
        name_servers: Mapping[str, str],
    ) -> None:
        jobs = (job for book in books.values() for job in book.jobs.values())
        hosts = {self._address, *(member.address for job in jobs for member in job.members)}
        self._ipv4 = {host: await self._look_up(host) for host in hosts}
        if not self._ipv4[self._address]:
            raise SetupError(f"the host's address {self._address} does not resolve to IPv4")
        own = (self._ipv4[self._address], self._router.address)
        self._layout = lay_out(tasks, books, own, self._ipv4, name_servers)
        teams = list(self._layout.teams.values())
        text = rules.router_rules(teams, self._layout.common, self._settings.subnet)
        if text != self._router_rules:
            await self._router.load_own_rules(text)
            self._router_rules, self.has_stale_flows = text, True
        await self._load_host_rules()
        self._allow_forwarding()

    async def _look_up(self, host: str) -> str:
        """A host's address may be a DNS name. If the lookup fails, the last answer is kept."""
        with contextlib.suppress(ValueError):
            return str(IPv4Address(host))
        with contextlib.suppress(OSError, UnicodeError):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                return await asyncio.to_thread(socket.gethostbyname, host)
        return self._ipv4.get(host, "")

    def _allow_forwarding(self) -> None:
        self._router.allow_forwarding(for_all_interfaces=not self._settings.shares_machine)

    async def _load_host_rules(self) -> None:
        while (text := self._wanted_host_rules()) != self._host_rules:
            try:
                await self._router.load_host_rules(text)
            except ToolError:
                # nft refuses the cgroup of a container that has exited in the meantime.
                if text == self._wanted_host_rules():
                    raise
            else:
                self._host_rules = text

    def _wanted_host_rules(self) -> str:
        for entitlement, team in self._layout.teams.items():
            team.other_cgroups = self._cgroups_of_others(entitlement) if team.closed else []
        return rules.host_rules(
            self._router.interface,
            self._router.address,
            self._ipv4[self._address],
            list(self._layout.teams.values()),
            shares_machine=self._settings.shares_machine,
        )

    def _cgroups_of_others(self, entitlement: str) -> list[tuple[str, int]]:
        found = []
        for container, (theirs, pid) in self.neighbours.items():
            with contextlib.suppress(OSError):
                cgroup, level = cgroups.unified_cgroup_of(pid)
                # The container may have exited, and another process may have its pid.
                if theirs != entitlement and container in cgroup:
                    found.append((cgroup, level))
        return found

    async def forget_stale_flows(self) -> None:
        self.has_stale_flows = False
        layout, address, router = self._layout, self._ipv4[self._address], self._router.address

        def is_stale_on_host(given: rules.Socket, real: rules.Socket) -> bool:
            is_published = (address, given[1]) in layout.common
            return given[0] == address and is_published != (real[0] == router)

        await forget_flows(is_stale_on_host)
        await forget_flows(
            lambda given, real: not layout.leads_to(given, real), *self._router.enter
        )
