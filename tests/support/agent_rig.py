"""A real agent process on a real Temporal queue, with a stand-in for the server and its broker."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import queue
import subprocess
import sys
import threading
import uuid
from datetime import timedelta
from pathlib import Path

from aiohttp import WSMsgType, web
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from opentwine.host.power import kill_tasks
from support.waiting import wait_until

TOKEN = "token-of-the-host"


@workflow.defn
class CallHost:
    @workflow.run
    async def run(self, host: str, step: str, request: dict) -> dict:
        # A killed agent's open poll can still receive a task, so retry after a short timeout.
        return await workflow.execute_activity(
            step,
            request,
            task_queue=f"host/{host}",
            start_to_close_timeout=timedelta(seconds=10),
            schedule_to_close_timeout=timedelta(seconds=90),
        )


class HostCaller:
    """Calls hosts' activities through a workflow, as the control plane does."""

    def __init__(self, address):
        self.address = address
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._run(self._start())

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        self._client = await Client.connect(self.address)
        self._worker = Worker(
            self._client,
            task_queue=f"callers-{uuid.uuid4()}",
            workflows=[CallHost],
            workflow_runner=UnsandboxedWorkflowRunner(),
        )
        self._polling = asyncio.create_task(self._worker.run())

    def __call__(self, host, step, request):
        return self._run(
            self._client.execute_workflow(
                CallHost.run,
                args=[host, step, request],
                id=str(uuid.uuid4()),
                task_queue=self._worker.task_queue,
            )
        )

    def close(self):
        self._run(self._worker.shutdown())
        self._loop.call_soon_threadsafe(self._loop.stop)


class StandInServer:
    """Plays the server and its broker. Tests change its attributes, and it acts on them."""

    def __init__(self, gateway_port, tls=None):
        self.token = TOKEN
        self.gateway_port = gateway_port
        self.down = False
        self.refusal = None
        # For each job, why its launches are refused.
        self.launch_refusals = {}
        self.enrolments = []
        self.heartbeats = []
        self.reports = {}
        self.launches = {}
        self.tear_down = []
        self.unconfirmed = []
        self.endpoints = {}
        self.private_to = {}
        self.questions = queue.Queue()
        self.answers = {}
        self.unwanted = set()
        # Each is sent once on every connection. By default hosts stay awake.
        self.wake_ups = [{"route": "default", "idle_timeout": 3600}]
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        port = asyncio.run_coroutine_threadsafe(self._start(tls), self._loop).result()
        self.url = f"https://localhost:{port}" if tls else f"http://127.0.0.1:{port}"

    async def _start(self, tls):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/api/v1/agent/{call}", self._post)
        app.router.add_get("/api/v1/agent/socket", self._socket)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=tls).start()
        return self._runner.addresses[0][1]

    def close(self):
        self.down = True
        if self._loop.is_running():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            wait_until(lambda: not self._loop.is_running(), interval=0.01)

    def _refusal(self, request, job=None):
        if self.down:
            return _error(503, "the database is down")
        if self.refusal or request.headers["Authorization"] != f"Bearer {self.token}":
            return _error(409, self.refusal or "bad token")
        if reason := self.launch_refusals.get(job):
            return _error(404, reason)
        return None

    async def _post(self, request):
        body = await request.json()
        if (refusal := self._refusal(request, body.get("job"))) is not None:
            return refusal
        call = request.match_info["call"].replace("-", "_")
        return web.json_response(getattr(self, f"_{call}_call")(body))

    def _volume_usage_call(self, request):
        return {}

    def _enrol_call(self, request):
        self.enrolments.append(request)
        return {
            "heartbeat_interval": 0.5,
            "gateway_port": self.gateway_port,
            "temporal_namespace": "default",
            "brokers": [],
        }

    def _launches_call(self, request):
        keys = [(request["job"], a["index"], a["generation"]) for a in request["attempts"]]
        return {"launches": [self.launches[key] for key in keys if key in self.launches]}

    async def _socket(self, request):
        if (refusal := self._refusal(request)) is not None:
            return refusal
        socket, watched, host, pusher = web.WebSocketResponse(), {}, None, None
        await socket.prepare(request)
        try:
            async for frame in socket:
                if frame.type == WSMsgType.BINARY:
                    usage = json.loads(frame.data or b"null")
                    beat = {"host": host, "full": False, "attempts": [], "usage": usage}
                    self.heartbeats.append(beat)
                    await socket.send_bytes(b"")
                    continue
                message = frame.json()
                if "known_names" in message:
                    continue
                if "watch" in message:
                    watched.clear()
                    watched.update(message["watch"])
                    continue
                await socket.send_json({"call": message["call"]} | self._reply(message))
                host = host or message["heartbeat"]["host"]
                pusher = pusher or asyncio.create_task(self._push(socket, watched))
        except ConnectionError:
            pass  # Agents are killed at any moment.
        finally:
            if pusher:
                pusher.cancel()
        return socket

    def _reply(self, message):
        if answer := message.get("answer"):
            self.answers[answer["id"]].append(answer)
            return {"wanted": answer["id"] not in self.unwanted}
        beat = message["heartbeat"]
        for report in beat["attempts"]:
            key = (report["job"], report["index"], report["generation"])
            if report["serial"] > self.reports.get(key, {"serial": -1})["serial"]:
                self.reports[key] = report
        self.heartbeats.append(beat)
        news = {"unconfirmed": (waiting := self.unconfirmed), "send_full": bool(waiting)}
        news["tear_down"] = self.tear_down
        return {"reply": {"interval": 0.5, **(news if beat["full"] else {})}}

    async def _push(self, socket, watched):
        questions, woken = self.questions, 0
        with contextlib.suppress(ConnectionError):
            while not self.down:
                for wake_up in self.wake_ups[woken:]:
                    woken += 1
                    await socket.send_json({"wake_up": wake_up})
                while not questions.empty():
                    await socket.send_json({"question": questions.get()})
                for job in list(watched):
                    peers = self.endpoints.get(job, [])
                    if watched.get(job) != (version := json.dumps(peers)):
                        watched[job] = version
                        endpoints = {"job": job, "version": version, "endpoints": peers}
                        endpoints["private_to"] = self.private_to.get(job)
                        await socket.send_json({"endpoints": endpoints})
                await asyncio.sleep(0.02)
            await socket.close()


