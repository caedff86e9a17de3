"""A real `tw server` with a database but no Temporal, for tests that run no job."""

import subprocess

import httpx

from opentwine.sdk import Client
from opentwine.workers.dev.processes import START_TIMEOUT
from support.stack import TW, clean_environment
from support.waiting import wait_until


class BareServer:
    def __init__(self, folder, claims, database_url):
        port = claims.port()
        self.url, self.log, self._process = f"http://127.0.0.1:{port}", folder / f"{port}.log", None
        self._settings = {
            "TW_DATABASE_URL": database_url,
            "TW_LISTEN": f"127.0.0.1:{port}",
            "TW_GATEWAY_LISTEN": f"127.0.0.1:{claims.port()}",
            # Nothing listens there.
            "TW_TEMPORAL_SERVER": f"127.0.0.1:{claims.port()}",
        }

    def launch(self, **settings):
        """Starts or restarts it with these variables, and does not wait."""
        self.close()
        with self.log.open("ab") as log:
            env = clean_environment() | self._settings | settings
            self._process = subprocess.Popen([TW, "server"], env=env, stdout=log, stderr=log)
        return self

    def wait_ready(self):
        with httpx.Client(base_url=self.url, trust_env=False) as http:
            wait_until(
                lambda: self._process.poll() is not None or http.get("/healthz"),
                START_TIMEOUT,
                ignoring=httpx.TransportError,
                interval=0.25,
            )
        assert self._process.poll() is None, self.log.read_text()
        return self

    def client(self, token):
        return Client(self.url, token)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
