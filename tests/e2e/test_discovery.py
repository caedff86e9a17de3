"""Finding tasks: through a real Traefik and Prometheus, and from one job to another."""

import contextlib
import json
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from opentwine.workers.dev.tools import Tool, find_tool
from support.services import QUICK, client_of, roll_out, run_in, tasks_of
from support.waiting import wait_until

MANUAL = Path(__file__).parents[2] / "docs/discovery.md"
TRAEFIK = Tool("traefik", "3.7.1", ("traefik",), oldest=(3, 0), version_option="version")
# It dies at the signal, with whatever requests it has.
SERVER = ["python3", "-m", "http.server", "--bind", "${host.address}", "${ports.http}"]


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        yield opened


def settings_from_the_manual(file, stack, client, **replaced):
    text = re.search(rf"(?s)# {file}\n(.*?)```", MANUAL.read_text())[1]
    access = [("https://tw.example.com", stack.env["TW_URL"])]
    access += [("TOKEN", client.tokens.create("reader").token)]
    for old, new in [*replaced.values(), *access]:
        assert old in text
        text = text.replace(old, new)
    return yaml.safe_load(text)


@contextlib.contextmanager
def running(folder, settings, *command):
    (folder / "settings.yml").write_text(yaml.safe_dump(settings))
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


def front(release):
    return {
        "name": "front",
        "count": 3,
        "command": SERVER,
        "files": {"index.html": {"text": release}, "metrics": {"text": "answer 42\n"}},
        "ports": {"http": "auto"},
        "health": {"http": "/", "interval": "200ms", "timeout": "10s"},
        # Traefik needs as long to take a task in as to let one go.
        "update": {"max_unavailable": 2, "min_healthy": "1s"},
        "stop": {"delay": "3s"},
    }


def test_a_rolling_update_under_load_through_traefik_fails_no_request(
    stack, client, claims, tmp_path
):
    address = f"127.0.0.1:{claims.port()}"
    settings = settings_from_the_manual(
        "traefik.yml", stack, client, listen=(":80", address), pace=("val: 1s", "val: 250ms")
    )
    settings["global"] = {"checkNewVersion": False, "sendAnonymousUsage": False}
    answers, enough = [], threading.Event()
    host = {"Host": "front.apps.example.com"}

    def keep_asking():
        while not enough.wait(0.03):
            answer = http.get("/")
            answers.append((answer.status_code, answer.text))

    with (
        running(tmp_path, settings, find_tool(TRAEFIK), "--configFile=settings.yml"),
        httpx.Client(
            base_url=f"http://{address}", headers=host, trust_env=False, timeout=60
        ) as http,
        ThreadPoolExecutor() as pool,
    ):
        roll_out(client, front("old"))
        wait_until(lambda: http.get("/").text == "old", ignoring=httpx.TransportError)
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            roll_out(client, front("new"))
        finally:
            enough.set()
        for asker in askers:
            asker.result()

    assert set(answers) == {(200, "old"), (200, "new")}
    assert len(answers) > 50


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_prometheus_finds_and_scrapes_the_tasks(stack, client, claims, tmp_path):
    address = f"127.0.0.1:{claims.port()}"
    settings = settings_from_the_manual(
        "prometheus.yml", stack, client, only=("=metrics", "=http&job=front"), pace=("15s", "1s")
    )
    options = ["--config.file=settings.yml", "--storage.tsdb.path=data"]

    def scraped():
        answer = httpx.get(f"http://{address}/api/v1/query?query=answer", trust_env=False)
        assert answer.is_success
        return {
            (*map(each["metric"].get, ("tw_job", "tw_task", "instance")), each["value"][1])
            for each in answer.json()["data"]["result"]
        }

    with running(tmp_path, settings, "prometheus", f"--web.listen-address={address}", *options):
        client.jobs.apply({"kind": "job"} | front("new"))
        client.jobs.wait("front", 90)
        expected = {
            ("front", str(task.index), f"{task.address}:{task.ports['http']}", "42")
            for task in tasks_of(client, "front")
        }
        assert len(expected) == 3
        wait_until(scraped, holds=expected.__eq__, ignoring=httpx.TransportError)
    client.jobs.delete("front")


