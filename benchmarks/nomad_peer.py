"""Nomad's dev agent with raw_exec, on loopback, told to call no outside address."""

import json
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx

from opentwine.workers.dev.claims import Claims
from opentwine.workers.dev.processes import Processes
from opentwine.workers.dev.tools import Tool, find_tool

from .region import seconds_until

NOMAD = Tool("nomad", "1.11.3", ("nomad",), oldest=(1, 9))
_CGROUPS = Path("/sys/fs/cgroup")


class Nomad:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def submit(self, name: str, count: int, version: int) -> None:
        task = {
            "Name": "sleep",
            "Driver": "raw_exec",
            "Config": {"command": "/bin/sleep", "args": ["3600"]},
            "Env": {"VERSION": str(version)},
            "Resources": {"CPU": 20, "MemoryMB": 32},
        }
        update = {"MaxParallel": 2, "HealthCheck": "task_states", "MinHealthyTime": 0}
        group = {"Name": "sleep", "Count": count, "Tasks": [task], "Update": update}
        job = {"ID": name, "Datacenters": ["*"], "TaskGroups": [group]}
        self._http.post("/v1/jobs", json={"Job": job}).raise_for_status()

    def running(self, name: str, version: int | None = None) -> int:
        return sum(
            each["ClientStatus"] == "running" and version in (None, each["JobVersion"] + 1)
            for each in self._http.get(f"/v1/job/{name}/allocations").raise_for_status().json()
        )

    def settle(self, name: str) -> None:
        deployment = f"/v1/job/{name}/deployment"
        seconds_until(lambda: self._http.get(deployment).json()["Status"] == "successful", 0.1)

    def remove(self, name: str) -> None:
        self._http.delete(f"/v1/job/{name}").raise_for_status()
        seconds_until(lambda: not self.running(name), 0.1)

    def is_ready(self) -> bool:
        with suppress(httpx.HTTPError):
            nodes = self._http.get("/v1/nodes").raise_for_status().json()
            return any(node["Status"] == "ready" for node in nodes)
        return False


def _settings(http: int, rpc: int, serf: int) -> dict[str, object]:
    no_clouds = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    return {
        "bind_addr": "127.0.0.1",
        "log_level": "WARN",
        "disable_update_check": True,
        "ports": {"http": http, "rpc": rpc, "serf": serf},
        "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
        "client": {"cpu_total_compute": 18_000, "options": {"fingerprint.denylist": no_clouds}},
    }


def _its_cgroups() -> set[Path]:
    return {*_CGROUPS.glob("nomad*"), *_CGROUPS.glob("*/nomad*")}


@contextmanager
def nomad() -> Iterator[Nomad]:
    program, cgroups_before = find_tool(NOMAD), _its_cgroups()
    with tempfile.TemporaryDirectory(prefix="nomad-bench-") as name, closing(Claims()) as claims:
        folder, port = Path(name), claims.port()
        (folder / "agent.json").write_text(
            json.dumps(_settings(port, claims.port(), claims.port()))
        )
        processes = Processes(folder)
        command = [str(program), "agent", "-dev", f"-config={folder / 'agent.json'}"]
        processes.start("nomad", command, {"PATH": os.defpath, "TMPDIR": name, "HOME": name})
        try:
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                peer = Nomad(http)
                processes.wait_until("Nomad", peer.is_ready, ["nomad"])
                yield peer
        finally:
            processes.stop("nomad", signal.SIGINT, timeout=60)
            for cgroup in _its_cgroups() - cgroups_before:
                for path, _, _ in os.walk(cgroup, topdown=False):
                    with suppress(OSError):
                        os.rmdir(path)
