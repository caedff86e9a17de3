"""A night and a morning on an otherwise idle `tw dev`: python examples/elastic/run.py"""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from opentwine.sdk import Client

HERE = Path(__file__).parent
client = Client()


def tw(*arguments: str | Path) -> None:
    print("\n$ tw", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "opentwine.cli", *arguments], check=True)


def wait_for(what: str, condition: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > 120:
            sys.exit(f"gave up waiting until {what}")
        time.sleep(0.3)
    print(f"\nAfter {time.monotonic() - began:.0f} s, {what}.", flush=True)


def hosts_running(job: str) -> set[str | None]:
    return {task.host for task in client.jobs.status(job).tasks if task.state == "running"}


tw("apply", HERE / "elastic.yaml")
own = hosts_running("storefront")

tw("metric", "push", "storefront", "requests", "40")
wait_for("the web job has shrunk to one task", lambda: len(hosts_running("storefront")) == 1)
tw("apply", "--detach", HERE / "batch.yaml")
wait_for("batch tasks run on two of its hosts", lambda: len(own & hosts_running("crunch")) == 2)
tw("host", "list")

tw("metric", "push", "storefront", "requests", "280")
wait_for("the web job has its hosts back", lambda: hosts_running("storefront") == own)
tw("capacity")
