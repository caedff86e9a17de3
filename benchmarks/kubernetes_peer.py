"""kube-scheduler with kube-apiserver and etcd, on loopback, without kubelets."""

import json
import os
import secrets
import signal
import ssl
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from opentwine.workers.dev.claims import Claims
from opentwine.workers.dev.processes import Processes
from opentwine.workers.dev.tools import ETCD, Tool, find_tool

from .region import SUBMITTERS, ZONES, say

KUBERNETES = Tool("kubernetes-server", "1.34.3", ("kube-apiserver", "kube-scheduler"), (1, 30))
_ZONE = "topology.kubernetes.io/zone"
_PODS = "/api/v1/namespaces/default/pods"


class ApiServer(NamedTuple):
    http: httpx.Client
    processes: Processes
    folder: Path
    url: str
    token: str


@contextmanager
def api_server() -> Iterator[ApiServer]:
    with tempfile.TemporaryDirectory(prefix="kube-bench-") as name, closing(Claims()) as claims:
        folder = Path(name)
        processes, token = Processes(folder), secrets.token_hex()
        try:
            url = _start_api(processes, folder, claims, token)
            trust = ssl.create_default_context(cafile=folder / "certificates/apiserver.crt")
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(
                base_url=url, headers=headers, verify=trust, timeout=600, trust_env=False
            ) as http:
                processes.wait_until("kube-apiserver", lambda: _is_ready(http), ["api"])
                yield ApiServer(http, processes, folder, url, token)
        finally:
            for part in ("scheduler", "api", "etcd"):
                processes.stop(part, signal.SIGKILL, timeout=10)


def binding_rates(nodes: int, jobs: int, pods_per_job: int, runs: Iterable[bool]) -> list[float]:
    """Pods bound a second in each run, from its first binding to its last.

    `runs` says whether each run's jobs are spread. Its pods exist before the scheduler starts.
    """
    rates: list[float] = []
    with api_server() as (http, processes, folder, url, token):
        say(f"kubernetes: making {nodes} nodes")
        _create(http, "/api/v1/nodes", map(_node, range(nodes)))
        for run, spreads in enumerate(runs):
            numbers = range(run * jobs, (run + 1) * jobs)
            _create(
                http, _PODS, (_pod(j, n, spreads) for j in numbers for n in range(pods_per_job))
            )
            since = http.get(_PODS, params={"limit": 1}).json()["metadata"]["resourceVersion"]
            _start_scheduler(processes, folder, url, token)
            rates.append(_watch_bindings(http, since, jobs * pods_per_job))
            processes.stop("scheduler", signal.SIGKILL, timeout=10)
    return rates


def _start_api(processes: Processes, folder: Path, claims: Claims, token: str) -> str:
    client, peer = (f"http://127.0.0.1:{claims.port()}" for _ in range(2))
    etcd = [str(find_tool(ETCD)), f"--data-dir={folder / 'etcd'}", f"--listen-peer-urls={peer}"]
    etcd += [f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
    processes.start("etcd", etcd, {"PATH": os.defpath})
    key, port = folder / "accounts.key", claims.port()
    key.write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    (folder / "tokens.csv").write_text(f"{token},bench,bench,system:masters\n")
    options = {
        "etcd-servers": client,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder / "certificates",
        "token-auth-file": folder / "tokens.csv",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": "https://localhost",
        "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
    }
    command = [str(find_tool(KUBERNETES)), *(f"--{k}={v}" for k, v in options.items())]
    processes.start("api", command, {"PATH": os.defpath})
    certificate = folder / "certificates/apiserver.key"
    processes.wait_until("kube-apiserver's certificate", certificate.exists, ["etcd", "api"])
    return f"https://127.0.0.1:{port}"


def _start_scheduler(processes: Processes, folder: Path, url: str, token: str) -> None:
    cluster = {"server": url, "certificate-authority": str(folder / "certificates/apiserver.crt")}
    access = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "bench", "cluster": cluster}],
        "users": [{"name": "bench", "user": {"token": token}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "current-context": "bench",
    }
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        # Lift the default limit of 50 requests a second, or we would measure only that limit.
        "clientConnection": {"kubeconfig": str(folder / "access"), "qps": 5000, "burst": 5000},
    }
    (folder / "access").write_text(json.dumps(access))
    (folder / "scheduler.json").write_text(json.dumps(settings))
    program = find_tool(KUBERNETES).with_name("kube-scheduler")
    command = [str(program), f"--config={folder / 'scheduler.json'}", "--secure-port=0"]
    processes.start("scheduler", command, {"PATH": os.defpath})


def _is_ready(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/api/v1/namespaces/default").is_success
    return False


def _create(http: httpx.Client, path: str, objects: Iterable[dict[str, Any]]) -> None:
    with ThreadPoolExecutor(SUBMITTERS) as makers:
        for answer in makers.map(lambda each: http.post(path, json=each).status_code, objects):
            if answer != httpx.codes.CREATED:
                raise SystemExit(f"kube-apiserver answered {answer} to a POST of {path}")


def _node(number: int) -> dict[str, Any]:
    size = {"cpu": "18", "memory": "64Gi", "pods": "110"}
    name = f"node-{number}"
    labels = {_ZONE: f"zone-{number % ZONES}", "kubernetes.io/hostname": name}
    ready = [{"type": "Ready", "status": "True"}]
    return {
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": size, "allocatable": size, "conditions": ready},
    }


def _pod(job: int, number: int, spreads: bool) -> dict[str, Any]:
    labels = {"job": f"job-{job}"}
    spread = {
        "maxSkew": 1,
        "topologyKey": _ZONE,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }
    resources = {"requests": {"cpu": "1", "memory": "2Gi"}}
    return {
        "metadata": {"name": f"job-{job}-{number}", "labels": labels},
        "spec": {
            "containers": [{"name": "main", "image": "none", "resources": resources}],
            "topologySpreadConstraints": [spread] if spreads else [],
        },
    }


def _watch_bindings(http: httpx.Client, since: str, pods: int) -> float:
    bound, first = set(), 0.0
    with http.stream("GET", _PODS, params={"watch": "1", "resourceVersion": since}) as changes:
        for line in changes.iter_lines():
            pod = json.loads(line)["object"]
            if pod.get("spec", {}).get("nodeName"):
                first = first or time.monotonic()
                bound.add(pod["metadata"]["name"])
            if len(bound) == pods:
                return (pods - 1) / (time.monotonic() - first)
    raise SystemExit(f"kube-apiserver ended the watch after {len(bound)} of {pods} bindings")
