"""Real services that an operator puts around a region: a standby, PgBouncer and a TLS proxy."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
from dataclasses import replace

import psycopg
import pytest

from opentwine.workers.dev.postgres import Postgres
from opentwine.workers.dev.processes import Processes, short_path
from opentwine.workers.dev.tools import POSTGRES, find_tool, unprivileged
from support.waiting import wait_until


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description and cursor.rowcount else None


@contextlib.contextmanager
def replicated_postgres(folder, claims):
    """Yields a primary, its synchronous standby, and a URL that names both, the standby first."""
    settings = ("fsync=off", "shared_buffers=32MB")
    primary = Postgres(
        Processes(folder), folder / "primary", claims.port(), secrets.token_hex(), settings
    )
    standby = replace(primary, folder=folder / "standby", port=claims.port(), name="standby")
    try:
        primary.start()
        standby.folder.mkdir()
        standby._chown(standby.folder)
        copy = [find_tool(POSTGRES).resolve().with_name("pg_basebackup"), "-d", primary.url()]
        with short_path(standby.folder) as (descriptor, path):
            copy += ["-D", f"{path}/data", "--write-recovery-conf", "-c", "fast", "--no-sync"]
            subprocess.run(copy, check=True, env={}, pass_fds=[descriptor], **unprivileged())
        standby.start()
        sql(primary.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'")
        sql(primary.url(), "SELECT pg_reload_conf()")
        state = "SELECT sync_state FROM pg_stat_replication"
        wait_until(lambda: sql(primary.url(), state) == "sync")
        yield primary, standby, primary.url().replace("@", f"@127.0.0.1:{standby.port},")
    finally:
        for server in (primary, standby):
            server.processes.kill(server.name, with_children=True)
            shutil.rmtree(server.folder, ignore_errors=True)


def program(name):
    return shutil.which(name, path=f"{os.defpath}:/usr/sbin") or pytest.skip(f"needs {name}")


@contextlib.contextmanager
def listening(command, port, **options):
    def is_up():
        assert process.poll() is None, f"{command[0]} has exited"
        socket.create_connection(("127.0.0.1", port)).close()
        return True

    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(is_up, ignoring=ConnectionError)
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def pgbouncer(folder, port, postgres):
    """In session mode, and otherwise as it comes."""
    folder = folder / "pgbouncer"
    folder.mkdir()
    (folder / "users").write_text(f'"opentwine" "{postgres.password}"\n')
    with short_path(folder) as (descriptor, path):
        (folder / "settings").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"pool_mode = session\nauth_type = scram-sha-256\nauth_file = {path}/users\n"
        )
        for each in (folder, *folder.iterdir()):
            postgres._chown(each)
        command = [program("pgbouncer"), f"{path}/settings"]
        with listening(command, port, pass_fds=[descriptor], **unprivileged()):
            yield


def grpc_proxy(folder, port, upstream, certificate, clients_authority):
    """nginx, which demands a client certificate and allows 128 calls on a connection."""
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
        events {{ worker_connections 2048; }}
        http {{
            access_log off;
            client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
            uwsgi_temp_path {folder}; scgi_temp_path {folder};
            server {{
                listen 127.0.0.1:{port} ssl http2;
                ssl_certificate {certificate[0]}; ssl_certificate_key {certificate[1]};
                ssl_client_certificate {clients_authority[0]}; ssl_verify_client on;
                location / {{ grpc_pass grpc://{upstream}; grpc_read_timeout 130s; }}
            }}
        }}""")
    return listening([program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"], port)
