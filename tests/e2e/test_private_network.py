"""Tasks with `network: private`, on three hosts that are network namespaces of their own."""

from pathlib import Path

import httpx
import pytest

from opentwine.workers.dev.tools import ETCD, find_tool
from support import images
from support.network_app import REFUSED, UNKNOWN, App, app
from support.services import client_of, roll_out, run_in, tasks_of
from support.stock_images import python_image
from support.waiting import wait_until

pytestmark = [images.needs_containers(), images.needs_private_network()]

EXAMPLE = Path(__file__).parents[2] / "examples/etcd-private.yaml"
TEAMS = """
kind: entitlement
name: bank
share: default
private: true
---
kind: entitlement
name: guests
share: default
"""


@pytest.fixture(scope="module")
def stack(new_module_stack):
    patient = {"TW_SUSPECT_AFTER": "60s", "TW_LOST_AFTER": "120s"}
    return new_module_stack(hosts=3, namespaces=True, env=patient)


@pytest.fixture(scope="module")
def client(stack):
    with client_of(stack) as opened:
        yield opened


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return python_image(tmp_path_factory.mktemp("python"))


@pytest.fixture(scope="module")
def caller(client, image):
    """On host-1. It starts before every job that it calls."""
    roll_out(client, app("caller", image, on=1))
    return App(client, "caller")


@pytest.fixture(scope="module")
def web(client, image, caller):
    """Four tasks on three hosts."""
    roll_out(client, app("web", image, count=4, aliases=["www", "shop_web.internal"]))
    wait_until(lambda: caller.reaches("web", tries=80), holds=lambda found: found == EVERY_WEB)
    return [App(client, "web", index) for index in range(4)]


EVERY_WEB = {f"web-{index}" for index in range(4)}


def until_answered(task, expected, *call):
    __tracebackhide__ = True
    wait_until(
        lambda: task.ask(*call), holds=lambda answer: answer == expected, ignoring=httpx.HTTPError
    )


def test_a_host_with_no_private_task_has_no_rules_links_or_forwarding(stack, client, image):
    on_host = {"network": "host", "ports": {"web": "auto"}}
    roll_out(client, app("first", image, on=3, **on_host))

    assert network_of(stack, "host-3") == NOTHING
    assert stack.network.run("host-3", "cat", "/proc/sys/net/ipv4/ip_forward") == "0\n"


def network_of(stack, host):
    links = stack.network.run(host, "ip", "-brief", "link").splitlines()
    mounts = images.mounts_under(stack.folder / "hosts" / host)
    return {
        "links": sorted(line.split()[0].partition("@")[0] for line in links),
        "rules": stack.network.run(host, "nft", "list", "ruleset"),
        "namespaces": [mount for mount in map(str, mounts) if mount.endswith("/namespace")],
        "saved": (stack.folder / "hosts" / host / "network").exists(),
    }


NOTHING = {"links": ["eth0", "lo"], "rules": "", "namespaces": [], "saved": False}


def test_several_tasks_listen_on_port_80_on_one_host_and_are_reached_from_outside(stack, web):
    assert len({each.task.host for each in web}) == 3
    assert [each.get("/who") for each in web] == sorted(EVERY_WEB)
    assert {each.get("/peer") for each in web} == {stack.network.address}


def test_every_task_reaches_each_member_and_itself_over_tcp_and_udp(caller, web):
    for task in (caller, *web):
        for member in EVERY_WEB:
            until_answered(task, member, "tcp", member, 80)
            until_answered(task, member, "udp", member, 80)
    assert web[0].reaches("web", tries=80) == EVERY_WEB
    assert caller.reaches("caller") == {"caller-0"}
    assert caller.ask("tcp", *caller.socket) == "caller-0"


def test_an_alias_names_the_job_and_its_members(caller, web):
    assert caller.reaches("www", tries=80) == EVERY_WEB
    assert caller.ask("tcp", "shop_web.internal-2", 80) == "web-2"


def test_a_port_that_the_job_does_not_declare_is_refused_at_once(caller, web):
    assert caller.ask("tcp", "web", 81) == REFUSED


def test_an_unhealthy_task_is_reached_only_as_a_member(caller, web):
    web[1].ask("set_health", False)
    try:
        wait_until(lambda: caller.reaches("web", tries=80) == EVERY_WEB - {"web-1"})
        assert caller.ask("tcp", "web-1", 80) == "web-1"
    finally:
        web[1].ask("set_health", True)
    wait_until(lambda: caller.reaches("web", tries=80) == EVERY_WEB)


def test_exec_runs_in_the_task_s_network_and_sees_its_names(client, web):
    assert run_in(client, "web", "hostname", task=2) == "web-2\n"
    assert run_in(client, "web", "wget", "-qO-", "http://127.0.0.1/who", task=2) == "web-2"
    assert run_in(client, "web", "wget", "-qO-", "http://web-3/who") == "web-3"


def test_a_job_on_the_host_s_network_has_a_name_too(client, image, caller):
    on_host = {"network": "host", "ports": {"web": 8080}, "count": 3}
    roll_out(client, app("plain", image, **on_host))

    wait_until(lambda: caller.reaches("plain", 8080) == {"plain-0", "plain-1", "plain-2"})
    for index in range(3):
        assert App(client, "plain", index).ask("tcp", *caller.socket) == "caller-0"


