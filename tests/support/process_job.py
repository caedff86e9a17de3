"""Runs a job file's tasks as plain processes on loopback, so that a controller meets the real
service without a whole stack. The gate is the test kit's, with real health in place of rounds."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import httpx

from opentwine.formats.documents import read_documents
from opentwine.host.template_renderer import render
from opentwine.schemas.taskcontrol import Destination
from opentwine.sdk.controllers import builtin_controller
from opentwine.sdk.controllers.credentials import Credentials
from opentwine.sdk.controllers.wire import Wire
from opentwine.sdk.testing import make_operation, make_request, make_task
from support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


class ProcessJob:
    # What templates see as `jobs`.
    jobs = None

    def __init__(self, example, folder, claims, count=None, env=None, edits=None, secrets=None):
        """`edits` replaces pieces of the example's text. `secrets` has the secrets' values."""
        text = (EXAMPLES / example).read_text()
        for old, new in (edits or {}).items():
            assert old in text, old
            text = text.replace(old, new)
        (self.spec,) = read_documents(text.encode(), example)
        self.secrets = secrets or {}
        self.wire = Wire(Credentials.of(self.spec.controller, self.secrets))
        self.count = count or self.spec.count
        self.env = os.environ | self.spec.env | (env or {})
        self.folder, self.claims, self.subnet = folder, claims, claims.loopback_subnet()
        self.hosts = 0
        self.tasks = {index: self._task_at(index, self.new_place()) for index in range(self.count)}
        self.flags = {index: {"joining": False, "replacement": False} for index in self.tasks}
        self.processes, self.started = {}, {}
        self.pending, self.approved, self.reason, self.last = [], [], None, None

    async def __aenter__(self):
        for index in self.tasks:
            self.start(index)
        return self

    async def __aexit__(self, *_):
        for index in list(self.processes):
            self.kill(index)

    def new_place(self):
        self.hosts += 1
        ports = {name: self.claims.port() for name in self.spec.ports}
        address = f"127.0.{self.subnet}.{self.hosts}"
        return Destination(host=f"host-{self.hosts}", address=address, ports=ports)

    def home(self, index):
        return self.folder / f"{self.tasks[index].host}-{index}"

    def start(self, index):
        task, home = self.tasks[index], self.home(index)
        for name in ("data", *self.spec.scratch):
            (home / name).mkdir(parents=True, exist_ok=True)
        for name, use in self.spec.secrets.items():
            (home / use.file).write_text(self.secrets[name])
        context = {
            "task": {"index": index, **self.flags[index]},
            "host": {"name": task.host, "address": task.address},
            "ports": task.ports,
            "volumes": {"data": str(home / "data")},
            "scratch": {name: str(home / name) for name in self.spec.scratch},
            "jobs": self.jobs or {},
            "tasks": [self.tasks[each].model_dump() for each in sorted(self.tasks)],
        }
        for name, file in self.spec.files.items():
            made = render(file.text, context, 2**20) if file.template else {"text": file.text}
            assert "text" in made, made
            (home / name).write_text(made["text"])
        with (home / "log").open("ab") as log:
            self.processes[index] = subprocess.Popen(
                self.spec.command, cwd=home, env=self.env, stdout=log, stderr=log, process_group=0
            )
        self.started[index] = time.monotonic()

    def kill(self, index, number=signal.SIGKILL):
        if (process := self.processes.pop(index, None)) and process.poll() is None:
            os.killpg(process.pid, number)
            process.wait()

    async def run(self, index, command, timeout):
        if index not in self.processes or self.processes[index].poll() is not None:
            raise ConnectionError(f"task {index} is not running")
        done = await asyncio.to_thread(
            subprocess.run,
            command,
            cwd=self.home(index),
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        return done.returncode, done.stdout

    async def is_healthy(self, index):
        task, health = self.tasks[index], self.spec.health
        with contextlib.suppress(OSError, httpx.HTTPError, subprocess.TimeoutExpired):
            if health.command:
                return (await self.run(index, health.command, health.timeout))[0] == 0
            if health.tcp:
                (await asyncio.open_connection(task.address, task.ports[health.tcp]))[1].close()
                return True
            url = f"http://{task.address}:{task.ports[health.port]}{health.http}"
            async with httpx.AsyncClient(trust_env=False, verify=False) as client:
                return (await client.get(url, timeout=health.timeout)).is_success
        return False

    async def request(self):
        for index, process in list(self.processes.items()):
            if process.poll() is not None and time.monotonic() > self.started[index] + 1:
                self.start(index)
        healthy = await asyncio.gather(*map(self.is_healthy, self.tasks))
        down = [index for index, passed in zip(self.tasks, healthy, strict=True) if not passed]
        return make_request(
            self.tasks.values(), self.pending, down, count=self.count, budget=int(not down)
        )

    def offer(self, index, kind="restart", cause="rollout", to=None):
        self.pending = [op for op in self.pending if op.task != index]
        if kind in ("start", "move"):
            to = to or self.new_place()
        self.pending.append(make_operation(index, kind, cause, to=to))

    def rollout(self):
        for index in self.tasks:
            self.offer(index)

    async def ask(self):
        """The approved operations, which nothing carries out: as if the gate had refused them."""
        controller = builtin_controller(self.spec, self, self.wire)
        response = await controller.respond(await self.request())
        self.reason, self.last = response.reason, response.last
        return [op for op in self.pending if op.id in response.ack]

    async def settle(self, restart_peers=True, each_round=None):
        """Carries out whatever is approved until all is healthy, and returns those operations."""
        self.approved = []

        async def one_round():
            for operation in await self.ask():
                await self._carry_out(operation, restart_peers)
            if each_round:
                await each_round()
            return self.pending or (await self.request()).unhealthy, self.reason

        await eventually(one_round, timeout=200, holds=lambda state: not state[0])
        return self.approved

    async def _carry_out(self, operation, restart_peers):
        index = operation.task
        self.pending.remove(operation)
        self.approved.append(operation)
        await asyncio.to_thread(self.kill, index, signal.SIGTERM)
        before = {i: task.ports for i, task in self.tasks.items()}
        if operation.to:
            self.tasks[index] = self._task_at(index, operation.to)
            self.flags[index] = {"joining": True, "replacement": operation.kind == "move"}
        if operation.kind == "move" and self.home(index).exists():
            self.home(index).rename(self.folder / f"discarded-{time.monotonic_ns()}")
        if operation.cause == "rollout":
            self.tasks[index].revision += 1
        if (operation.kind, operation.cause) == ("stop", "scale"):
            del self.tasks[index]
        else:
            self.start(index)
        if restart_peers and before != {i: task.ports for i, task in self.tasks.items()}:
            for other in self.tasks.keys() - {index, *(op.task for op in self.pending)}:
                self.offer(other, cause="restart")

    def _task_at(self, index, place):
        return make_task(index, **place.model_dump())
