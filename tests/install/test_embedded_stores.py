"""The parts of an installation that need no systemd: backups, and the way in to Temporal."""

import contextlib
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time

import psycopg
import pytest

from opentwine.activities import temporals
from opentwine.schemas.errors import Conflict, Unavailable
from opentwine.store.db import Database, databases, migrate
from opentwine.workers.dev.tools import POSTGRES, TEMPORAL, find_tool
from opentwine.workers.install import backups, server_settings
from opentwine.workers.install import temporal as embedded
from opentwine.workers.install.layout import Layout
from support.images import needs
from support.waiting import eventually


def program(name):
    return find_tool(POSTGRES).resolve().with_name(name)


def test_a_dump_restores_and_only_a_whole_one_displaces_old_ones(postgres, database_url, tmp_path):
    old, recent = (tmp_path / f"2020-01-0{day}T030000Z.dump" for day in (1, 2))
    for file, days in ((old, backups.KEEP_DAYS + 1), (recent, backups.KEEP_DAYS - 1)):
        file.touch()
        os.utime(file, (0, time.time() - days * 86_400))
    with pytest.raises(Unavailable, match="does not exist"):
        backups.dump(program("pg_dump"), postgres.url("absent"), tmp_path)
    assert sorted(tmp_path.iterdir()) == [old, recent]

    new = backups.dump(program("pg_dump"), database_url, tmp_path)
    assert backups.dumps_in(tmp_path) == [recent, new] and new.stat().st_mode & 0o077 == 0

    databases.create(postgres.url(), "loaded")
    with contextlib.closing(Database(postgres.url("loaded"), 1)) as loaded:
        assert migrate.schema_of(loaded) == "empty"
        subprocess.run([program("pg_restore"), "-d", postgres.url("loaded"), new], check=True)
        assert migrate.schema_of(loaded) == "current"
    databases.drop(postgres.url(), "loaded")


def test_databases_are_renamed_together_or_not_at_all(postgres):
    databases.create(postgres.url(), "first")
    with pytest.raises(psycopg.errors.InvalidCatalogName):
        databases.rename(postgres.url(), {"first": "aside", "absent": "first"})
    psycopg.connect(postgres.url("first")).close()
    databases.drop(postgres.url(), "first")


@needs("unshare", "ip")
async def test_the_embedded_temporal_serves_from_a_network_of_its_own(tmp_path):
    layout = Layout(tmp_path)
    for folder in (layout.temporal, layout.temporal_tls, layout.tools / "bin"):
        folder.mkdir(parents=True)
    (layout.tools / "bin/temporal").symlink_to(find_tool(TEMPORAL))
    (layout.temporal / "temporal-0.1.db").write_text("of another version")
    # As a first start leaves it, if that is interrupted.
    file = embedded.prepare_file(tmp_path).name
    with contextlib.closing(sqlite3.connect(layout.temporal / file)) as unfinished:
        unfinished.execute("CREATE TABLE namespaces (name)")
    embedded.make_certificates(layout.temporal_tls, group=None)
    serve = (
        "import pathlib, sys; from opentwine.workers.install.temporal import Layout, serve, uvloop;"
        "uvloop.run(serve(Layout(pathlib.Path(sys.argv[1]))))"
    )
    # As the unit does: a network with only loopback, and the socket as descriptor 3.
    unit = ["unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@" 3<&0 0</dev/null', "-"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        command = [*unit, sys.executable, "-c", serve, tmp_path]
        service = subprocess.Popen(command, stdin=listener, process_group=0)
    try:
        values = embedded.client_settings(layout.temporal_tls) | {"TW_TEMPORAL_SERVER": address}
        settings = server_settings.parse(values | {"TW_DATABASE_URL": "postgresql://"})

        async def starts_a_workflow():
            client = await temporals.connect(settings)
            await temporals.check_namespace(client)
            return await client.start_workflow("Any", id="any", task_queue="any")

        await eventually(starts_a_workflow, 200, ignoring=Unavailable)
        assert not (layout.temporal / "temporal-0.1.db").exists()
    finally:
        os.killpg(service.pid, signal.SIGKILL)
        service.wait()
    assert embedded.prepare_file(layout.temporal).exists()


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_a_damaged_file_does_not_keep_temporal_from_starting(tmp_path, content):
    file = embedded.prepare_file(tmp_path)
    file.write_bytes(content)
    assert embedded.prepare_file(tmp_path) == file
    assert list(tmp_path.iterdir()) == []


async def test_only_the_control_planes_certificate_opens_temporal(temporal, tmp_path):
    ours, other = tmp_path / "ours", tmp_path / "other"
    for folder in (ours, other):
        folder.mkdir()
        embedded.make_certificates(folder, group=None)
    listener = socket.create_server(("127.0.0.1", 0))
    values = embedded.client_settings(ours) | {
        "TW_DATABASE_URL": "postgresql://",
        "TW_TEMPORAL_SERVER": f"127.0.0.1:{listener.getsockname()[1]}",
        "TW_TEMPORAL_NAMESPACE": "made-by-the-installer",
    }

    def connect(stem):
        keys = {
            f"TW_TEMPORAL_TLS_{k}": stem and f"{stem}.{v}"
            for k, v in [("CERT", "crt"), ("KEY", "key")]
        }
        return temporals.connect(server_settings.parse(values | keys))

    with contextlib.closing(await embedded.forward(listener, ours, temporal.port)):
        client = await connect(ours / "client")
        with pytest.raises(Conflict, match="has no namespace"):
            await temporals.check_namespace(client)
        for _ in range(2):
            await temporals.ensure_namespace(client)
        for stem in ("", other / "client", ours / "server"):
            with pytest.raises(Unavailable):
                await temporals.check_namespace(await connect(stem))
