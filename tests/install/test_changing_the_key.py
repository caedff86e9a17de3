"""The manual's steps for changing the key, with two real servers and a shard's own database."""

import json
import subprocess
from contextlib import ExitStack, closing

import httpx
import pytest
from pydantic import SecretStr

from opentwine.activities import job_commands
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.tables.elastic import MetricSource
from opentwine.store.db import Database
from opentwine.store.directory import metric_sources, shards, tokens
from opentwine.store.shard import rekey, secrets
from support.bare_server import BareServer
from support.receiver import Receiver
from support.stack import TW, clean_environment
from support.waiting import wait_until

SOURCE = "http://tw:hunter2@127.0.0.1:9"
VALUES = {f"secret-{n}": f"value {n}" for n in range(rekey.BATCH + 20)}


@pytest.mark.slow
def test_the_key_changes_while_servers_answer_and_one_is_killed(new_database, claims, tmp_path):
    with ExitStack() as cleanup:
        url, own = (cleanup.enter_context(new_database()) for _ in range(2))
        database = cleanup.enter_context(closing(Database(url, shards={"shard-2": own})))
        shard = database.of_shard("shard-2")
        receiver = cleanup.enter_context(closing(Receiver()))
        browser = cleanup.enter_context(httpx.Client(trust_env=False, timeout=60))
        one, two = (
            cleanup.enter_context(closing(BareServer(tmp_path, claims, url))) for _ in range(2)
        )
        token = database.run(tokens.create_token, role="admin")
        database.run(lambda tx: tx.insert(MetricSource, [{"name": "main", "url": SOURCE}]))
        old = {"TW_SECRET_KEY": "old", "TW_SHARD_DATABASES": json.dumps({"shard-2": own})}
        both = old | {"TW_SECRET_KEY": "new", "TW_OLD_SECRET_KEY": "old"}

        def start_rekey(server):
            env = clean_environment() | {"TW_URL": server.url, "TW_TOKEN": token}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            return subprocess.Popen([TW, "secret", "rekey", "--json"], env=env, text=True, **pipes)

        def works(server):
            with server.client(token) as client:
                client.notifications.test_destination("chat")
            assert browser.get(f"{server.url}/events").status_code == 200

        # One server has been restarted with the new key, and the other not yet.
        for server in (one.launch(**both), two.launch(**old)):
            server.wait_ready()
        assert "hunter2" not in str(database.run(lambda tx: tx.tuples("TABLE metric_sources")))
        database.run(shards.check_in, "shard-2")
        with one.client(token) as client:
            client.entitlements.apply({"name": "shop"})
            client.notifications.set_destination("chat", receiver.url)
            browser.get(client.pages.sign_in_link().url)
        database.run(job_commands.set_secrets, SYSTEM, SecretStr("old"), "shop", VALUES)
        works(two)
        early = start_rekey(one)
        assert two.url.removeprefix("http://") in early.communicate()[1]
        assert early.returncode == 1

        # The server that does the work dies in its second batch, where a locked row holds it up.
        two.launch(**both).wait_ready()
        with shard.transaction() as tx:
            tx.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            assert tx.value("SELECT name FROM secrets ORDER BY name DESC LIMIT 1 FOR UPDATE")
            cut_short = start_rekey(one)
            waiting = "SELECT pid FROM pg_locks WHERE NOT granted"
            wait_until(lambda: database.run(lambda tx: tx.value(waiting)))
            one.kill()
        assert cut_short.wait() == 1
        works(two)

        one.launch(**old | {"TW_SECRET_KEY": "new"})
        finishing = start_rekey(two)
        assert json.loads(finishing.communicate()[0])["encrypted"] == 20
        assert finishing.returncode == 0
        works(two)

        # The second server now signs with the new key, which is all that the first one has.
        one.wait_ready()
        assert browser.get(f"{one.url}/events").status_code == 401
        wait_until(
            lambda: (
                browser.post(f"{two.url}/sign-in", data={"token": token})
                and browser.get(f"{one.url}/events").is_success
            )
        )
        works(one)
        new = SecretStr("new")
        assert database.run(metric_sources.urls, new) == {"main": SOURCE}
        with shard.transaction() as tx:
            assert {n: secrets.read_secret(tx, new, "shop", n, 1) for n in VALUES} == VALUES
