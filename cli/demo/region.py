"""The demo's own `tw dev`, in a folder that is deleted when the demo ends."""

import ctypes
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from ...formats.documents import read_documents
from ...schemas.dev_folder import read_dev_env
from ...schemas.errors import Unavailable
from ...sdk.client import Client
from ...workers.dev.processes import tail
from ...workers.dev.tools import ETCD, POSTGRES, TEMPORAL, find_tool
from .narrator import Narrator

_PR_SET_PDEATHSIG = 1
_TIMEOUT = 300.0
_POLL_INTERVAL = 0.25


@dataclass(frozen=True)
class Region:
    folder: Path
    env: dict[str, str]
    client: Client
    process: subprocess.Popen[bytes]

    def wait_until(self, done: Callable[[], object], waiting_for: Callable[[], str]) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while not done():
            if time.monotonic() > deadline:
                raise Unavailable(f"gave up after {_TIMEOUT:.0f}s: {waiting_for()}")
            time.sleep(_POLL_INTERVAL)

    def roll_out(self, job: dict[str, Any], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Applies the job, and returns once its revision runs everywhere."""
        submitted = self.client.jobs.apply(job)

        def rolled_out() -> bool:
            rollout = self.client.rollouts.get(submitted.rollout) if submitted.rollout else None
            meanwhile()
            if rollout and rollout.state in ("failed", "reverting"):
                raise Unavailable(f"the rollout of {submitted.job} failed: {rollout.reason}")
            return rollout is None or rollout.ended_at is not None

        self.wait_until(rolled_out, lambda: self.client.jobs.summary(submitted.job).waiting)

    def page(self, path: str) -> str:
        """A link that also signs one browser in."""
        return self.client.pages.sign_in_link(path).url


def shipped(file: str) -> dict[str, dict[str, Any]]:
    """The documents in one of the demo's files, by name."""
    content = (files(__package__) / file).read_bytes()
    return {each.name: each.document() for each in read_documents(content, file)}


@contextmanager
def running_region(narrator: Narrator, hosts: int) -> Iterator[Region]:
    narrator.chapter(f"Start a region: PostgreSQL, Temporal, the control plane and {hosts} hosts")
    # Fetch the tools here, not in `tw dev`, so that the user sees the download's progress.
    for tool in (POSTGRES, TEMPORAL, ETCD):
        find_tool(tool)
    folder = Path(tempfile.mkdtemp(prefix="opentwine-demo-"))
    process, keep_logs = _launch(folder, hosts), False
    try:
        while not (env := read_dev_env(folder)):
            if process.poll() is not None:
                raise Unavailable(f"the dev stack did not start:\n{tail(folder / 'logs/dev.log')}")
            time.sleep(_POLL_INTERVAL)
        narrator.moment("every host has checked in")
        with Client(env["TW_URL"], env["TW_TOKEN"]) as client:
            yield Region(folder, env, client, process)
    except Exception as error:
        keep_logs = not isinstance(error, BrokenPipeError)
        raise
    finally:
        # A second Ctrl-C would leave the folder behind.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        process.terminate()
        process.wait()
        if keep_logs:
            for bulky in ("postgres", "temporal"):
                shutil.rmtree(folder / bulky, ignore_errors=True)
            narrator.say(f"The logs are kept in {folder}")
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _launch(folder: Path, hosts: int) -> subprocess.Popen[bytes]:
    (folder / "logs").mkdir()
    libc = ctypes.CDLL(None)
    tw = [sys.executable, "-P", "-m", "opentwine.cli"]
    with (folder / "logs/dev.log").open("wb") as log:
        return subprocess.Popen(
            [*tw, "dev", f"--dir={folder}", f"--hosts={hosts}"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # The stack stops when the demo stops it or dies. Ctrl-C does not reach it directly.
            start_new_session=True,
            preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
        )
