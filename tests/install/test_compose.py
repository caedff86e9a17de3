"""docker-compose.yml, as far as it can be tried without a Docker engine.

Compose itself reads the file. OpenTwine's services then run as plain processes, with the commands
and settings that Compose would give them, against a real PostgreSQL and a real Temporal.
"""

import json
import re
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from opentwine.host.settings import AgentSettings
from opentwine.schemas.errors import Unavailable
from opentwine.sdk.client import Client
from opentwine.workers.dev.postgres import Postgres
from opentwine.workers.dev.processes import START_TIMEOUT, Processes
from opentwine.workers.dev.tools import POSTGRES, TEMPORAL, find_tool
from opentwine.workers.install import reach
from support.docker_compose import COMPOSE
from support.stack import TW, clean_environment
from support.waiting import wait_until

ROOT = Path(__file__).parents[2]


def run(*command, env=None, cwd=None, check=True):
    env = clean_environment() | (env or {})
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def compose_config(folder, **options):
    for name in ("docker-compose.yml", "Dockerfile"):
        shutil.copy(ROOT / name, folder)
    return run(find_tool(COMPOSE), "config", "--format=json", cwd=folder, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("compose")
    shutil.copytree(ROOT / "deploy", made / "deploy")
    run("deploy/compose/prepare", "tw.example.com", cwd=made)
    return made


@pytest.fixture(scope="module")
def services(folder):
    return json.loads(compose_config(folder).stdout)["services"]


def test_there_is_no_default_secret(tmp_path):
    refused = compose_config(tmp_path, check=False)
    assert refused.returncode != 0 and "run deploy/compose/prepare" in refused.stderr


def test_only_tls_ports_are_public_and_every_mounted_file_exists(services):
    ports = [(name, port) for name, each in services.items() for port in each.get("ports", [])]
    assert {name for name, port in ports if "host_ip" not in port} == {"server-1", "server-2"}
    mounts = [mount for each in services.values() for mount in each.get("volumes", [])]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")


def test_temporals_settings_change_no_other_namespace_where_temporal_allows_that(services):
    ours = {"namespace": services["server-1"]["environment"]["TW_TEMPORAL_NAMESPACE"]}
    config = yaml.safe_load((ROOT / "deploy/compose/temporal.yaml").read_text())
    shared = {key for key, values in config.items() for v in values if v.get("constraints") != ours}
    assert shared == {"history.transferProcessorMaxPollRPS", "history.timerProcessorMaxPollRPS"}


@pytest.fixture
def database_port(tmp_path, claims, services):
    """A PostgreSQL of its own, prepared as the container's first start does."""
    server = Postgres(
        Processes(tmp_path), tmp_path / "postgres", claims.port(), "x", ("fsync=off",)
    )
    try:
        server.start()
        # This server's superuser has the name that the script wants for OpenTwine's.
        psql = [find_tool(POSTGRES).resolve().with_name("psql"), "--set=ON_ERROR_STOP=1"]
        run(*psql, "-c", "CREATE ROLE postgres SUPERUSER LOGIN PASSWORD 'x'", server.url())
        psql.append(f"--dbname=postgresql://postgres:x@127.0.0.1:{server.port}/postgres")
        run(*psql, "-c", "ALTER ROLE opentwine RENAME TO former")
        script = services["postgres"]["volumes"][1]["source"]
        run(*psql, "--file", script, env=services["postgres"]["environment"])
        yield server.port
    finally:
        server.stop()
        shutil.rmtree(server.folder, ignore_errors=True)


@pytest.mark.timeout(900)
def test_a_fresh_install_takes_a_host_in_over_tls(
    folder, services, database_port, temporal, claims
):
    url_port = claims.port()
    outside = {
        "postgres:5432": f"127.0.0.1:{database_port}",
        "temporal:7233": temporal.address,
        "0.0.0.0:7700": f"127.0.0.1:{url_port}",
        "0.0.0.0:7701": f"127.0.0.1:{claims.port()}",
        "/run/secrets/tls-cert": str(folder / "tls/server.crt"),
        "/run/secrets/tls-key": str(folder / "tls/server.key"),
    }
    url, authority = f"https://localhost:{url_port}", folder / "tls/ca.crt"

    def settings(service):
        inside = "|".join(map(re.escape, outside))
        given = services[service]["environment"].items()
        return {key: re.sub(inside, lambda found: outside[found[0]], text) for key, text in given}

    def start(name, *arguments, env):
        with (folder / f"{name}.log").open("a") as log:
            # Docker Engine 29 starts a process with this soft limit of open files.
            command = ["prlimit", "--nofile=1024:", TW, *arguments]
            process = subprocess.Popen(command, env=clean_environment() | env, stderr=log)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        return process

    def is_healthy(service):
        check = services[service]["healthcheck"]["test"][2:]
        return run(TW, *check, env=settings(service), check=False).returncode == 0

    run(TW, *services["migrate"]["command"], env=settings("migrate"))
    too_early = run(TW, "scheduler", env=settings("scheduler-1"), check=False)
    assert too_early.returncode == 1 and "has no namespace opentwine" in too_early.stderr
    assert not is_healthy("scheduler-1")
    path = {"PATH": f"{find_tool(TEMPORAL).parent}:/usr/bin:/bin", "HOME": str(folder)}
    script = services["temporal-namespace"]["volumes"][0]["source"]
    run("sh", script, env=settings("temporal-namespace") | path)

    with ExitStack() as cleanup:
        control_plane = [
            start(name, *services[name]["command"], env=settings(name))
            for name in ("server-1", "scheduler-1")
        ]
        admin = run(TW, "bootstrap", env=settings("migrate")).stdout.strip()
        client = cleanup.enter_context(Client(url, admin, ca_file=authority))
        wait_until(lambda: list(client.shards.list()), START_TIMEOUT, ignoring=Unavailable)

        invitation = client.tokens.create("join")
        agent = [
            "agent",
            "--url",
            url,
            "--ca-file",
            authority,
            "--name=db-1",
            "--address=127.0.0.1",
        ]
        agent += ["--dir", folder / "agent"]
        env = {"TW_AGENT_DEV": "1", "TW_LOG_FORMAT": "json"}
        joining = start("agent", *agent, "--join-token", invitation.token, env=env)
        wait_until(
            lambda: [host.state for host in client.hosts.list()] == ["healthy"], START_TIMEOUT
        )
        assert (folder / "agent/token").stat().st_mode & 0o777 == 0o600

        def reached(token, name="db-1", trusted=authority, **kind):
            host = AgentSettings.read({"TW_URL": url, "TW_AGENT_NAME": name})
            found = reach.check_servers(host, reach.trusting(trusted), token, **kind)
            return {each.subject: each.remedy for each in found}

        # What `tw doctor` and `tw install agent` check from a host.
        own = (folder / "agent/token").read_text().strip()
        assert reached(own) == {"server": "", "token": "", "gateway": ""}
        assert "--name NAME" in reached(own, name="db-2")["token"]
        assert "To join again" in reached(invitation.token)["token"]
        assert reached(admin, of_host=False)["token"] == ""
        assert "Correct TW_TOKEN" in reached("twt_wrong", of_host=False)["token"]
        assert "--ca-file" in reached(own, trusted=None)["server"]

        client.tokens.revoke(invitation.id)
        joining.terminate(), joining.wait()
        start("agent", *agent, env=env)
        command = [sys.executable, "-c", "print('hello')"]
        client.jobs.apply({"kind": "job", "name": "once", "type": "batch", "command": command})
        assert client.jobs.wait("once", START_TIMEOUT).state == "succeeded"
        wait_until(lambda: is_healthy("server-1") and is_healthy("scheduler-1"))
        for process in control_plane:
            soft, hard = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
            assert soft == hard

    for name in ("server-1", "agent"):
        lines = [json.loads(line) for line in (folder / f"{name}.log").read_text().splitlines()]
        assert lines and all({"time", "level", "logger", "message"} <= set(line) for line in lines)
