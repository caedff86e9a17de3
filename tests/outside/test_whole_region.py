"""A region on the services of a careful operator, while those services change under it.

PostgreSQL has a synchronous standby, Temporal is behind a proxy that demands client certificates,
and every listener uses TLS. No process of OpenTwine is restarted.
"""

import shutil
import socket
import ssl
from contextlib import ExitStack

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from opentwine.schemas.errors import Unavailable
from opentwine.sdk import Client
from opentwine.store.db import migrate
from opentwine.workers.dev.processes import START_TIMEOUT
from support.certificates import authority, issue
from support.control_plane import ControlPlane
from support.outside import grpc_proxy, replicated_postgres, sql
from support.waiting import wait_until

HERE = ["127.0.0.1"]


def shown_certificate(port, trusted):
    tls = ssl.create_default_context(cafile=trusted)
    tls.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(("127.0.0.1", port)) as plain,
        tls.wrap_socket(plain, server_hostname="127.0.0.1") as connection,
    ):
        return connection.getpeercert(binary_form=True)


@pytest.mark.timeout(900)
def test_a_rollout_outlasts_a_failover_and_the_renewal_of_every_certificate(
    tmp_path, claims, temporal
):
    company, clients = authority(tmp_path), authority(tmp_path, "clients")
    own = issue(tmp_path, "own", names=HERE, signer=company)
    proxys = issue(tmp_path, "proxy", names=["temporal.test"], signer=company)
    as_client, proxy_port = issue(tmp_path, "client", signer=clients), claims.port()

    def web(release):
        return {
            "kind": "job",
            "name": "web",
            "count": 3,
            "command": ["sleep", "900"],
            "env": {"RELEASE": release},
            "health": {
                "command": ["test", "!", "-e", f"{tmp_path}/hold-{release}-${{task.index}}"],
                "interval": "200ms",
            },
            "update": {"max_unavailable": 1, "min_healthy": "0s"},
        }

    with ExitStack() as cleanup:
        primary, standby, url = cleanup.enter_context(replicated_postgres(tmp_path, claims))
        proxy = cleanup.enter_context(ExitStack())
        proxy.enter_context(grpc_proxy(tmp_path, proxy_port, temporal.address, proxys, clients))
        migrate.upgrade(url)
        plane = ControlPlane(
            tmp_path,
            claims,
            database_url=url,
            tls_cert=own[0],
            tls_key=own[1],
            temporal_server=f"127.0.0.1:{proxy_port}",
            temporal_tls_server_name="temporal.test",
            temporal_tls_ca=company[0],
            temporal_tls_cert=as_client[0],
            temporal_tls_key=as_client[1],
            heartbeat_interval="1s",
        )
        cleanup.enter_context(plane).start("scheduler", "server", "broker")
        api = f"https://127.0.0.1:{plane.ports['server']}"
        plane.launch(
            "agent",
            *("--name=a", "--address=127.0.0.1", f"--dir={tmp_path}/agent", f"--url={api}"),
            f"--ca-file={company[0]}",
            env={"TW_AGENT_DEV": "1", "TW_TOKEN": plane.token("host", host="a")},
        )
        client = cleanup.enter_context(Client(api, plane.token("admin"), ca_file=company[0]))
        wait_until(lambda: list(client.shards.list()), START_TIMEOUT, ignoring=Unavailable)
        client.jobs.apply(web("1"))
        assert client.jobs.wait("web", START_TIMEOUT).healthy == 3

        (hold := tmp_path / "hold-2-1").touch()
        client.jobs.apply(web("2"))
        before = wait_until(
            lambda: client.jobs.status("web"),
            holds=lambda job: job.tasks[1].revision == 2 and job.tasks[1].pid,
        )
        assert before.rollout.state == "running" and before.rollout.updated < 3

        primary.processes.kill(primary.name, with_children=True)
        with pytest.raises(Unavailable, match="the database is unavailable"):
            client.jobs.pause("web")
        sql(standby.url(), "SELECT pg_promote()")

        # The proxy drops its connections, and accepts only certificates of a new authority.
        new_key = rsa.generate_private_key(65537, 2048)
        renewed = issue(tmp_path, "renewed", names=HERE, signer=company, key=new_key)
        clients = authority(tmp_path, "new-clients")
        new_as_client = issue(tmp_path, "new-client", signer=clients)
        for new, old in zip((*renewed, *new_as_client), (*own, *as_client), strict=True):
            shutil.copy(new, old)
        proxy.close()
        proxy.enter_context(grpc_proxy(tmp_path, proxy_port, temporal.address, proxys, clients))
        expected = ssl.PEM_cert_to_DER_cert(renewed[0].read_text())
        for port in plane.ports.values():
            wait_until(lambda port=port: shown_certificate(port, company[0]) == expected)

        hold.unlink()
        after = wait_until(
            lambda: client.jobs.status("web"),
            START_TIMEOUT,
            holds=lambda job: job.rollout.state != "running",
            ignoring=Unavailable,
        )
        assert (after.rollout.id, after.rollout.state) == (before.rollout.id, "succeeded")
        assert [(task.revision, task.healthy) for task in after.tasks] == [(2, True)] * 3
        for old, new in zip(before.tasks, after.tasks, strict=True):
            assert old.revision == 1 or old.pid == new.pid, "an updated task was restarted"

        # The server starts this rollout, through its own client of Temporal.
        wait_until(lambda: client.jobs.apply(web("2") | {"count": 0}), ignoring=Unavailable)
        assert client.jobs.wait("web", START_TIMEOUT).healthy == 0
        assert all(process.poll() is None for process in plane.processes.values())
