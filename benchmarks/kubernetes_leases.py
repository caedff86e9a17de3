"""What kube-apiserver and etcd spend on an idle node, which renews its Lease."""

import datetime
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

from .kubernetes_peer import api_server
from .region import SUBMITTERS, cpu_seconds

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_NAMESPACE = "/api/v1/namespaces/kube-node-lease"
_IDLE_SECONDS = 8


def cores_per_node(nodes: int, interval: float, rounds: int) -> float:
    """What the two use while they are idle is subtracted."""
    with api_server() as api, ThreadPoolExecutor(SUBMITTERS) as kubelets:
        parts = [psutil.Process(api.processes.pid(name)) for name in ("api", "etcd")]

        def spent() -> float:
            return sum(map(cpu_seconds, parts))

        def create(number: int) -> Any:
            name = f"node-{number}"
            spec = {"holderIdentity": name, "leaseDurationSeconds": 40}
            return _answer(api.http.post(_LEASES, json={"metadata": {"name": name}, "spec": spec}))

        def renew(number: int) -> None:
            time.sleep(max(0, began + number * interval / nodes - time.monotonic()))
            lease, now = leases[number], datetime.datetime.now(datetime.UTC)
            lease["spec"]["renewTime"] = now.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            path = f"{_LEASES}/{lease['metadata']['name']}"
            leases[number] = _answer(api.http.put(path, json=lease))

        api.processes.wait_until("its namespace", lambda: api.http.get(_NAMESPACE).is_success)
        leases, before = list(kubelets.map(create, range(nodes))), spent()
        time.sleep(_IDLE_SECONDS)
        idle_cores = (spent() - before) / _IDLE_SECONDS
        start, before = time.monotonic(), spent()
        for _ in range(rounds):
            began = time.monotonic()
            list(kubelets.map(renew, range(nodes)))
        renewals = spent() - before - idle_cores * (time.monotonic() - start)
        return renewals / (nodes * rounds * interval)


def _answer(response: httpx.Response) -> Any:
    return response.raise_for_status().json()
