"""Tests of single parts of the agent, without an agent process."""

import asyncio
import contextlib
import json
import os
import random
import socket
import ssl
import subprocess
import time

import pytest
import typer
from typer.testing import CliRunner

from opentwine.cli.agent import agent as agent_command
from opentwine.host import monitor
from opentwine.host.driver import LOG_NAME
from opentwine.host.errors import SetupError
from opentwine.host.facts import gpu_models
from opentwine.host.files import remove_tree
from opentwine.host.folder import AgentFolder
from opentwine.host.health import probe_http
from opentwine.host.link import HttpClient, ServerLink
from opentwine.host.logs import LogReader, collect_logs
from opentwine.host.monitored import Monitored, kernel_boot_id
from opentwine.host.plans import files_of, make_folders, plan_of
from opentwine.host.ports import ports_in_use
from opentwine.host.process_driver import ProcessDriver
from opentwine.host.settings import AgentSettings
from opentwine.host.templates import Templates
from opentwine.schemas.errors import BadInput, Refusal, Unavailable
from opentwine.schemas.messages.agent_api import ENROL_PATH, Enrolled, Launch, Usage
from support.agent_rig import TOKEN, StandInServer
from support.certificates import self_signed


def launch_of(ports=None, **spec):
    return Launch(
        job="web",
        index=0,
        generation=1,
        revision=1,
        spec={"command": ["true"], **spec},
        host="h",
        address="127.0.0.1",
        ports=ports or {},
    )


def drain(reader):
    return b"".join(data for pieces in iter(reader.read, []) for _, data in pieces)


@pytest.mark.parametrize("seed", range(10))
def test_a_log_reads_back_exactly_however_it_was_cut_and_rotated(tmp_path, seed):
    chance = random.Random(seed)
    lines = [chance.randbytes(chance.choice([0, 5, 300])).replace(b"\n", b" ") for _ in range(80)]
    text = b"\n".join(lines) + b"\n" + chance.choice([b"", b"unfinished"])
    log = monitor.LogWriter(str(tmp_path / LOG_NAME), 1024, 100)
    followed, position = b"", 0
    with contextlib.closing(LogReader(tmp_path)) as follower:
        while position < len(text):
            end = position + chance.randint(1, 400)
            log.write(b"stdout", text[position:end])
            position = end
            if chance.random() < 0.2:
                followed += drain(follower)
        assert followed + drain(follower) == text
    expected = [line + b"\n" for line in lines] + [b"unfinished"] * text.endswith(b"d")
    for count in (0, 1, 7, 80, 500):
        with contextlib.closing(LogReader(tmp_path)) as reader:
            reader.skip_to_last(count)
            assert drain(reader) == b"".join(expected[max(0, len(expected) - count) :])


def test_old_logs_are_deleted_by_age_and_size_except_those_of_current_attempts(tmp_path):
    for name, days in {"live": 30, "new": 0, "older": 1, "oldest": 2, "ancient": 8}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / LOG_NAME).write_bytes(b"x" * 100_000)
        for path in (tmp_path / name / LOG_NAME, tmp_path / name):
            os.utime(path, (0, time.time() - days * 86400))
    collect_logs(tmp_path, {"live"})
    assert {path.name for path in tmp_path.iterdir()} == {"live", "new", "older", "oldest"}
    collect_logs(tmp_path, {"live"}, size=250_000)
    assert {path.name for path in tmp_path.iterdir()} == {"live", "new", "older"}


async def test_a_template_is_stopped_at_each_bound_and_the_next_one_still_renders():
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
    refusals = {
        loops.replace("BODY", ""): "CPU time",
        loops.replace("BODY", "x" * 1000): "more than 4 MiB",
        "{{ 'x' * ports.items ** 10 }}": "too much memory",
        "{{ ports.__class__ }}": "unsafe",
        "a\n{{ nope }}": "line 2: 'nope' is undefined",
    }
    context = {"ports": {"items": 10}}
    async with contextlib.aclosing(Templates()) as templates:
        for text, reason in refusals.items():
            with pytest.raises(SetupError, match=reason):
                await templates.render("a.conf", text, context)
            assert await templates.render("a.conf", "<{{ ports.items }}>\n", context) == "<10>\n"


@pytest.mark.parametrize("link", ["etc", "etc/settings"])
async def test_files_are_not_written_through_links_that_an_earlier_run_left(tmp_path, link):
    folder = AgentFolder(tmp_path / "agent")
    folder.open()
    folder.close()
    outside = tmp_path / "outside"
    (outside / "etc").mkdir(parents=True)
    (outside / "etc/settings").write_text("untouched")
    launch = launch_of(files={"etc/settings": {"text": "new"}})
    plan = plan_of(launch, folder)
    plan.files.extend(await files_of(launch, folder, Templates()))
    make_folders(plan)
    planted = plan.folders.root / "work" / link
    planted.parent.mkdir(parents=True)
    planted.symlink_to(outside / link)
    if link == "etc":
        with pytest.raises(SetupError, match="'etc' is not a folder"):
            await ProcessDriver().prepare(plan)
    else:
        await ProcessDriver().prepare(plan)
        assert planted.read_text() == "new"
    remove_tree(plan.folders.root)
    assert (outside / "etc/settings").read_text() == "untouched"


