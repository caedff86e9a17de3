"""The dev stack's parts, each on its own."""

import contextlib
import os
import socket
from pathlib import Path

import psutil
import psycopg
import pytest

from opentwine.schemas.dev_folder import default_dev_folder
from opentwine.schemas.errors import BadInput, Unavailable
from opentwine.schemas.inventory import HostFacts
from opentwine.workers.dev.claims import Claims
from opentwine.workers.dev.environments import control_plane_environment, plain_environment
from opentwine.workers.dev.hosts import plan_hosts
from opentwine.workers.dev.postgres import Postgres
from opentwine.workers.dev.processes import Processes
from opentwine.workers.dev.state import State


def test_postgres_runs_unprivileged_in_a_private_deep_folder_and_survives_a_kill(tmp_path, claims):
    tmp_path.chmod(0o700)
    folder = tmp_path / ("long and 'odd' $name " * 8)
    server = Postgres(Processes(folder), folder / "postgres", claims.port(), "right")
    try:
        server.start()
        process = psutil.Process(server.processes.pid("postgres"))
        assert 0 not in process.uids()
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(server.url().replace("right", "wrong"))
        with psycopg.connect(server.url()) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 7")
            assert connection.execute("SHOW listen_addresses").fetchone() == ("127.0.0.1",)
        server.processes.kill("postgres", with_children=True)
        server.start()
        with psycopg.connect(server.url()) as connection:
            assert connection.execute("SELECT * FROM kept").fetchall() == [(7,)]
    finally:
        server.stop()


def test_a_process_that_dies_while_starting_fails_with_its_last_words(tmp_path):
    processes = Processes(tmp_path)
    processes.start("doomed", ["sh", "-c", "echo no luck; exit 1"], os.environ)
    with pytest.raises(Unavailable, match=r"(?s)doomed is not running.*no luck"):
        processes.wait_until("a miracle", lambda: False, ["doomed"])


def test_a_leftover_pid_that_is_now_another_process_is_left_alone(tmp_path):
    earlier = Processes(tmp_path)
    earlier.start("bystander", ["sleep", "600"], os.environ)
    try:
        record = tmp_path / "pids.json"
        record.write_text(record.read_text().replace("/", "/1"))
        Processes(tmp_path).kill_leftovers()
        assert earlier.pid("bystander")
    finally:
        earlier.kill("bystander")


def test_ports_are_kept_if_free_and_never_shared(claims):
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    with contextlib.closing(Claims()) as first:
        ports = [first.port() for _ in range(20)]
        assert not any(low <= port <= high or 20000 <= port < 30000 for port in ports)
        assert claims.port(preferred=ports[0]) not in ports
    assert claims.port(preferred=ports[0]) == ports[0]
    with socket.create_server(("127.0.0.1", ports[1])):
        assert claims.port(preferred=ports[1]) != ports[1]


def test_hosts_are_dealt_over_three_data_centers():
    hosts, _ = plan_hosts(7, 2, [])
    assert [host.datacenter[-1] for host in hosts[:7]] == list("1231231")
    assert {host.power_domain for host in hosts} == {"dc-1-pd-1", "dc-2-pd-1", "dc-3-pd-1"}
    assert len({host.rack for host in hosts}) == 9
    assert [host.name for host in hosts if host.kind == "simulated"] == ["sim-1", "sim-2"]


def test_a_fleets_real_hosts_beyond_sixteen_are_simulated():
    fleet = [HostFacts(name="row", kind="inventory")]
    fleet += [HostFacts(name=f"m{n}", cpu_milli=4000) for n in range(20)]
    hosts, demoted = plan_hosts(0, 0, fleet)
    assert [host.kind for host in hosts] == ["inventory"] + ["real"] * 16 + ["simulated"] * 4
    assert (demoted, hosts[1].cpu_milli) == (4, 4000)
    with pytest.raises(BadInput, match="host-1"):
        plan_hosts(1, 0, [HostFacts(name="host-1")])


def test_settings_pass_through_but_another_installations_address_does_not(monkeypatch):
    for name in ("TW_TOKEN", "TW_TEMPORAL_API_KEY", "TW_TLS_CERT", "TW_SECRET_KEY"):
        monkeypatch.setenv(name, "production")
    monkeypatch.setenv("TW_LOST_AFTER", "3s")
    env = control_plane_environment()
    assert env["TW_LOST_AFTER"] == "3s"
    assert not {"TW_TOKEN", "TW_TEMPORAL_API_KEY", "TW_TLS_CERT"} & set(env)
    assert "production" not in plain_environment().values()
    monkeypatch.setenv("TW_LOST_AFTER", "3")
    with pytest.raises(BadInput, match="TW_LOST_AFTER: 3 has no unit"):
        control_plane_environment()


@pytest.mark.parametrize(
    ("state_home", "parent"),
    [("/state", "/state"), ("", "/home/a/.local/state"), ("relative", "/home/a/.local/state")],
)
def test_the_default_folder_follows_xdg(monkeypatch, state_home, parent):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_STATE_HOME", state_home)
    assert default_dev_folder() == Path(parent, "opentwine/dev")


def test_only_a_shard_that_has_never_run_gets_stores_of_its_own(tmp_path):
    (tmp_path / "state.json").write_text('{"shards": 2}')
    state = State.load(tmp_path)
    state.set_shards(1)
    state.separate_stores = True
    state.set_shards(3)
    state.save(tmp_path)
    state = State.load(tmp_path)
    for count in (1, 4):
        state.set_shards(count)
    assert state.shards_with_stores == ["shard-3", "shard-4"]
