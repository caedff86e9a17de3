"""A real Prometheus on loopback that scrapes nothing."""

import contextlib
import shutil
import subprocess

import httpx
import pytest

from support.waiting import wait_until


@contextlib.contextmanager
def empty_prometheus(folder, port):
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not installed")
    (folder / "prometheus.yml").write_text("{}")
    url = f"http://127.0.0.1:{port}"
    options = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen(["prometheus", *options], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(
                lambda: httpx.get(f"{url}/-/ready", trust_env=False).is_success,
                ignoring=httpx.TransportError,
            )
            yield url
        finally:
            server.kill()