async def test_a_process_that_has_been_given_a_dead_monitors_pid_is_left_alone(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as other:
        try:
            (tmp_path / "monitor").write_text(f"{other.pid} 1 {kernel_boot_id()}")
            await Monitored(tmp_path, "gone").kill()
            assert Monitored(tmp_path, "gone").monitor_pid() is None
            assert other.poll() is None
        finally:
            other.kill()


def test_a_port_is_in_use_while_it_listens_but_not_with_only_closed_connections(claims):
    port = claims.port()
    launch = launch_of({"http": port})
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", port))
        listener.listen()
        assert ports_in_use(launch) == ["http"]
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
    assert ports_in_use(launch) == []


def test_a_folder_serves_one_agent_and_one_format(tmp_path):
    with contextlib.closing(AgentFolder(tmp_path)) as first:
        first.open()
        with pytest.raises(Refusal, match="another agent is using"):
            AgentFolder(tmp_path).open()
    (tmp_path / "format").write_text("99\n")
    with pytest.raises(Refusal, match="has format 99"):
        AgentFolder(tmp_path).open()


def test_gpus_are_named_by_their_short_model(tmp_path):
    for slot, model in enumerate(["NVIDIA A100-SXM4-80GB", "Tesla T4", "NVIDIA L40S"]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "information").write_text(f"Model: \t\t {model}\nIRQ: 1\n")
    assert gpu_models(tmp_path) == ["A100", "T4", "L40S"]


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"TW_URL": "localhost:7700"}, "is not an address"),
        ({"TW_URL": "http://localhost:port"}, "is not an address"),
        ({"TW_URL": "http://me:word@localhost"}, "is not an address"),
        ({"TW_AGENT_NAME": "Host_1"}, "is not a name"),
        ({"TW_AGENT_FACTS": "[1]"}, "not a JSON object"),
        ({"TW_AGENT_FACTS": '{"cores": 4}'}, "has no key 'cores'"),
        ({"TW_AGENT_PROCESS_DRIVER": "maybe"}, "must be 1 or 0"),
        ({"TW_CA_FILE": "/no/such/file"}, "does not exist"),
    ],
)
def test_a_bad_setting_is_named(variables, reason):
    with pytest.raises(BadInput, match=reason):
        AgentSettings.read({"TW_AGENT_NAME": "h", **variables})


def test_check_shows_the_facts_of_flags_and_variables_and_what_is_lacking(tmp_path):
    app = typer.Typer()
    app.command()(agent_command)
    flags = ["--check", "--json", "--name=h", f"--dir={tmp_path}", "--memory=4Gi", "--label=a=b=c"]
    env = {"PATH": str(tmp_path), "TW_AGENT_FACTS": '{"rack": "r1", "labels": {"d": "e"}}'}
    result = CliRunner().invoke(app, flags, env=env)
    found = json.loads(result.stdout)
    assert (result.exit_code, found["drivers"]) == (1, [])
    assert "runc is not installed" in found["containers_lack"]
    facts = found["facts"]
    assert (facts["rack"], facts["memory"]) == ("r1", 4 * 1024**3)
    assert facts["labels"] == {"a": "b=c", "d": "e"}


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        (b"HTTP/1.1 200 OK\n", None),
        (b"HTTP/1.0 204\n\n", None),
        (b"HTTP/1.1 302 Found\r\nLocation: /other\r\n\r\n", None),
        (b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\n", None),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nshort", None),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nplain", None),
        (b"HTTP/1.1 200 OK\r\nSet-Cookie: " + b"a" * 30_000 + b"\r\n\r\n", None),
        (b"HTTP/1.1 503 Busy\r\n\r\n", "answered 503"),
        (b"+PONG\r\n", "got no valid HTTP response"),
        (b"", "got no valid HTTP response"),
    ],
    ids=lambda value: str(value)[:50],
)
async def test_an_http_check_sends_one_request_and_goes_by_the_final_status(response, fault):
    requests = []

    async def respond(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).split()[1])
        writer.write(response)
        writer.close()

    async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
        found = await probe_http("127.0.0.1", server.sockets[0].getsockname()[1], "/a/../%2F?b=c")
    assert found == (fault and f"GET /a/../%2F?b=c {fault}")
    assert requests == [b"/a/../%2F?b=c"]


async def test_calls_to_a_server_check_its_certificate_and_use_no_proxy(
    tmp_path, monkeypatch, claims
):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{claims.port()}")
    monkeypatch.setenv("no_proxy", "")
    cert, key = self_signed(tmp_path, "localhost")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)

    async def enrol(url, ca_file):
        async with contextlib.aclosing(HttpClient([url], ca_file)) as http:
            return await ServerLink(http, [url], TOKEN).call(ENROL_PATH, Usage(), Enrolled)

    with contextlib.closing(StandInServer(7, tls)) as server:
        assert (await enrol(server.url, cert)).gateway_port == 7
        with pytest.raises(Unavailable, match="certificate verify failed"):
            await enrol(server.url, None)
