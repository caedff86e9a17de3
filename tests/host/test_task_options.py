"""HTTPS and liveness checks, container options and an image's STOPSIGNAL, through a real agent."""

import shutil
import sys

import pytest

from opentwine.host.containers.pull import ImageConfig
from opentwine.host.folder import AgentFolder
from opentwine.host.network.cni import plugin_path
from opentwine.host.readiness import check_host
from opentwine.host.settings import AgentSettings
from opentwine.schemas.features import FEATURES
from support.certificates import self_signed
from support.images import busybox_image, mounts_under, needs_containers, needs_private_network, run
from support.waiting import wait_until

QUICK = {"interval": "50ms", "timeout": "30s"}
UNTIL_STOPPED = "trap 'exit 0' TERM; sleep 1000 & wait"
# Answers 200 only if TLS asked for its name, and the request has both headers.
TLS_SERVER = """
import http.server, ssl, sys
asked = []
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        seen = (asked[-1], self.headers["Host"], self.headers.get_all("User-Agent"), self.path)
        self.send_response(200 if seen == ("shop.test", "shop.test:443", ["us"], "/ready") else 421)
        self.end_headers()
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*sys.argv[2:])
tls.sni_callback = lambda _, name, __: asked.append(name)
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return busybox_image(tmp_path_factory.mktemp("busybox")).name


def output_of(agent, script, **spec):
    task = agent.run(script, type="batch", resources={"cpu": 1}, **spec)
    task.until(state="exited", exit_code=0)
    return task.logs().split()


def test_an_https_check_sends_its_headers_and_accepts_any_certificate(agent, claims, tmp_path):
    files = [*map(str, self_signed(tmp_path, "shop.test"))]

    def start(command, **check):
        health = {"https": "/ready", "grace": "0s", **QUICK, **check}
        return agent.run(command=command, health=health, launch={"ports": {"web": claims.port()}})

    secure = [sys.executable, "-c", TLS_SERVER, "${ports.web}", *files]
    right = start(secure, headers={"host": "shop.test:443", "user-agent": "us"})
    bare = start(secure)
    plain = start([sys.executable, "-m", "http.server", "-b", "127.0.0.1", "${ports.web}"])

    right.until(healthy=True)
    bare.until(saying="GET /ready answered 421")
    plain.until(saying="TLS failed")
    for task in (right, bare, plain):
        task.tear_down()


def test_a_failing_liveness_check_restarts_a_task_that_is_healthy(agent):
    check = ["sh", "-c", "echo >checked; test ! -e stuck"]
    liveness = {"command": check, "grace": "1h", "failures": 2, **QUICK}
    task = agent.run(f"rm -f stuck; {UNTIL_STOPPED}", liveness=liveness)
    pid = task.until(healthy=True)["pid"]
    # The second check begins only after the first has passed, which ends the grace period.
    for _ in range(2):
        (task.work / "checked").unlink(missing_ok=True)
        task.read("checked")

    (task.work / "stuck").touch()

    assert task.until(healthy=True, restarts=1)["pid"] != pid
    reason = "Its liveness check fails: the command exited with code 1. It was therefore restarted."
    assert reason in [report["reason"] for report in task.history()]
    task.tear_down()


def test_liveness_neither_restarts_a_task_in_its_grace_period_nor_affects_its_health(agent):
    liveness = {"command": ["sh", "-c", "echo >>checked; false"], "grace": "1h", "failures": 1}
    task = agent.run(UNTIL_STOPPED, liveness=liveness | QUICK)

    wait_until(lambda: len(task.read("checked")) > 3)

    assert (task.report["healthy"], task.report["restarts"]) == (True, 0)
    task.tear_down()


@needs_containers()
@pytest.mark.parametrize(
    "network", ["host", pytest.param("private", marks=needs_private_network())]
)
def test_workdir_hostname_and_read_only(agent, busybox, network):
    script = "pwd; cat note; hostname; hostname -i >/dev/null && echo resolves; "
    script += "touch /tmp/x 2>/dev/null || echo refused; touch /data/x && echo written"
    printed = output_of(
        agent,
        script,
        image=busybox,
        network=network,
        workdir="/srv/app",
        files={"note": {"text": "hello\n"}},
        hostname="web-${task.index}",
        read_only=True,
        volumes={"data": {"path": "/data"}},
    )
    assert printed == ["/srv/app", "hello", "web-0", "resolves", "refused", "written"]


@needs_containers()
@pytest.mark.parametrize(
    ("user", "capabilities", "effective"),
    [
        ("root", {"drop": ["CHOWN", "NET_RAW"]}, 0x5EA),
        ("root", {"drop": ["ALL"], "add": ["cap_ipc_lock"]}, 0x4000),
        ("app", {"add": ["IPC_LOCK"]}, 0x4000),
    ],
)
def test_capabilities_are_dropped_and_added(agent, busybox, user, capabilities, effective):
    script = "grep CapEff /proc/self/status"
    _, mask = output_of(agent, script, image=busybox, user=user, capabilities=capabilities)
    assert int(mask, 16) == effective


@needs_containers()
def test_an_added_capability_brings_the_system_calls_that_it_is_for(agent, busybox):
    script = "hostname changed 2>/dev/null && echo allowed || echo refused"
    assert output_of(agent, script, image=busybox) == ["refused"]
    added = {"add": ["SYS_ADMIN"]}
    assert output_of(agent, script, image=busybox, capabilities=added) == ["allowed"]


@needs_containers()
@pytest.mark.parametrize(("stop", "code"), [({}, 11), ({"signal": "TERM"}, 12)])
def test_the_image_s_stop_signal_is_sent_unless_the_job_names_one(agent, tmp_path, stop, code):
    image = busybox_image(tmp_path, StopSignal="SIGUSR1").name
    script = "trap 'exit 11' USR1; trap 'exit 12' TERM; echo ready; sleep 1000 & wait"
    task = agent.run(script, image=image, stop=stop)
    task.until(state="running")
    wait_until(task.logs)
    task.stop().until(state="exited", exit_code=code)


@pytest.mark.parametrize(
    ("text", "number"),
    [("SIGQUIT", 3), ("winch", 28), ("2", 2), ("SIGRTMIN+3", 37), ("0", None), ("NOPE", None)],
)
def test_an_image_s_stop_signal_is_read_in_every_spelling(text, number):
    assert ImageConfig(StopSignal=text).stop_signal_number == number


@needs_containers()
@needs_private_network()
def test_a_private_task_is_probed_at_its_inner_port_and_may_bring_its_own_hosts_file(
    agent, busybox, claims
):
    task = agent.run(
        "httpd -p ${ports.web} -h /etc; " + UNTIL_STOPPED,
        image=busybox,
        user="app",
        network="private",
        ports={"web": {"to": 80}},
        files={"/etc/hosts": {"text": "192.0.2.9 mine\n"}},
        health={"tcp": "80", **QUICK},
        launch={"ports": {"web": claims.port()}},
    )
    task.until(healthy=True)

    answer = task.ask("http", port="web", path="/hosts").finish()

    assert (answer.code, answer.text()) == (200, "192.0.2.9 mine\n")
    task.tear_down()


@needs_containers()
@needs_private_network()
def test_an_agent_killed_while_linking_a_task_starts_it_again_and_leaves_nothing(
    new_agent, busybox, tmp_path
):
    # A plugin that does its work, and then kills the agent before the agent hears of the result.
    real = shutil.which("ptp", path=plugin_path())
    plugin = tmp_path / "ptp"
    plugin.write_text(f'#!/bin/sh\n{real}\nrm "$0"\nkill -9 $PPID\n')
    plugin.chmod(0o755)
    agent = new_agent(CNI_PATH=f"{tmp_path}:{plugin_path()}").start_agent()
    task = agent.run(UNTIL_STOPPED, image=busybox, network="private")
    assert agent.process.wait(90) == -9

    agent.start_agent()
    task.until(state="running", healthy=True)
    router = agent.folder / "network/router"
    assert len(list(router.glob("leases/*/10.*"))) == 1
    assert run("nsenter", f"--net={router}/namespace", "ip", "-brief", "link").count("veth") == 1

    task.tear_down()
    assert mounts_under(agent.folder) == []
    listed = run("ip", "-brief", "link") + run("nft", "list", "tables")
    assert AgentFolder(agent.folder).tag not in listed


def test_a_host_without_the_plugins_says_so_and_does_not_report_the_feature(tmp_path, monkeypatch):
    monkeypatch.setenv("CNI_PATH", str(tmp_path))

    readiness = check_host(AgentSettings.read({"TW_AGENT_DIR": str(tmp_path), "TW_AGENT_DEV": "1"}))

    assert set(FEATURES) - set(readiness.features) == {"private-network"}
    assert "containernetworking-plugins" in " ".join(readiness.features_lack["private-network"])
