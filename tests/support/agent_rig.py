"""A real agent process on a real Temporal queue, with a stand-in for the server's HTTP side."""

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
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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
        self.endpoints = {}
        self.questions = queue.Queue()
        self.answers = {}
        self.unwanted = set()
        self._closed = threading.Event()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            wbufsize = -1

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, reply = owner._answer(self.path, self.headers["Authorization"], request)
                body = json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.socket.listen(256)
        self._http.handle_error = lambda *_: None  # Agents are killed in mid-request.
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
            self.url = f"https://localhost:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.down = True
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()

    def _answer(self, path, authorization, request):
        if self.down:
            return 503, {"error": {"code": "unavailable", "message": "the database is down"}}
        if self.refusal or authorization != f"Bearer {self.token}":
            return 409, {"error": {"code": "conflict", "message": self.refusal or "bad token"}}
        if reason := self.launch_refusals.get(request.get("job")):
            return 404, {"error": {"code": "not_found", "message": reason}}
        return 200, getattr(self, "_" + path.rpartition("/")[2] + "_call")(request)

    def _enrol_call(self, request):
        self.enrolments.append(request)
        return {
            "heartbeat_interval": 0.5,
            "gateway_port": self.gateway_port,
            "temporal_namespace": "default",
        }

    def _heartbeat_call(self, request):
        for report in request["attempts"]:
            key = (report["job"], report["index"], report["generation"])
            if report["serial"] > self.reports.get(key, {"serial": -1})["serial"]:
                self.reports[key] = report
        self.heartbeats.append(request)
        return {"interval": 0.5, "tear_down": self.tear_down if request["full"] else []}

    def _launches_call(self, request):
        keys = [(request["job"], a["index"], a["generation"]) for a in request["attempts"]]
        return {"launches": [self.launches[key] for key in keys if key in self.launches]}

    def _endpoints_call(self, request):
        for _ in range(50):
            lists = {job: self.endpoints.get(job, []) for job in request["known"]}
            changed = [
                {"job": job, "version": json.dumps(peers), "endpoints": peers}
                for job, peers in lists.items()
                if json.dumps(peers) != request["known"][job]
            ]
            if changed or self._closed.wait(0.02):
                break
        return {"changed": changed}

    def _poll_call(self, request):
        try:
            return {"questions": [self.questions.get(timeout=0.5)]}
        except queue.Empty:
            return {"questions": []}

    def _answer_call(self, request):
        self.answers[request["id"]].append(request)
        return {"wanted": request["id"] not in self.unwanted}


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
            # The dead agent's open poll waits on the old queue.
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
