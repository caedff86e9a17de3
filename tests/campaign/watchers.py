"""Clients and probes that look at the tasks from outside."""

import itertools
import secrets
from base64 import b64decode, b64encode
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from opentwine.workers.dev.processes import is_alive


def process_of(task):
    """None once it is dead, also if its pid has gone to another process."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(task.pid)
        if is_alive(process) and abs(process.create_time() - task.at) < 60:
            return process
    return None


def note_deaths(diary):
    for task in diary.living():
        if process_of(task) is None and task in diary.living():
            diary.note("dead", task)


def task_processes(hosts_folder):
    """Whatever works in an agent's folder, or names it: tasks, their children, their monitors."""
    found = []
    for process in psutil.process_iter(["cwd", "cmdline"]):
        words = [process.info["cwd"] or "", *(process.info["cmdline"] or [])]
        if any(word.startswith(f"{hosts_folder}/") for word in words) and is_alive(process):
            found.append(f"{process.pid}: {' '.join(words)[:300]}")
    return found


class WebLoad:
    """Sends requests to what discovery lists, and keeps the last list while it is away."""

    def __init__(self, stack, job):
        self.outcomes = Counter()
        self.endpoints = []
        self._stack, self._job, self._turn = stack, job, itertools.count()
        self.http = httpx.Client(trust_env=False, timeout=1)

    def discover(self):
        with suppress(httpx.HTTPError):
            answer = self._stack.http.get(f"/api/v1/jobs/{self._job}/endpoints", timeout=3)
            self.endpoints = answer.raise_for_status().json()["endpoints"]

    def request(self):
        """As a load balancer would, it tries the other endpoints if one fails."""
        endpoints, turn = self.endpoints, next(self._turn)
        for tries in range(len(endpoints)):
            endpoint = endpoints[(turn + tries) % len(endpoints)]
            with suppress(httpx.HTTPError):
                self.http.get(f"http://{endpoint['address']}:{endpoint['ports']['http']}/")
                self.outcomes["retried" if tries else "served"] += 1
                return
        self.outcomes["failed"] += 1


def unreachable_peers(stack, job, count):
    """Each private task is asked, at its host's port, to call every task of its job by name."""
    expected = [f"{job}-{index}" for index in range(count)]
    endpoints = stack.get(f"jobs/{job}/endpoints")["endpoints"]
    findings = [f"{job} has {len(endpoints)} endpoints"] if len(endpoints) != count else []
    for each in endpoints:
        url = f"http://{each['address']}:{each['ports']['http']}/cgi-bin/peers"
        reached = httpx.get(url, trust_env=False, timeout=20).text.split()
        if reached != expected:
            findings.append(f"the task of {job} at {each['address']} reaches only {reached}")
    return findings


class EtcdClient:
    """Finds the members in the diary, and remembers each write that one acknowledged."""

    def __init__(self, diary, job):
        self.acknowledged = {}
        self.refused = 0
        self.http = httpx.Client(trust_env=False, timeout=1)
        self._diary, self._job, self._numbers = diary, job, itertools.count()

    def write(self):
        number, members = next(self._numbers), self._diary.living(self._job)
        key, value = f"k{number:08}", secrets.token_hex(8)
        with suppress(httpx.HTTPError):
            if members:
                body = {"key": _encode(key), "value": _encode(value)}
                self._call(members[number % len(members)], "kv/put", body, timeout=1)
                self.acknowledged[key] = value
                return
        self.refused += 1

    def probe(self):
        for member in self._diary.living(self._job):
            try:
                self.http.get(f"http://{member.address}/health", timeout=2).raise_for_status()
            except httpx.HTTPError:
                if member in self._diary.living():
                    self._diary.note("sick", member)

    def lost_writes(self):
        """Asks every member, each of which answers from its own copy."""
        members, findings = self._diary.living(self._job), []
        assert members, "no member of etcd runs"
        for member in members:
            everything = {"key": _encode("k"), "range_end": _encode("l")}
            pairs = self._call(member, "kv/range", everything, timeout=30).get("kvs", [])
            stored = {_decode(pair["key"]): _decode(pair["value"]) for pair in pairs}
            if lost := [
                key for key, value in self.acknowledged.items() if stored.get(key) != value
            ]:
                findings.append(f"member {member.index} lacks {len(lost)}, first {lost[0]}")
        return findings

    def _call(self, member, path, body, timeout):
        answer = self.http.post(f"http://{member.address}/v3/{path}", json=body, timeout=timeout)
        return answer.raise_for_status().json()


def _encode(text):
    return b64encode(text.encode()).decode()


def _decode(text):
    return b64decode(text).decode()
