"""A control plane's processes, started one by one with an operator's own settings."""

import socket
import subprocess
from contextlib import ExitStack, closing

from opentwine.store.db import Database
from opentwine.store.directory import tokens
from opentwine.workers.dev.processes import START_TIMEOUT, kill_tree, tail
from support.stack import TW, clean_environment
from support.waiting import wait_until


class ControlPlane(ExitStack):
    """`settings` are named as in `Settings`. The database must be migrated."""

    def __init__(self, folder, claims, **settings):
        super().__init__()
        self.folder, self.processes = folder, {}
        self.ports = {name: claims.port() for name in ("server", "gateway", "broker")}
        settings = {
            "listen": f"127.0.0.1:{self.ports['server']}",
            "gateway_listen": f"127.0.0.1:{self.ports['gateway']}",
            "broker_listen": f"127.0.0.1:{self.ports['broker']}",
            # Nothing listens there. A server needs Temporal only for rollouts and the gateway.
            "temporal_server": f"127.0.0.1:{claims.port()}",
            "secret_key": "a test's secret",
        } | settings
        self.database_url = settings["database_url"]
        self.env = {f"TW_{name.upper()}": str(value) for name, value in settings.items()}

    def token(self, role, **scope):
        with closing(Database(self.database_url, 1)) as database:
            return database.run(tokens.create_token, role=role, name=role, author="test", **scope)

    def start(self, *names):
        for name in names:
            self.launch(name, env=self.env)
        for name in self.ports.keys() & names:
            wait_until(lambda name=name: self._listens(name), START_TIMEOUT)

    def launch(self, name, *arguments, env):
        with (self.folder / f"{name}.log").open("a") as log:
            process = self.processes[name] = subprocess.Popen(
                [TW, name, *arguments], env=clean_environment() | env, stderr=log
            )
        self.callback(lambda: print(f"--- {name}\n{tail(self.folder / f'{name}.log', 25)}"))
        self.callback(process.wait)
        self.callback(lambda: process.poll() is None and kill_tree(process.pid))

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _listens(self, name):
        if self.processes[name].poll() is not None:
            raise RuntimeError(f"the {name} has exited:\n{self.log(name)}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[name])) == 0
