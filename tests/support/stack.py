"""A real `tw dev`, driven the way that its users drive it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import httpx

from opentwine.schemas.dev_folder import read_dev_env
from opentwine.workers.dev import control
from opentwine.workers.dev.processes import START_TIMEOUT, kill_tree, tail
from support.waiting import wait_until

TW = Path(sys.executable).with_name("tw")


def clean_environment():
    """This process's, without what would point `tw` at the developer's own installation."""
    return {k: v for k, v in os.environ.items() if not k.startswith("TW_") or k == "TW_TOOLS_DIR"}


def _as_flag(option):
    name, value = option
    return f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")


class Stack:
    """`options` become those of `tw dev`, such as hosts=3 or separate_stores=True.

    `env` is added to its environment.

    `launcher` is a command that is given `tw dev` as its arguments, and must exec it.
    """

    def __init__(self, folder, *, env=None, network=None, launcher=(), **options):
        self.folder = Path(folder)
        self.network = network
        self.options = options
        self.process = None
        self.env = {}
        self._launcher = launcher
        self._settings = env or {}
        self._output = self.folder / "logs/dev.log"

    def launch(self):
        """Starts `tw dev` and does not wait."""
        self._output.parent.mkdir(parents=True, exist_ok=True)
        options = dict(self.options)
        if self.network:
            options["network"] = self.folder / "network.json"
            options["network"].write_text(json.dumps(self.network.description()))
        # One that a killed stack left would pass for readiness.
        (self.folder / "env").unlink(missing_ok=True)
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                [*self._launcher, TW, "dev", "--dir", self.folder, *map(_as_flag, options.items())],
                env=clean_environment() | self._settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return self

    def wait_ready(self):
        wait_until(
            lambda: (self.folder / "env").exists() or self.process.poll() is not None,
            timeout=START_TIMEOUT + 30,
        )
        self.env = read_dev_env(self.folder)
        assert self.env, f"tw dev exited with {self.process.returncode}:\n{tail(self._output, 60)}"
        return self

    def up(self):
        return self.launch().wait_ready()

    def down(self, how=signal.SIGINT):
        """Stops the whole stack and returns its exit code. `up` brings it back with its state."""
        if client := self.__dict__.pop("http", None):
            client.close()
        if self.process is None:
            return None
        self.process.send_signal(how)
        try:
            return self.process.wait(120)
        except subprocess.TimeoutExpired:
            kill_tree(self.process.pid)
            raise

    def tw(self, *args, token=None, check=True, input=None, timeout=240, env=None, cwd=None):
        """Runs the real CLI. Unless `check` is False, any exit code but 0 fails the test."""
        __tracebackhide__ = True
        command = [str(TW), *map(str, args)]
        done = subprocess.run(
            command,
            env=self.client_environment(token) | (env or {}),
            input=input or "",
            capture_output=True,
            text=True,
            timeout=timeout,
            cwd=cwd,
        )
        assert not check or done.returncode == 0, (
            f"{shlex.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        return done

    def tw_json(self, *args, **options):
        return json.loads(self.tw(*args, "--json", **options).stdout)

    def client_environment(self, token=None):
        return clean_environment() | self.env | ({"TW_TOKEN": token} if token else {})

    @cached_property
    def http(self):
        """An httpx client with the admin token."""
        return self.http_as(self.env["TW_TOKEN"])

    def http_as(self, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(
            base_url=self.env["TW_URL"], headers=headers, timeout=60, trust_env=False
        )

    def get(self, path, **params):
        """The JSON at /api/v1/PATH. Far cheaper than the CLI, so use it for polling."""
        answer = self.http.get(f"/api/v1/{path}", params=params or None)
        assert answer.is_success, f"GET {path}: {answer.status_code} {answer.text}"
        return answer.json()

    def token(self, role, *, entitlement=None, host=None):
        scope = ["--entitlement", entitlement] if entitlement else []
        scope += ["--host", host] if host else []
        return self.tw_json("token", "create", "--role", role, *scope)["token"]

    async def temporal_client(self, token=None, *, direct=False, **options):
        """A stock client, through the gateway. `direct` goes to Temporal itself instead."""
        from temporalio.client import Client

        return await Client.connect(
            self.env["TW_TEMPORAL_SERVER" if direct else "TW_TEMPORAL_ADDRESS"],
            namespace=self.env["TW_TEMPORAL_NAMESPACE"],
            api_key=None if direct else token or self.env["TW_TOKEN"],
            tls=False,
            **options,
        )

    def crash(self, name, *, power_off=False):
        control.ask(self.folder, "crash", name=name, power_off=power_off)

    def start(self, name):
        """Returns once it is back."""
        control.ask(self.folder, "start", name=name)

    def pids(self):
        """Each process's pid by its name, or None while it is down."""
        return control.ask(self.folder, "pids")

    def log(self, name):
        return (self.folder / f"logs/{name}.log").read_text(errors="replace")

    def log_tails(self, lines=25):
        tails = {log.stem: tail(log, lines) for log in sorted(self.folder.glob("logs/*.log"))}
        return "\n".join(f"--- {name}\n{text}" for name, text in tails.items() if text)
