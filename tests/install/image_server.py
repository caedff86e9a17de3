"""A server and a scheduler, run from the Dockerfile's image. Only scripts/test-image runs this."""

import re
import resource
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil

from opentwine.schemas.errors import Unavailable
from opentwine.sdk.client import Client
from support.images import run
from support.waiting import wait_until


def test_the_image_migrates_and_serves_a_region(postgres, temporal, claims):
    postgres.ensure_database("image")
    address = f"127.0.0.1:{claims.port()}"
    settings = {
        "TW_DATABASE_URL": postgres.url("image"),
        "TW_TEMPORAL_SERVER": temporal.address,
        "TW_LISTEN": address,
        "TW_GATEWAY_LISTEN": f"127.0.0.1:{claims.port()}",
    }
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # The soft limit is that of Docker Engine 29.
    options = ["--cap-drop=all", *(f"--env={name}={value}" for name, value in settings.items())]
    container = run(
        "buildah", "from", "--pull-never", f"--ulimit=nofile=1024:{hard}", "opentwine"
    ).strip()
    tw = ["buildah", "run", *options, container, "--", "tw"]

    def end(process):
        for child in psutil.Process(process.pid).children(recursive=True)[::-1]:
            child.kill()
        process.wait()

    with ExitStack() as cleanup:
        cleanup.callback(run, "buildah", "rm", container)
        run(*tw, "migrate")
        token = run(*tw, "bootstrap").strip()
        started = [subprocess.Popen([*tw, part]) for part in ("server", "scheduler")]
        for process in started:
            cleanup.callback(end, process)
        client = cleanup.enter_context(Client(f"http://{address}", token))
        wait_until(lambda: list(client.shards.list()), ignoring=Unavailable)
        for part in ("server", "scheduler"):
            wait_until(lambda part=part: run(*tw, "health", part))
        page = httpx.get(f"http://{address}/", trust_env=False, follow_redirects=True)
        assert page.status_code == 401 and "<html" in page.text
        client.jobs.apply({"kind": "job", "name": "web", "count": 0, "command": ["true"]})
        assert [job.name for job in client.jobs.list()] == ["web"]

        for process in started:
            inside = psutil.Process(process.pid).children(recursive=True)[-1]
            assert inside.uids().real == 7700 and Path(inside.cmdline()[1]).name == "tw"
            limits = Path(f"/proc/{inside.pid}/limits").read_text()
            assert re.search(rf"open files +{hard} +{hard} ", limits)
