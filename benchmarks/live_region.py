"""A dev stack whose server and brokers use TLS, and the hosts that a benchmark connects to it."""

import json
import os
import secrets
import ssl
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from opentwine.host.files import write_atomically
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.tables.control import Token
from opentwine.store.broker.hosts import import_hosts
from opentwine.store.db import Transaction
from opentwine.store.directory.tokens import hash_secret
from opentwine.workers.dev import control
from opentwine.workers.dev.claims import Claims
from opentwine.workers.dev.environments import plain_environment
from opentwine.workers.dev.processes import Processes

from .region import Region, dev_region


class LiveRegion:
    def __init__(self, region: Region, claims: Claims, cleanup: ExitStack) -> None:
        self.region, self._claims, self._cleanup = region, claims, cleanup
        self._folder = region.folder / "live"
        self._processes = Processes(self._folder)
        self._started: list[str] = []
        self._certificate, key = _self_signed(self._folder)
        self._settings = region.processes()["server"].environ()
        self._settings |= {"TW_TLS_CERT": str(self._certificate), "TW_TLS_KEY": str(key)}
        self._url = f"https://{self._settings['TW_LISTEN']}"

    def start_control_plane(self, datacenters: Sequence[str]) -> None:
        """Replaces the stack's server, and starts one broker for each of these data centers."""
        region = self.region
        control.ask(region.folder, "crash", name="server", power_off=False)
        self._start("server", ["opentwine.workers.server"], self._settings)
        for number, datacenter in enumerate(datacenters, 1):
            own = {"TW_BROKER_LISTEN": f"127.0.0.1:{self._claims.port()}"}
            own["TW_BROKER_DATACENTER"] = datacenter
            self._start(f"broker-{number}", ["opentwine.workers.broker"], self._settings | own)
        trust = ssl.create_default_context(cafile=self._certificate)
        http = httpx.Client(
            base_url=self._url, headers=region.http.headers, verify=trust, trust_env=False
        )
        http.timeout = region.http.timeout
        region.http = self._cleanup.enter_context(http)

        def ready() -> bool:
            with suppress(httpx.TransportError):
                brokers = region.value("SELECT count(*) FROM brokers WHERE url != ''")
                return brokers == len(datacenters) and http.get("/healthz").is_success
            return False

        self._processes.wait_until("the server and the brokers", ready, self._started)

    def add_hosts(self, hosts: Sequence[HostFacts]) -> dict[str, str]:
        """Writes the hosts as enrolled, and returns their tokens."""
        return self.region.database.run(_enrol_all, hosts)

    def start_fleet(self, name: str, hosts: Sequence[HostFacts], tokens: Mapping[str, str]) -> None:
        listing = self._folder / f"{name}.json"
        entries = [
            {"facts": host.model_dump(mode="json", exclude_none=True), "token": tokens[host.name]}
            for host in hosts
        ]
        write_atomically(listing, json.dumps(entries).encode())
        env = self._host_environment() | {"PYTHONPATH": str(Path(__file__).parents[1])}
        self._start(name, ["benchmarks.live_fleet", str(listing)], env)

    def start_agent(self, facts: HostFacts, token: str) -> None:
        env = self._host_environment() | {
            "TW_TOKEN": token,
            "TW_AGENT_NAME": facts.name,
            "TW_AGENT_DIR": str(self._folder / facts.name),
            "TW_AGENT_ADDRESS": "127.0.0.1",
            "TW_AGENT_FACTS": facts.model_dump_json(exclude_none=True),
            "TW_AGENT_DEV": "1",
        }
        self._start(facts.name, ["opentwine.workers.agent"], env)

    def connected(self) -> int:
        """The number of hosts at a broker. Fails if a process has exited by itself."""
        for name in set(self._started) - self._processes.killed:
            if self._processes.pid(name) is None:
                raise SystemExit(f"{name} has exited:\n{self._processes.log(name).read_text()}")
        return int(self.region.value("SELECT count(broker) FROM beats"))

    def process(self, name: str) -> psutil.Process:
        return psutil.Process(self._processes.pid(name))

    def control_plane(self) -> dict[str, psutil.Process]:
        own = [name for name in self._started if name.startswith(("server", "broker"))]
        return self.region.processes() | {name: self.process(name) for name in own}

    def kill(self, name: str) -> None:
        self._processes.kill(name)

    def _host_environment(self) -> dict[str, str]:
        return plain_environment() | {"TW_URL": self._url, "TW_CA_FILE": str(self._certificate)}

    def _start(self, name: str, module: Sequence[str], env: Mapping[str, str]) -> None:
        self._processes.start(name, [sys.executable, "-P", "-m", *module], env)
        self._started.append(name)
        self._cleanup.callback(self._processes.kill, name)


@contextmanager
def live_region(env: Mapping[str, str], datacenters: Sequence[str]) -> Iterator[LiveRegion]:
    with dev_region(env, hosts=0) as region, closing(Claims()) as claims, ExitStack() as cleanup:
        live = LiveRegion(region, claims, cleanup)
        live.start_control_plane(datacenters)
        yield live


def _self_signed(folder: Path) -> tuple[Path, Path]:
    certificate, key = folder / "server.crt", folder / "server.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    files = ["-out", os.fspath(certificate), "-keyout", os.fspath(key)]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return certificate, key


def _enrol_all(tx: Transaction, hosts: Sequence[HostFacts]) -> dict[str, str]:
    """One by one, through the API, it would take most of the benchmark's time."""
    import_hosts(tx, hosts, "benchmark")
    tx.execute(
        "UPDATE hosts SET agent_id = 'simulated-' || name, address = '127.0.0.1', "
        "drivers = '{process,container}' WHERE kind = 'simulated' AND agent_id IS NULL"
    )
    rows, tokens = [], {}
    for host in hosts:
        token_id, secret = secrets.token_hex(6), secrets.token_hex(24)
        row = {"id": token_id, "secret_hash": hash_secret(secret), "role": "host"}
        rows.append(row | {"name": host.name, "host": host.name})
        tokens[host.name] = f"twt_{token_id}_{secret}"
    tx.insert(Token, rows)
    return tokens