def _error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class Question:
    def __init__(self, server, ask):
        self.id = str(uuid.uuid4())
        self._answers = server.answers[self.id] = []
        server.questions.put({"id": self.id, "ask": ask})

    def text(self, stream=None):
        chunks = [chunk for answer in self._answers for chunk in answer["chunks"]]
        wanted = [chunk["data"] for chunk in chunks if stream in (None, chunk["stream"])]
        return b"".join(map(base64.b64decode, wanted)).decode()

    def marks(self):
        return [c["mark"] for answer in self._answers for c in answer["chunks"] if c["mark"]]

    def finish(self):
        last = wait_until(lambda: next((a for a in self._answers if a["done"]), None))
        self.code, self.error = last["code"], last["error"]
        return self


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class AgentRig:
    def __init__(self, folder, caller, log, **env):
        self.name = f"host-{uuid.uuid4().hex[:8]}"
        self.folder, self.log, self._caller = folder, log, caller
        self.server = StandInServer(int(caller.address.rpartition(":")[2]))
        self.env = {
            "PATH": os.environ["PATH"],
            "TW_URL": self.server.url,
            "TW_TOKEN": TOKEN,
            "TW_AGENT_NAME": self.name,
            "TW_AGENT_DIR": str(folder),
            "TW_AGENT_ADDRESS": "127.0.0.1",
            "TW_AGENT_DEV": "1",
            **env,
        }
        self.process = None
        self._jobs = itertools.count()

    def start_agent(self):
        with self.log.open("ab") as log:
            command = [sys.executable, "-m", "opentwine.workers.agent"]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        return self

    def kill_agent(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            # The dead agent's connection keeps the old queue.
            self.server.questions = queue.Queue()

    def cut_power(self):
        self.kill_agent()
        kill_tasks(self.folder)
        (self.folder / "boot_id").unlink(missing_ok=True)

    def close(self):
        self.kill_agent()
        kill_tasks(self.folder)
        self.server.close()
        with contextlib.suppress(FileNotFoundError):
            print(self.log.read_text())

    def call(self, step, **request):
        return self._caller(self.name, step, request)

    def task(self, script=None, *, job=None, index=0, generation=1, launch=None, **spec):
        """An attempt that the server knows of and that has not been started."""
        job = job or f"job-{next(self._jobs)}"
        if script:
            spec["command"] = ["sh", "-c", script]
        spec.setdefault("ports", dict.fromkeys((launch or {}).get("ports", ()), "auto"))
        self.server.launches[job, index, generation] = {
            "job": job,
            "index": index,
            "generation": generation,
            "revision": 1,
            "spec": spec,
            "host": self.name,
            "address": "127.0.0.1",
            **(launch or {}),
        }
        return Task(self, job, index, generation)

    def run(self, script=None, **options):
        return self.task(script, **options).start()


class Task:
    def __init__(self, rig, job, index, generation):
        self.rig, self.job, self.key = rig, job, (job, index, generation)
        self.id = {"index": index, "generation": generation}
        self.work = rig.folder / "attempts" / f"{job}.{index}.{generation}" / "work"

    def step(self, name, **more):
        return self.rig.call(name, job=self.job, attempts=[self.id], **more)

    def start(self):
        assert self.step("StartTasks") == {"error": None}
        return self

    def stop(self, **more):
        assert self.step("StopTasks", **more) == {"error": None}
        return self

    def tear_down(self, **more):
        leftovers = [{"job": self.job, **self.id, **more}]
        wait_until(lambda: self.rig.call("TearDownTasks", leftovers=leftovers)["gone"])

    @property
    def report(self):
        return self.rig.server.reports.get(self.key, {})

    def until(self, saying="", **fields):
        """Waits for a report with these fields, whose reason holds `saying`."""
        __tracebackhide__ = True
        return wait_until(
            lambda: self.report,
            holds=lambda r: r and fields.items() <= r.items() and saying in r["reason"],
            interval=0.02,
        )

    def history(self):
        reports = [r for beat in self.rig.server.heartbeats for r in beat["attempts"]]
        return [r for r in reports if (r["job"], r["index"], r["generation"]) == self.key]

    def read(self, name):
        """Waits until the task has written whole lines to this file of its folder."""
        path = self.work / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"), interval=0.02)
        return path.read_text()

    def ask(self, kind, **fields):
        return Question(self.rig.server, {"kind": kind, "job": self.job, **self.id, **fields})

    def logs(self, **fields):
        return self.ask("logs", **fields).finish().text()