def test_a_client_that_resolved_once_follows_a_task_that_moves(client, image, caller):
    roll_out(client, app("roamer", image, on=2))
    until_answered(caller, "roamer-0", "udp", "roamer", 80)
    job, member = caller.ask("resolve", "roamer"), caller.ask("resolve", "roamer-0")

    # To the client's own host, and then to a third one with a fixed port there.
    for host, port in ((1, {"to": 80}), (3, {"to": 80, "host": 8443})):
        roll_out(client, app("roamer", image, on=host, ports={"web": port}))
        (task,) = tasks_of(client, "roamer")
        assert task.host == f"host-{host}"
        until_answered(caller, "roamer-0", "tcp", job, 80)
        until_answered(caller, "roamer-0", "tcp", member, 80)
        until_answered(caller, "roamer-0", "udp", "roamer", 80)
    assert App(client, "roamer").socket[1] == 8443
    assert tasks_of(client, "caller")[0].pid == caller.task.pid

    client.jobs.delete("roamer")
    until_answered(caller, REFUSED, "tcp", job, 80)
    wait_until(lambda: "roamer" not in run_in(client, "caller", "cat", "/etc/hosts"))
    roll_out(client, app("roamer", image, on=2))
    until_answered(caller, "roamer-0", "tcp", job, 80)


def test_a_private_entitlement_s_ports_are_closed_to_other_teams_on_the_host(
    stack, client, image, caller
):
    stack.tw("apply", "-", input=TEAMS)
    on_host = {"on": 1, "network": "host", "ports": {"web": "auto"}}
    roll_out(client, app("early", image, entitlement="guests", **on_host))
    roll_out(
        client,
        app("vault", image, on=1, entitlement="bank"),
        app("teller", image, on=1, entitlement="bank"),
        app("auditor", image, entitlement="bank", **on_host),
        app("guest", image, on=1, entitlement="guests"),
    )
    roll_out(client, app("late", image, entitlement="guests", **on_host))
    vault, teller, auditor, guest, early, late = (
        App(client, job) for job in ("vault", "teller", "auditor", "guest", "early", "late")
    )
    inside, virtual = vault.ask("resolve", "vault-0"), teller.ask("resolve", "vault")

    until_answered(teller, "vault-0", "tcp", "vault", 80)
    assert [task.ask("tcp", *vault.socket) for task in (teller, auditor)] == ["vault-0"] * 2
    assert guest.ask("resolve", "vault") == UNKNOWN
    assert guest.ask("tcp", virtual, 80) != "vault-0"
    assert guest.ask("tcp", inside, 80) == REFUSED
    strangers = (guest, caller, early, late)
    assert [task.ask("tcp", *vault.socket) for task in strangers] == [REFUSED] * 4
    assert "vault-0" not in [task.ask("udp", *vault.socket) for task in strangers]
    assert vault.ask("tcp", *guest.socket) == "guest-0"

    stack.tw("apply", "-", input=TEAMS.replace("private: true", "private: false"))
    for task in strangers:
        until_answered(task, "vault-0", "tcp", *vault.socket)
    assert guest.ask("resolve", "vault") == UNKNOWN


def test_etcd_forms_by_its_members_names_and_survives_a_move(stack, client, tmp_path):
    programs = find_tool(ETCD).parent
    binaries = [*images.program(f"{programs}/etcd"), *images.program(f"{programs}/etcdctl")]
    etcd = images.busybox_image(tmp_path / "etcd", *binaries, Env=[f"PATH={programs}:/bin"])
    example = EXAMPLE.read_text().replace("registry.example.com/etcd:3.5", etcd.name)
    stack.tw("apply", "-", input=example)
    run_in(client, "etcd", "etcdctl", "--endpoints=etcd:2379", "put", "kept", "yes")
    before = tasks_of(client, "etcd")

    stack.tw("job", "replace", "etcd", "--task", "1")

    after = tasks_of(client, "etcd")
    assert [new.pid == old.pid for old, new in zip(before, after, strict=True)] == [
        True,
        False,
        True,
    ]
    assert after[1].host != before[1].host
    read = ("etcdctl", "--endpoints=etcd-1:2379", "get", "kept", "--print-value-only")
    assert run_in(client, "etcd", *read) == "yes\n"
    client.jobs.delete("etcd", volumes=True)


def test_names_keep_their_addresses_without_servers_or_agents_and_after_a_boot(stack, caller, web):
    address = caller.ask("resolve", "web")
    for part in ("server", "host-1"):
        stack.crash(part)
    assert caller.reaches(address, tries=80) == EVERY_WEB

    stack.crash("host-1", power_off=True)
    stack.start("host-1")
    until_answered(caller, address, "resolve", "web")
    wait_until(lambda: caller.reaches("web", tries=80) == EVERY_WEB)
    stack.start("server")


def test_the_rules_come_back_after_the_host_s_firewall_is_flushed(stack, caller, web):
    stack.network.run("host-1", "nft", "flush", "ruleset")
    until_answered(caller, "caller-0", "tcp", "caller-0", 80)
    assert caller.reaches("web-3", tries=1) == {"web-3"}


def test_an_agent_that_returns_removes_the_network_of_tasks_that_were_deleted(stack, client, web):
    assert network_of(stack, "host-2") != NOTHING
    stack.crash("host-2")
    for job in client.jobs.list():
        client.jobs.delete(job.name, volumes=True)
    stack.start("host-2")

    for host in ("host-1", "host-2", "host-3"):
        wait_until(lambda host=host: network_of(stack, host), holds=lambda left: left == NOTHING)
