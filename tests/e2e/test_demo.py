"""`tw demo`, as a newcomer runs it: from an installed wheel into a pipe, and on a terminal."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest

from opentwine.cli.demo.etcd_client import connect
from opentwine.cli.demo.figures import Figures
from opentwine.schemas.dev_folder import read_dev_env
from opentwine.sdk.client import Client
from support.images import run
from support.stack import TW, clean_environment

ROOT = Path(__file__).parents[2]
GOOD = Figures(
    members=3,
    leader=1,
    restart_order=[0, 2, 1],
    leader_changes=1,
    acknowledged_writes=100,
    retried_writes=2,
    failed_writes=0,
    lost_writes=0,
    slowest_write_seconds=0.1,
    rollout_seconds=9,
)


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({}, []),
        ({"failed_writes": 1}, []),
        ({"restart_order": [0, 1, 2]}, ["the leader was not last"]),
        ({"restart_order": [0, 1]}, ["not every member was restarted"]),
        ({"leader_changes": 2}, ["leadership changed 2 times"]),
        ({"lost_writes": 1}, ["etcd lost 1 acknowledged write"]),
        ({"acknowledged_writes": 0}, ["no write was acknowledged"]),
    ],
)
def test_the_verdict_follows_the_figures(change, faults):
    assert replace(GOOD, **change).faults() == faults


@pytest.fixture
def scratch(tmp_path):
    """The demo's TMPDIR. Afterwards nothing may be left in it, or be running from it."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    yield folder
    assert [
        process.info
        for process in psutil.process_iter(["cmdline", "environ"])
        if (process.info["environ"] or {}).get("TMPDIR") == str(folder)
    ] == []
    assert list(folder.glob("opentwine-demo-*")) == []


def install_from_wheel(folder):
    source, site = folder / "source", folder / "site"
    linked = [each.resolve() for each in (ROOT / "src/opentwine").iterdir() if each.is_symlink()]
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for each in (ROOT / "src", *linked):
        shutil.copytree(each, source / each.name, symlinks=True, ignore=leftovers)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    shutil.rmtree(source)
    return site


@pytest.mark.timeout(600)
def test_from_a_wheel_the_leader_goes_last_no_write_is_lost_and_nothing_stays(tmp_path, scratch):
    site = install_from_wheel(tmp_path)
    env = clean_environment() | {"PYTHONPATH": str(site), "TMPDIR": str(scratch)}
    where = [sys.executable, "-c", "import opentwine; print(opentwine.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(site))

    done = subprocess.run(
        [site / "bin/tw", "demo", "--json"],
        env=env,
        cwd=scratch,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert sorted(figures["restart_order"]) == [0, 1, 2, 3, 4]
    assert figures["restart_order"][-1] == figures["leader"]
    assert (figures["leader_changes"], figures["lost_writes"]) == (1, 0)
    assert figures["acknowledged_writes"] > 0
    assert f"task {figures['leader']} leads, and goes last" in done.stderr


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_on_a_terminal_a_tour_follows_and_the_fleet_runs_until_ctrl_c(scratch):
    ours, theirs = pty.openpty()
    env = clean_environment() | {"TMPDIR": str(scratch)}
    with (
        subprocess.Popen([TW, "demo"], env=env, stdin=theirs, stdout=theirs, stderr=theirs) as demo,
        open(ours, errors="replace") as terminal,
    ):
        os.close(theirs)
        try:
            shown = ""
            while "What happens:" not in shown:
                try:
                    shown += terminal.readline()
                except OSError:
                    pytest.fail(f"the demo ended by itself:\n{shown}")
            [folder] = scratch.glob("opentwine-demo-*")
            stack = read_dev_env(folder)
            with Client(stack["TW_URL"], stack["TW_TOKEN"]) as client:
                check_the_fleet(client)
            link = re.search(r"Pages +(\S+)", shown)[1]
            page = httpx.get(link, follow_redirects=True, trust_env=False, timeout=60)
            assert page.is_success
        finally:
            demo.send_signal(signal.SIGINT)
            code = demo.wait(120)
    assert code == 0


def check_the_fleet(client):
    assert client.jobs.summary("web").revision >= 2
    assert client.maintenances.status("kernel-patch").state == "done"
    borrowed = {host.name for host in client.hosts.list(lent_to="research")}
    assert {task.host for task in client.tasks.list("train")} == borrowed != set()

    members = {
        t.index: f"http://{t.address}:{t.ports['client']}" for t in client.tasks.list("etcd")
    }
    with connect(members) as etcd:
        with etcd.writing() as writes:
            pass
        [(key, value)] = list(writes.acknowledged.items())[:1]
        assert etcd.missing({key: value}) == set()
        # The check for lost writes can fail.
        assert etcd.missing({key: "other", "demo/unwritten": value}) == {key, "demo/unwritten"}
