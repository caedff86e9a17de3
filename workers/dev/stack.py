"""The parts of a dev stack, and how each is started, awaited and killed."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import httpx
import psycopg

from ...host.files import write_atomically
from ...host.power import kill_tasks
from ...schemas.errors import BadInput
from ...schemas.inventory import HostFacts
from ...store.broker.hosts import import_hosts
from ...store.db import Database
from ...store.directory.tokens import create_token
from .claims import Claims
from .environments import control_plane_environment, plain_environment
from .processes import Processes, kill_descendants
from .state import Network, State
from .stores import Stores
from .temporal import NAMESPACE
from .tools import RESTIC, RSYNC, find_optional_tool

_SIMULATOR = "simulated"
_ACTIONS = {
    "noop": "#!/bin/sh\nexit 0\n",
    "patch-and-reboot": "#!/bin/sh\necho 'A dev host only pretends to patch and reboot.'\n",
}


def numbered(kind: str, count: int) -> list[str]:
    return [kind if number == 1 else f"{kind}-{number}" for number in range(1, count + 1)]


class DevStack:
    def __init__(
        self,
        folder: Path,
        state: State,
        processes: Processes,
        claims: Claims,
        network: Network | None = None,
    ) -> None:
        self.folder = folder
        self.state = state
        self.processes = processes
        self.network = network or Network(address="127.0.0.1", hosts={})
        self.servers = numbered("server", state.servers)
        self.brokers = [f"broker-{number}" for number in range(1, state.brokers + 1)]
        self.schedulers = numbered("scheduler", state.shards)
        self.agents = {host.name: host for host in state.hosts or [] if host.kind == "real"}
        self.simulated = [host for host in state.hosts or [] if host.kind == "simulated"]

        gateways = [f"{server}/gateway" for server in self.servers]
        for name in [*self.servers, *gateways, *self.brokers]:
            state.ports[name] = claims.port(state.ports.get(name))
        state.subnet = claims.loopback_subnet(state.subnet)
        self.region = Stores(folder, state, processes, claims)
        self.shard_stores = {
            shard: Stores(folder, state, processes, claims, shard)
            for shard in state.shards_with_stores
        }
        self._stores = [self.region, *self.shard_stores.values()]
        self.postgres, self.temporal = self.region.postgres, self.region.temporal
        self._control_plane = control_plane_environment() | state.take_keys(os.environ)
        self._control_plane["TW_DEV_BACKUPS"] = str(folder.absolute() / "backups")
        self._http = httpx.Client(trust_env=False, timeout=30)
        self._starters = self._list_parts()
        self._busy = {name: threading.Lock() for name in self._starters}

    def env(self) -> dict[str, str]:
        """What clients need. It becomes the folder's `env` file."""
        return {
            "TW_URL": self.url("server"),
            "TW_TOKEN": self.state.admin_token or "",
            "TW_TEMPORAL_ADDRESS": self._address("server/gateway"),
            **self._shared_settings(),
        }

    def url(self, server: str) -> str:
        return f"http://{self._address(server)}"

    def start_all(self, inventory: Sequence[HostFacts]) -> None:
        self._write_actions()
        self._together(
            [partial(self._prepare_database, inventory)]
            + [stores.prepare_database for stores in self.shard_stores.values()]
            + [stores.temporal.start for stores in self._stores]
            + [partial(find_optional_tool, tool) for tool in (RSYNC, RESTIC)]
        )
        # Agents must find the brokers when they enrol. The first shard to check in gets the
        # entitlement `default`.
        first = self.brokers + (["scheduler"] if self.shard_stores else [])
        self._together([self._starters[name] for name in first])
        started = [*first, *(name for stores in self._stores for name in stores.starters)]
        self._together([start for name, start in self._starters.items() if name not in started])

    def start(self, name: str) -> str:
        name = self._resolve(name)
        with self._busy[name]:
            if self.processes.pid(name):
                return f"{name} is running already"
            self._starters[name]()
        return f"{name} is back"

    def crash(self, name: str, power_off: bool = False) -> str:
        name = self._resolve(name)
        if power_off and name not in self.agents:
            raise BadInput(f"--power-off is for hosts, and {name} is not one")
        was_running = self.processes.pid(name) is not None
        self.processes.kill(name, with_children=name not in self.agents)
        if power_off:
            with self.processes.reaping:
                cut_power(self.folder / "hosts" / name)
            return f"{name} is powered off"
        return f"{name} is killed" if was_running else f"{name} was not running"

    def pids(self) -> dict[str, int | None]:
        return {name: self.processes.pid(name) for name in self._starters}

    def stop_all(self) -> None:
        self.processes.refuse_starts()
        try:
            # Every part but PostgreSQL is killed: that is safe, and faster than an orderly stop.
            databases = {stores.postgres.name: stores.postgres for stores in self._stores}
            for name in reversed(self._starters):
                if name not in databases:
                    self.processes.kill(name)
            for postgres in databases.values():
                postgres.stop()
            cut_all_power(self.folder)
        finally:
            kill_descendants()
            self._http.close()

    def _list_parts(self) -> dict[str, Callable[[], None]]:
        parts: dict[str, Callable[[], None]] = {}
        for stores in self._stores:
            parts |= stores.starters
        parts |= {name: partial(self._start_server, name) for name in self.servers}
        parts |= {name: partial(self._start_broker, name) for name in self.brokers}
        for number, name in enumerate(self.schedulers, 1):
            parts[name] = partial(self._start_scheduler, name, f"shard-{number}")
        if self.simulated:
            parts[_SIMULATOR] = self._start_simulator
        for number, name in enumerate(self.agents, 1):
            if name in parts:
                raise BadInput(f"a dev host cannot be named {name}: a process has that name")
            parts[name] = partial(self._start_agent, name, number)
        return parts

    def _resolve(self, name: str) -> str:
        aliases = {"server-1": "server", "scheduler-1": "scheduler"}
        aliases |= {f"shard-{n}": scheduler for n, scheduler in enumerate(self.schedulers, 1)}
        if name not in self._starters and name not in aliases:
            raise BadInput(f"the dev stack has no {name!r}, only {', '.join(self._starters)}")
        return name if name in self._starters else aliases[name]

    def _together(self, steps: Sequence[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(len(steps) or 1) as pool:
            for done in as_completed([pool.submit(step) for step in steps]):
                if error := done.exception():
                    self.processes.refuse_starts()
                    raise error

    def _prepare_database(self, inventory: Sequence[HostFacts]) -> None:
        state = self.state
        if not (self.postgres.folder / "data").exists():
            state.admin_token, state.host_tokens = None, {}
        state.save(self.folder)
        self.region.prepare_database()
        # The agents report all the rest. An import of it would overrule them from then on.
        hosts = [HostFacts(name=name) for name in self.agents]
        hosts += [HostFacts(name=host.name, kind=host.kind) for host in self.simulated]
        database = Database(self.region.database_url)
        with contextlib.closing(database), database.transaction() as tx:
            import_hosts(tx, [*hosts, *inventory], "tw dev")
            state.admin_token = state.admin_token or create_token(tx, role="admin", name="dev")
            for name in (host.name for host in hosts if host.name not in state.host_tokens):
                state.host_tokens[name] = create_token(tx, role="host", name=name, host=name)
        state.save(self.folder)

    def _write_actions(self) -> None:
        (self.folder / "actions").mkdir(exist_ok=True)
        for name, script in _ACTIONS.items():
            action = self.folder / "actions" / name
            if not action.exists():
                action.write_text(script)
                action.chmod(0o755)

    def _start_server(self, name: str) -> None:
        gateway = self._address(f"{name}/gateway")
        own = {"TW_LISTEN": self._address(name), "TW_GATEWAY_LISTEN": gateway}
        self._start_listener(name, "server", own)

    def _start_broker(self, name: str) -> None:
        datacenters = sorted({host.datacenter or "" for host in self.state.hosts or []}) or [""]
        datacenter = datacenters[self.brokers.index(name) % len(datacenters)]
        own = {"TW_BROKER_LISTEN": self._address(name), "TW_BROKER_DATACENTER": datacenter}
        self._start_listener(name, "broker", own)

    def _start_listener(self, name: str, module: str, own: dict[str, str]) -> None:
        env = self._control_plane | self._shared_settings() | own
        if self.network.hosts:
            env["TW_ALLOW_PLAINTEXT"] = "true"
        self.processes.start(name, _module(module), env)
        self._await(name, partial(self._is_serving, name), self._stores_are_up)

    def _start_scheduler(self, name: str, shard: str) -> None:
        since = time.time()
        env = self._control_plane | self._shared_settings() | {"TW_SHARD": shard}
        self.processes.start(name, _module("scheduler"), env)
        self._await(
            name, partial(self._shard_seen, shard, since), partial(self._stores_are_up, shard)
        )

    def _start_agent(self, name: str, number: int) -> None:
        since = time.time()
        facts = self._facts(name, number)
        folder = self.folder / "hosts" / name
        folder.mkdir(parents=True, exist_ok=True)
        env = self._host_environment(first_server=number - 1) | {
            "TW_TOKEN": self.state.host_tokens[name],
            "TW_AGENT_NAME": name,
            "TW_AGENT_DIR": str(folder),
            "TW_AGENT_ADDRESS": facts.address or "",
            "TW_AGENT_FACTS": facts.model_dump_json(exclude_none=True),
            "TW_AGENT_ACTIONS": str(self.folder / "actions"),
            "TW_AGENT_DEV": "1",
        }
        command = _module("agent")
        if place := self.network.hosts.get(name):
            # `ip netns exec` would also mount a new /sys, in which runc finds no cgroups.
            command = ["nsenter", f"--net={place.namespace}", *command]
            env["TW_AGENT_OWN_NETWORK"] = "1"
        self.processes.start(name, command, env)
        self._await_hosts(name, [name], since)

    def _start_simulator(self) -> None:
        since = time.time()
        listing = self.folder / "simulated.json"
        hosts = [
            {"facts": host.model_dump(mode="json"), "token": self.state.host_tokens[host.name]}
            for host in self.simulated
        ]
        write_atomically(listing, json.dumps(hosts).encode())
        env = self._host_environment(first_server=0)
        self.processes.start(_SIMULATOR, [*_module("simulated"), str(listing)], env)
        self._await_hosts(_SIMULATOR, [host.name for host in self.simulated], since)

    def _await(self, name: str, ready: Callable[[], bool], possible: Callable[[], bool]) -> None:
        """Waits until the part is ready, unless something that it depends on has been crashed."""
        self.processes.wait_until(f"{name} to be ready", lambda: not possible() or ready(), [name])

    def _stores_are_up(self, shard: str = "") -> bool:
        own = self.shard_stores.get(shard, self.region)
        return self.processes.killed.isdisjoint([*self.region.starters, *own.starters])

    def _a_server_is_up(self) -> bool:
        return self._stores_are_up() and not self.processes.killed.issuperset(self.servers)

    def _shard_seen(self, shard: str, since: float) -> bool:
        return self._exists("shards WHERE name = %s AND seen_at >= %s", shard, since) is True

    def _await_hosts(self, process: str, names: list[str], since: float) -> None:
        # Wait for a new check-in, because "healthy" may be left over from the previous agent.
        missing = """hosts h WHERE name = ANY(%s) AND NOT EXISTS (SELECT FROM beats
            WHERE host = h.name AND broker IS NOT NULL AND seen_at >= %s)"""

        def checked_in() -> bool:
            return self._exists(missing, names, since) is False

        self._await(process, checked_in, self._a_server_is_up)

    def _exists(self, rows: str, *parameters: object) -> bool | None:
        """None while PostgreSQL does not answer."""
        try:
            with psycopg.connect(self.region.database_url, connect_timeout=5) as connection:
                return bool(connection.execute(f"SELECT 1 FROM {rows}", parameters).fetchone())
        except psycopg.OperationalError:
            return None

    def _is_serving(self, server: str) -> bool:
        try:
            return self._http.get(f"{self.url(server)}/healthz").is_success
        except httpx.TransportError:
            return False

    def _facts(self, name: str, number: int) -> HostFacts:
        place = self.network.hosts.get(name)
        address = place.address if place else f"127.0.{self.state.subnet}.{number}"
        return self.agents[name].model_copy(update={"address": address})

    def _address(self, listener: str) -> str:
        return f"{self.network.address}:{self.state.ports[listener]}"

    def _host_environment(self, first_server: int) -> dict[str, str]:
        first = first_server % len(self.servers)
        servers = self.servers[first:] + self.servers[:first]
        return plain_environment() | {
            "TW_URL": ",".join(map(self.url, servers)),
            "TW_TEMPORAL_ADDRESS": ",".join(self._address(f"{name}/gateway") for name in servers),
        }

    def _shared_settings(self) -> dict[str, str]:
        settings = {
            "TW_TEMPORAL_NAMESPACE": NAMESPACE,
            "TW_DATABASE_URL": self.region.database_url,
            "TW_TEMPORAL_SERVER": self.temporal.address,
            "TW_TEMPORAL_UI_URL": self.region.ui_url,
            "TW_SECRET_KEY": self.state.secret_key,
        }
        if own := self.shard_stores.items():
            settings["TW_SHARD_DATABASES"] = json.dumps({k: v.database_url for k, v in own})
            settings["TW_SHARD_TEMPORALS"] = json.dumps(
                {k: {"server": v.temporal.address, "ui_url": v.ui_url} for k, v in own}
            )
        return settings


def cut_power(agent_folder: Path) -> None:
    """Simulates a power cut: kills the host's tasks, and makes its next start look like a boot."""
    kill_tasks(agent_folder)
    (agent_folder / "boot_id").unlink(missing_ok=True)


def cut_all_power(folder: Path) -> None:
    for agent_folder in (folder / "hosts").glob("*/"):
        cut_power(agent_folder)


def _module(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"opentwine.workers.{name}"]
