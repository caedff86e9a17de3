"""A dev stack with two servers and a shard's own database changes its key under running jobs."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.services import QUICK, client_of, logs_of, roll_out, tasks_of
from support.waiting import wait_until

pytestmark = pytest.mark.slow

LOGIN = "Basic " + base64.b64encode(b"tw:hunter2").decode()


@pytest.fixture
def prometheus():
    """Answers every query with 1, and keeps the logins that it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.logins.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            answer = {"status": "success", "data": {"resultType": "scalar", "result": [0, "1"]}}
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.logins = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_jobs_keep_their_secrets_and_sources_through_a_change_of_key(new_stack, prometheus):
    options = {"hosts": 2, "servers": 2, "shards": 2, "separate_stores": True}
    first = new_stack(**options)
    with client_of(first) as client:
        client.entitlements.apply({"name": "shop"})
        assert len({each.shard for each in client.entitlements.list()}) == 2
        client.metrics.add_source("main", f"http://tw:hunter2@127.0.0.1:{prometheus.server_port}")
        for team in ("default", "shop"):
            client.secrets.set("pin", f"of {team}", entitlement=team)
            spec = {"kind": "job", "name": team, "entitlement": team, "update": QUICK}
            spec["command"] = ["sh", "-c", 'echo "$PIN"; exec sleep 3600']
            metric = {"prometheus": "main", "query": "up"}
            spec["autoscale"] = {"min": 1, "max": 2, "metric": metric, "target": 10}
            roll_out(client, spec | {"secrets": {"pin": {"env": "PIN"}}})
    assert "NOT changed" in first.tw("secret", "rekey").stderr
    first.down()

    keys = {"TW_SECRET_KEY": "new", "TW_OLD_SECRET_KEY": first.env["TW_SECRET_KEY"]}
    for env in (keys, {}):
        stack = new_stack(folder=first.folder, env=env, **options)
        assert stack.env["TW_SECRET_KEY"] == "new"
        with client_of(stack) as client:
            for team in ("default", "shop"):
                client.jobs.restart(team)
            assert stack.tw_json("secret", "rekey")["encrypted"] == (3 if env else 0)
            prometheus.logins.clear()
            for team in ("default", "shop"):
                client.jobs.wait(team, timeout=120)
                assert [task.state for task in tasks_of(client, team)] == ["running"]
                wait_until(lambda team=team: logs_of(client, team, 0) == f"of {team}\n")
        assert set(wait_until(lambda: prometheus.logins)) == {LOGIN}
        stack.down()
