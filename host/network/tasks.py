"""Gives private tasks their namespaces, and keeps the host's rules and their name files current.

The kernel holds all of it, so it keeps working while the agent is down. Every step is safe to
repeat, and a new agent process rebuilds its state from the agent's folder.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Iterable
from ipaddress import IPv4Address, IPv4Network

from ...schemas.messages.agent_api import Launch
from ...schemas.task import TaskSpec
from ..containers.mounts import unmount
from ..containers.tools import run_tool
from ..driver import NetworkFolder, TaskFolders, TaskPlan
from ..errors import SetupError, describe
from ..files import make_folder, remove_tree, write_atomically
from ..folder import AgentFolder
from ..records import AttemptRecord
from ..waiting import wait_for_event
from .check import NO_CONNTRACK
from .cni import Plugins
from .directory import Directory
from .layout import PrivateTask
from .name_files import NameFiles
from .router import Router, make_namespace
from .routing import Routing
from .settings import NetworkSettings

log = logging.getLogger(__name__)

# How often to look for a flushed firewall, or for a change to the host's name files.
_CHECK_SECONDS = 5.0
_RECORD = "task.json"


class PrivateNetwork:
    def __init__(
        self,
        folder: AgentFolder,
        settings: NetworkSettings,
        address: str,
        directory: Directory,
        fetch_names: Callable[[str], Awaitable[None]],
    ) -> None:
        self._folder, self._settings, self._address = folder, settings, address
        self._directory, self._fetch_names = directory, fetch_names
        self._router = Router(folder)
        self._plugins = Plugins(self._router.namespace, self._router.leases, settings.subnet)
        self._tasks: dict[TaskFolders, PrivateTask] = {}
        self._routing = Routing(self._router, settings, address)
        # The host's name files as they were last used.
        self._host_files: NameFiles | None = None
        self._lock = asyncio.Lock()
        self._warned: set[str] = set()

    def resume(self, attempts: Iterable[tuple[TaskFolders, AttemptRecord]]) -> None:
        """Loads what an earlier agent process left. Call it before any attempt runs."""
        for folders, record in attempts:
            if record.launch is None:
                continue
            spec = record.launch.spec
            runs = [(folders.of_part(n), spec.of_part(n), run) for n, run in record.parts.items()]
            for where, its_spec, run in [(folders, spec, record), *runs]:
                if run.handle and its_spec.image:
                    self._note_neighbour(where, spec, int(run.handle["pid"] or 0))
        for attempt in self._folder.attempts_present():
            folders = self._folder.of_attempt(*attempt)
            with contextlib.suppress(FileNotFoundError, ValueError):
                task = PrivateTask.model_validate_json(
                    (folders.network.root / _RECORD).read_bytes()
                )
                if not (self._router.exists() and os.path.ismount(folders.network.namespace)):
                    task.address = None
                self._add(folders, task)
        if self._tasks or self._folder.network.exists():
            self._directory.changed.set()

    def _add(self, folders: TaskFolders, task: PrivateTask) -> None:
        self._tasks[folders] = task
        self._directory.open(task.entitlement)

    def _note_neighbour(self, folders: TaskFolders, spec: TaskSpec, pid: int) -> None:
        if spec.network == "host":
            self._routing.neighbours[folders.id] = (spec.entitlement, pid)

    async def prepare(self, launch: Launch, plan: TaskPlan) -> None:
        """Fetches the task's names. The slot's older attempt may still have the same ports."""
        inner = launch.spec.inner_ports(launch.ports)
        known = self._tasks.get(plan.folders)
        task = PrivateTask(
            entitlement=launch.spec.entitlement,
            hostname=plan.hostname or "",
            ports={port: inner[name] for name, port in launch.ports.items()},
            address=known.address if known else None,
        )
        make_folder(plan.folders.network.root, 0o700)
        make_folder(plan.folders.network.etc, 0o755)
        await asyncio.to_thread(_save, plan.folders.network, task)
        self._add(plan.folders, task)
        await self._fetch_names(task.entitlement)

    async def connect(self, folders: TaskFolders) -> None:
        """Makes the task's namespace, unless an earlier run has one, and publishes its ports."""
        task, network = self._tasks[folders], folders.network
        async with self._lock:
            if not self._router.exists():
                for other in self._tasks.values():
                    other.address = None
                self._routing.forget()
                await self._router.make()
        if task.address is None:
            if network.namespace.exists():
                await self._unlink(folders)
                await asyncio.to_thread(_save, network, task)
            await make_namespace(network.namespace, "ip link set lo up")
            address, gateway = await self._plugins.add(folders.id, network.namespace)
            await self._route_to_dev_hosts(network, gateway)
            await asyncio.to_thread(_save, network, task.model_copy(update={"address": address}))
            task.address = address
        await self._update_rules()
        await self._update_files()
        # `run` updates the UDP flows, so that the start need not wait for that.
        self._directory.changed.set()

    async def _route_to_dev_hosts(self, network: NetworkFolder, gateway: str) -> None:
        """Dev hosts are at 127.0.X.0/24, which would otherwise be the task's own loopback."""
        if self._settings.shares_machine and self._address.startswith("127."):
            hosts = IPv4Network((self._address, 24), strict=False)
            if IPv4Address("127.0.0.1") not in hosts:
                script = "echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet\n"
                script += f"ip route add {hosts} via {gateway} table local"
                await run_tool("nsenter", f"--net={network.namespace}", "sh", "-ec", script)

    async def admit(self, plan: TaskPlan, pid: int) -> None:
        """Keeps a new container on the host's network from other entitlements' closed ports."""
        self._note_neighbour(plan.folders, plan.spec, pid)
        books = self._directory.books
        closed = {entitlement for entitlement, book in books.items() if book.is_closed}
        if not plan.network and closed - {plan.spec.entitlement}:
            # A restarted container has a new cgroup under the same name.
            await self._update_rules(reload_host=True)

    async def release(self, folders: TaskFolders) -> None:
        """For any attempt that has ended. Another task may take its ports when this returns."""
        self._routing.neighbours.pop(folders.id, None)
        if folders.network.root.exists():
            self._tasks.pop(folders, None)
            async with self._lock:
                await self._unlink(folders)
            await self._update_rules()
            remove_tree(folders.network.root)
            self._directory.changed.set()

    async def _unlink(self, folders: TaskFolders) -> None:
        if self._router.exists():
            await self._plugins.delete(folders.id, folders.network.namespace)
        unmount(folders.network.namespace)

    async def run(self) -> None:
        """Follows the directory and repairs the host's rules. Sleeps while no task is private."""
        changed, check_at, failed = self._directory.changed, 0.0, False
        while True:
            await wait_for_event(
                changed, check_at - time.monotonic() if self._tasks or failed else None
            )
            outdated, failed = changed.is_set() or failed, False
            changed.clear()
            try:
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + _CHECK_SECONDS
                    outdated |= not await self._is_intact()
                if outdated:
                    await self._update_rules()
                    await self._update_files()
                    await self._forget_stale_flows()
            except (SetupError, OSError) as error:
                self._warn(f"cannot update the private network: {describe(error)}")
                failed = True

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)

    async def _is_intact(self) -> bool:
        async with self._lock:
            return await self._routing.is_intact() and self._host_files == NameFiles.of_host()

    async def _update_rules(self, *, reload_host: bool = False) -> None:
        async with self._lock:
            self._directory.keep_only({task.entitlement for task in self._tasks.values()})
            self._host_files = NameFiles.of_host()
            if reload_host:
                self._routing.forget(host_only=True)
            if not self._tasks:
                self._routing.forget()
                await self._router.remove()
                remove_tree(self._folder.network)
            elif self._router.exists():
                servers = self._host_files.name_servers()
                await self._routing.load(self._tasks.values(), self._directory.books, servers)

    async def _forget_stale_flows(self) -> None:
        if self._routing.has_stale_flows and self._router.exists():
            if shutil.which("conntrack"):
                await self._routing.forget_stale_flows()
            else:
                self._warn(NO_CONNTRACK)

    async def _update_files(self) -> None:
        async with self._lock:
            # A name's address must be on the disk before a task can learn it.
            await self._directory.save()
            for folders, task in self._tasks.items():
                if task.address and self._host_files:
                    self._write_name_files(folders.network, task, self._host_files)

    def _write_name_files(self, network: NetworkFolder, task: PrivateTask, host: NameFiles) -> None:
        book = self._directory.books[task.entitlement]
        addresses = {name: book.addresses[name] for name in book.names()}
        # Programs listen on the address of their own name.
        addresses[task.hostname.lower()] = task.address or ""
        texts = {"hosts": host.task_hosts(addresses), "resolv.conf": host.task_resolv_conf()}
        for name, text in texts.items():
            path = network.etc / name
            if not path.exists() or path.read_text() != text:
                write_atomically(path, text.encode(), 0o644, durable=False)


def _save(network: NetworkFolder, task: PrivateTask) -> None:
    write_atomically(network.root / _RECORD, task.model_dump_json().encode())
