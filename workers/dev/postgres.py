"""A real PostgreSQL server on loopback, with a password."""

import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg import sql

from ...host.files import write_atomically
from .processes import Processes, short_path
from .tools import POSTGRES, find_tool, unprivileged

_USER = "opentwine"
_ENVIRONMENT = {"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"}
_SETTINGS = (
    "listen_addresses=127.0.0.1",
    # A socket's path may be no longer than 107 bytes, and nobody here needs one.
    "unix_socket_directories=",
    "max_connections=300",
    "shared_buffers=256MB",
    # In the data folder, so that a crash leaves nothing in /dev/shm.
    "dynamic_shared_memory_type=mmap",
    "jit=off",
)


@dataclass
class Postgres:
    processes: Processes
    folder: Path
    port: int
    password: str
    settings: tuple[str, ...] = ()
    name: str = "postgres"

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{_USER}:{self.password}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        program = find_tool(POSTGRES)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._chown(self.folder)
        if not (self.folder / "data").exists():
            self._initialize(program.with_name("initdb"))
        # The previous server is dead, but another process may now have its pid.
        (self.folder / "data/postmaster.pid").unlink(missing_ok=True)
        settings = [f"--{setting}" for setting in (*_SETTINGS, *self.settings)]
        with short_path(self.folder) as (descriptor, path):
            self.processes.start(
                self.name,
                [program, "-D", f"{path}/data", "-p", str(self.port), *settings],
                _ENVIRONMENT,
                pass_fds=[descriptor],
                **unprivileged(),
            )
        self.processes.wait_until("PostgreSQL to take connections", self._answers, [self.name])

    def stop(self) -> None:
        self.processes.stop(self.name, signal.SIGINT, timeout=15)

    def ensure_database(self, name: str) -> None:
        with psycopg.connect(self.url(), autocommit=True) as connection:
            found = connection.execute("SELECT 1 FROM pg_database WHERE datname = %s", [name])
            if not found.fetchone():
                connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))

    def _initialize(self, initdb: Path) -> None:
        # Build the database under another name, so that an interrupted first start does no harm.
        shutil.rmtree(self.folder / "draft", ignore_errors=True)
        password = self.folder / "password"
        write_atomically(password, self.password.encode())
        self._chown(password)
        with short_path(self.folder) as (descriptor, path):
            options = [
                f"--pgdata={path}/draft",
                f"--pwfile={path}/password",
                f"--username={_USER}",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--no-locale",
                "--no-sync",
                "--no-instructions",
            ]
            self.processes.run(
                self.name, [initdb, *options], _ENVIRONMENT, pass_fds=[descriptor], **unprivileged()
            )
        password.unlink()
        (self.folder / "draft").rename(self.folder / "data")

    def _chown(self, path: Path) -> None:
        if owner := unprivileged():
            os.chown(path, owner["user"], owner["group"], follow_symlinks=False)

    def _answers(self) -> bool:
        try:
            psycopg.connect(self.url(), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