def test_whatever_stops_a_task_it_leaves_discovery_and_waits_before_its_signal(client, tmp_path):
    delay = 3

    def job(cause):
        script = f"trap 'touch {tmp_path}/{cause}; exit' TERM; sleep 3600 & wait"
        fields = {"command": ["sh", "-c", script], "stop": {"delay": f"{delay}s"}}
        return {"kind": "job", "name": f"leaves-{cause}", "update": QUICK} | fields

    causes = {
        "rollout": lambda _: client.jobs.apply(job("rollout") | {"env": {"RELEASE": "2"}}),
        "restart": client.jobs.restart,
        "replace": lambda name: client.jobs.replace(name, 0),
        "scale": lambda name: client.jobs.scale(name, 0),
        "stop": client.jobs.stop,
        "delete": client.jobs.delete,
    }

    def stop_by(cause):
        name, signalled = f"leaves-{cause}", tmp_path / cause
        [listed] = client.discovery.endpoints(name).endpoints
        asked = time.time()
        causes[cause](name)
        wait_until(lambda: listed not in client.discovery.endpoints(name).endpoints)
        assert not signalled.exists(), cause
        wait_until(signalled.exists)
        assert signalled.stat().st_mtime - asked >= delay, cause

    roll_out(client, *map(job, causes))
    with ThreadPoolExecutor(len(causes)) as pool:
        list(pool.map(stop_by, causes))


def test_a_job_waits_for_its_reference_and_restarts_through_the_gate_when_it_changes(
    client, claims
):
    nap = {"kind": "job", "command": ["sleep", "3600"], "update": QUICK}
    env = {"DB": "${jobs.referred.address}:${jobs.referred.ports.pg}"}
    # Nobody runs this controller, so only an operator's approval lets a restart through.
    client.jobs.apply(nap | {"name": "referring", "env": env, "controller": {"name": "absent"}})
    wait_until(lambda: "waits for job referred" in client.jobs.summary("referring").waiting)

    def move_referred():
        roll_out(client, nap | {"name": "referred", "ports": {"pg": claims.port()}})
        [task] = tasks_of(client, "referred")
        return f"{task.address}:{task.ports['pg']}\n"

    first = move_referred()
    wait_until(lambda: client.jobs.summary("referring").healthy)
    assert run_in(client, "referring", "printenv", "DB") == first

    second = move_referred()
    [restart] = wait_until(lambda: list(client.jobs.operations("referring")))
    assert (restart.kind, restart.state) == ("restart", "pending")
    assert run_in(client, "referring", "printenv", "DB") == first

    before = tasks_of(client, "referring")[0].generation
    client.jobs.approve("referring")
    wait_until(lambda: (t := tasks_of(client, "referring")[0]).generation > before and t.healthy)
    assert run_in(client, "referring", "printenv", "DB") == second


def test_a_task_loses_another_team_s_endpoints_when_that_team_becomes_private(stack, tmp_path):
    def apply(*documents, check=True):
        return stack.tw("apply", "-", input=json.dumps(documents), check=check)

    def endpoints():
        return json.loads(Path((tmp_path / "where").read_text().strip()).read_text())["ledger"]

    bank, job = (
        {"kind": "entitlement", "name": "bank"},
        {"kind": "job", "update": {"min_healthy": 0}},
    )
    ledger = job | {"name": "ledger", "entitlement": "bank", "command": ["sleep", "600"]}
    script = f"echo $TW_ENDPOINTS_FILE > {tmp_path}/where; exec sleep 600"
    reader = job | {"name": "reader", "command": ["sh", "-c", script], "discover": ["ledger"]}
    assert "it uses job ledger of entitlement bank" in apply(bank, ledger, reader).stderr
    wait_until(endpoints, ignoring=(OSError, ValueError))

    assert "lose them: reader" in apply(bank | {"private": True}).stderr
    wait_until(lambda: endpoints() == [])
    refused = apply(reader, check=False)
    assert refused.returncode and "entitlement bank, which is private" in refused.stderr
    apply(bank)
    wait_until(endpoints)
    for name in ("reader", "ledger"):
        stack.tw("job", "delete", name, "--detach")
