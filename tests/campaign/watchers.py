"""Clients and probes that look at the tasks from outside."""

import itertools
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


def note_sickness(diary, http, job, index, path):
    """For tasks that run another program, whose health they cannot tell themselves."""
    for task in (each for each in diary.living(job) if each.index == index):
        host, port, *_ = task.address.split(":")
        try:
            http.get(f"http://{host}:{port}{path}", timeout=2).raise_for_status()
        except httpx.HTTPError:
            if task in diary.living():
                diary.note("sick", task)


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
