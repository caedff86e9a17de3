"""Tasks with `network: private` under a plain `tw dev`, whose hosts share the machine's network."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from opentwine.host.folder import AgentFolder
from support import images
from support.network import HostNetwork
from support.network_app import App, app
from support.services import client_of, roll_out, run_in
from support.stock_images import python_image
from support.waiting import wait_until

pytestmark = [images.needs_containers(), images.needs_private_network()]

FROM_DNS, FROM_HOSTS_FILE = "192.0.2.77", "192.0.2.78"


def global_settings():
    root = Path("/proc/sys/net")
    files = [root / "ipv4/ip_forward", *root.glob("bridge/*")]
    files += [f for each in ("all", "default", "lo") for f in root.glob(f"ipv4/conf/{each}/*")]
    return {file: file.read_text() for file in files}


@pytest.fixture(scope="module")
def name_server(claims):
    """Answers only its own machine, as a local resolver does. All names have one address."""
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind((f"127.0.{claims.loopback_subnet()}.53", 53))
    record = bytes.fromhex("c00c 0001 0001 00000001 0004") + socket.inet_aton(FROM_DNS)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                query, sender = server.recvfrom(512)
                header = query[:2] + bytes.fromhex("8180 0001 0001 0000 0000")
                if sender[0].startswith("127."):
                    server.sendto(header + query[12:] + record, sender)

    threading.Thread(target=serve, daemon=True).start()
    with server:
        yield server.getsockname()[0]


@pytest.fixture(scope="module")
def settings_before():
    return global_settings()


@pytest.fixture(scope="module")
def stack(new_module_stack, tmp_path_factory, name_server, settings_before):
    """It has a mount namespace of its own, only so that it can have its own name files."""
    etc = tmp_path_factory.mktemp("etc")
    (etc / "resolv.conf").write_text(f"nameserver {name_server}\n")
    (etc / "hosts").write_text(f"127.0.0.1 localhost\n{FROM_HOSTS_FILE} printer back\n")
    script = f'for f in hosts resolv.conf; do mount --bind {etc}/$f /etc/$f; done; exec "$@"'
    return new_module_stack(hosts=2, launcher=["unshare", "--mount", "sh", "-ec", script, "sh"])


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        yield opened


@pytest.fixture(scope="module")
def front(client, tmp_path_factory):
    image = python_image(tmp_path_factory.mktemp("python"))
    on_host = {"network": "host", "ports": {"web": 18080}, "env": {"LISTEN": "${host.address}"}}
    roll_out(
        client,
        app("front", image, on=1),
        app("back", image, count=2),
        app("plain", image, on=2, **on_host),
    )
    return App(client, "front")


def test_tasks_reach_each_other_on_any_dev_host(client, front):
    wait_until(lambda: front.reaches("back") == {"back-0", "back-1"})
    assert [front.ask("udp", f"back-{index}", 80) for index in (0, 1)] == ["back-0", "back-1"]
    assert front.ask("tcp", "plain", 18080) == "plain-0"
    assert App(client, "plain").ask("tcp", *front.socket) == "front-0"


def test_the_addresses_in_references_and_discovery_work_inside_a_private_task(client, front):
    for job, index in (("front", 0), ("back", 0), ("back", 1), ("plain", 0)):
        assert front.ask("tcp", *App(client, job, index).socket) == f"{job}-{index}"


def test_outside_names_resolve_as_on_the_host_unless_a_job_has_the_name(front):
    assert front.ask("resolve", "db.example.test") == FROM_DNS
    assert front.ask("resolve", "printer") == FROM_HOSTS_FILE
    assert FROM_HOSTS_FILE not in front.ask("resolve", "back")


def test_a_task_reaches_another_machine_through_an_interface_that_does_not_forward(
    client, front, tmp_path
):
    (tmp_path / "who").write_text("outside")
    (tmp_path / "large").write_bytes(bytes(4_000_000))
    with contextlib.closing(HostNetwork(["outside"])) as network:
        Path(f"/proc/sys/net/ipv4/conf/{network.bridge}/forwarding").write_text("0")
        address, enter = network.address_of("outside"), f"--net={network.namespace_of('outside')}"
        serve = ["nsenter", enter, sys.executable, "-m", "http.server", "-d", tmp_path, "80"]
        with subprocess.Popen(serve) as server:
            try:
                wait_until(lambda: front.ask("tcp", address, 80) == "outside")
                download = f"wget -qO- http://{address}/large | wc -c"
                assert run_in(client, "front", "sh", "-c", download).strip() == "4000000"
            finally:
                server.kill()


def test_apply_warns_of_an_image_s_volume_that_the_job_does_not_keep(stack, client, tmp_path):
    image = images.busybox_image(tmp_path, Volumes={"/data/db": {}, "/cache": {}})
    job = {"kind": "job", "name": "forgetful", "image": image.name, "command": ["sleep", "1000"]}
    job |= {"volumes": {"data": {"path": "/data"}}, "update": {"min_healthy": "100ms"}}

    printed = stack.tw("apply", "-", input=json.dumps(job))

    assert "warning: the image declares VOLUME '/cache', and" in printed.stdout + printed.stderr


def test_no_global_setting_changes_and_nothing_is_left_behind(stack, front, settings_before):
    tags = [AgentFolder(folder).tag for folder in (stack.folder / "hosts").iterdir()]

    def ours():
        listed = images.run("ip", "-brief", "link") + images.run("nft", "list", "tables")
        return [tag for tag in tags if tag in listed]

    assert ours() == tags
    assert global_settings() == settings_before
    assert stack.down() == 0
    assert ours() == []
