"""Calls the server as an agent of release 0.1.0 does: with HTTP heartbeats and polls, and with a
Temporal worker that never sleeps. Its messages are written out, so that they cannot follow ours."""

import asyncio
import base64
import time

import httpx
from temporalio import activity
from temporalio.worker import Worker


class EarlierAgent:
    """It starts no process. Its tasks count as running, and their log is one line."""

    def __init__(self, stack, name, labels):
        self._stack, self._name, self._labels = stack, name, labels
        self._token = stack.token("host", host=name)
        self._me = {"host": name, "agent_id": "of-0.1.0"}
        self._reports, self._changed = {}, {}
        self.quiet_heartbeats = 0

    async def run(self):
        headers = {"Authorization": f"Bearer {self._token}"}
        url = f"{self._stack.env['TW_URL']}/api/v1/agent/"
        client = await self._stack.temporal_client(self._token)
        worker = Worker(client, task_queue=f"host/{self._name}", activities=[self.start, self.stop])
        self._http = httpx.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False)
        async with self._http:
            facts = {"name": self._name, "address": "127.0.0.1", "labels": self._labels}
            facts |= {"cpu_milli": 4000, "memory": 2**33, "disk": 2**36}
            about = {"protocol": 1, "version": "0.1.0", "drivers": ["process"]}
            await self.post("enrol", agent_id=self._me["agent_id"], facts=facts, **about)
            await asyncio.gather(self._send_heartbeats(), self._answer_questions(), worker.run())

    async def post(self, path, **body):
        return (await self._http.post(path, json=body)).raise_for_status().json()

    async def _send_heartbeats(self):
        full = True
        while True:
            attempts, self._changed = list((self._reports if full else self._changed).values()), {}
            beat = {"protocol": 1, "boot_id": "1", "full": full, "usage": {"cpu_milli": 123}}
            reply = await self.post("heartbeat", attempts=attempts, **beat, **self._me)
            self.quiet_heartbeats += not (full or attempts or reply["send_full"])
            full = reply["send_full"]
            await asyncio.sleep(reply["interval"])

    async def _answer_questions(self):
        chunk = {"stream": "stdout", "data": base64.b64encode(b"an earlier agent\n").decode()}
        while True:
            for each in (await self.post("relay/poll", host=self._name))["questions"]:
                answer = {"id": each["id"], "chunks": [chunk], "done": True}
                await self.post("relay/answer", host=self._name, **answer)

    def _report(self, job, attempt, **state):
        key = job, attempt["index"], attempt["generation"]
        report = dict(zip(("job", "index", "generation"), key, strict=True)) | state
        self._reports[key] = self._changed[key] = report | {"serial": time.time_ns() // 1000}

    @activity.defn(name="StartTasks")
    async def start(self, request: dict) -> dict:
        for launch in (await self.post("launches", **request, **self._me))["launches"]:
            self._report(launch["job"], launch, state="running", healthy=True)
        return {"error": None}

    @activity.defn(name="StopTasks")
    async def stop(self, request: dict) -> dict:
        for attempt in request["attempts"]:
            self._report(request["job"], attempt, state="exited", exit_code=0)
        return {"error": None}
