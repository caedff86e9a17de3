"""Every route, with every kind of token."""

import pytest

from opentwine.sdk import Client

ADMIN = {"admin"}
FLEET = ADMIN | {"operator"}
MANAGERS = FLEET | {"owner"}
READERS = MANAGERS | {"reader", "own reader", "own controller"}
ANY_TEAM = READERS | {"stranger", "strange controller"}

TOKENS = {
    "admin": {"role": "admin"},
    "operator": {"role": "operator"},
    "reader": {"role": "reader"},
    "owner": {"role": "operator", "entitlement": "shop"},
    "own reader": {"role": "reader", "entitlement": "shop"},
    "own controller": {"role": "controller", "entitlement": "shop"},
    "stranger": {"role": "operator", "entitlement": "rival"},
    "strange controller": {"role": "controller", "entitlement": "rival"},
    "host": {"role": "host", "host": "metal"},
}
JOB = {
    "kind": "job",
    "name": "till",
    "entitlement": "shop",
    "command": ["sleep", "600"],
    "ports": {"http": "auto"},
}
PATH_VALUES = {
    "job": "till",
    "task": 0,
    "revision": 1,
    "rollout": 1,
    "work": 1,
    "host": "metal",
    "entitlement": "shop",
    "profile": "plain",
    "region": "west",
    "secret": "pin",
    "metric": "load",
    "source": "main",
    "destination": "chat",
    "notification": "news",
    "token_id": "0" * 12,
    "maintenance": "patch",
}
PEER = {"url": "http://127.0.0.1:1", "token": f"twt_{'0' * 12}_{'0' * 48}"}
ORDER = {"job": "till", "entitlement": "shop", "author": "ci", "request_id": "1"}
PATCH = {"name": "patch", "hosts": ["spare"], "start": "2100-01-01T00:00:00Z"}
NEWS = {"name": "news", "entitlement": "shop", "events": ["maintenance.blocked"], "to": "chat"}
OF_SHOP = {"params": {"entitlement": "shop"}}

# Who may call each route, and what else to send. A new route needs a row. They run in this order.
ROUTES = {
    "GET /whoami": (ANY_TEAM, {}),
    "POST /sign-in-links": (ANY_TEAM, {}),
    "POST /documents/plan": (MANAGERS, {"json": {"documents": [JOB]}}),
    "POST /documents/check": (MANAGERS, {"json": {"documents": [JOB]}}),
    "GET /jobs": (ANY_TEAM, {}),
    "POST /jobs": (MANAGERS, {"json": {"spec": JOB}}),
    "GET /jobs/{job}": (READERS, {}),
    "GET /jobs/{job}/summary": (READERS, {}),
    "GET /jobs/{job}/tasks": (READERS, {}),
    "GET /jobs/{job}/tasks/{task}/attempts": (READERS, {}),
    "GET /jobs/{job}/usage": (READERS, {}),
    "GET /jobs/{job}/tasks/{task}/usage": (READERS, {}),
    "GET /jobs/{job}/operations": (READERS, {}),
    "GET /jobs/{job}/history": (READERS, {}),
    "GET /jobs/{job}/revisions/{revision}": (READERS, {}),
    "GET /jobs/{job}/task-control": (READERS, {"params": {"sequence": 1}}),
    "GET /jobs/{job}/logs": (READERS, {}),
    "GET /jobs/{job}/endpoints": (READERS, {}),
    "POST /jobs/{job}/tasks/{task}/exec": (MANAGERS, {"json": {"command": ["true"]}}),
    "POST /jobs/{job}/revert": (MANAGERS, {}),
    "POST /jobs/{job}/scale": (MANAGERS, {"json": {"count": 1}}),
    "POST /jobs/{job}/restart": (MANAGERS, {}),
    "POST /jobs/{job}/replace": (MANAGERS, {"json": {"task": 0}}),
    "GET /volumes": (ANY_TEAM, {}),
    "GET /jobs/{job}/backups": (READERS, {}),
    "GET /jobs/{job}/volumes/work/{work}": (READERS, {}),
    "POST /jobs/{job}/volumes/move": (MANAGERS, {"json": {"task": 0, "to": "metal"}}),
    "POST /jobs/{job}/volumes/backup": (MANAGERS, {}),
    "POST /jobs/{job}/volumes/restore": (MANAGERS, {"json": {"task": 0}}),
    "POST /jobs/{job}/pause": (MANAGERS, {}),
    "POST /jobs/{job}/resume": (MANAGERS, {}),
    "POST /jobs/{job}/promote": (MANAGERS, {}),
    "POST /jobs/{job}/abort": (MANAGERS, {}),
    "POST /jobs/{job}/approve": (MANAGERS, {}),
    "POST /jobs/{job}/stop": (MANAGERS, {}),
    "POST /jobs/{job}/start": (MANAGERS, {}),
    "GET /rollouts": (ANY_TEAM, {}),
    "GET /rollouts/{rollout}": (READERS, {}),
    "GET /events": (ANY_TEAM, {}),
    "GET /discovery/prometheus": (ANY_TEAM, {}),
    "GET /discovery/traefik": (ANY_TEAM, {}),
    "GET /hosts": (ANY_TEAM, {}),
    "POST /hosts": (FLEET, {"json": {"hosts": [{"name": "spare"}]}}),
    "GET /hosts/{host}": (ANY_TEAM, {}),
    "POST /hosts/{host}/fence": (FLEET, {}),
    "POST /maintenances": (FLEET, {"json": PATCH}),
    "GET /maintenances": (ANY_TEAM, {}),
    "GET /maintenances/{maintenance}": (ANY_TEAM, {}),
    "POST /maintenances/{maintenance}/pause": (FLEET, {}),
    "POST /maintenances/{maintenance}/resume": (FLEET, {}),
    "POST /maintenances/{maintenance}/extend": (FLEET, {"json": {"duration": "1h"}}),
    "POST /maintenances/{maintenance}/done": (FLEET, {}),
    "POST /maintenances/{maintenance}/cancel": (FLEET, {}),
    "DELETE /maintenances/{maintenance}": (FLEET, {}),
    "POST /drain": (FLEET, {"json": {"hosts": ["spare"]}}),
    "POST /undrain": (FLEET, {"json": {"hosts": ["spare"]}}),
    "POST /hosts/{host}/retire": (FLEET, {}),
    "GET /failover": (ANY_TEAM, {}),
    "POST /failover/release": (FLEET, {}),
    "GET /recovery": (ANY_TEAM, {}),
    "POST /recovery/finish": (FLEET, {}),
    "GET /strays": (ANY_TEAM, {}),
    "POST /strays/adopt": (FLEET, {"json": {"all": True}}),
    "POST /strays/stop": (FLEET, {"json": {"all": True}}),
    "GET /entitlements": (ANY_TEAM, {}),
    "POST /entitlements": (ADMIN, {"json": {"name": "shop"}}),
    "GET /entitlements/{entitlement}": (READERS, {}),
    "GET /entitlements/{entitlement}/loans": (READERS, {}),
    "POST /entitlements/{entitlement}/recall": (FLEET, {}),
    "GET /shards": (ANY_TEAM, {}),
    "POST /entitlements/{entitlement}/move": (ADMIN, {"json": {"shard": "shard-1"}}),
    "GET /entitlements/{entitlement}/move": (READERS, {}),
    "GET /regions": (ANY_TEAM, {}),
    "PUT /regions/{region}": (ADMIN, {"json": PEER}),
    "DELETE /regions/{region}": (ADMIN, {}),
    "POST /regions/{region}/orders": (MANAGERS, {"json": ORDER}),
    "POST /global-rollouts": (MANAGERS, {"json": {"spec": JOB | {"regions": [{"name": "local"}]}}}),
    "GET /global-rollouts/{job}": (READERS, {}),
    "POST /global-rollouts/{job}/cancel": (MANAGERS, {}),
    "GET /profiles": (ANY_TEAM, {}),
    "POST /profiles": (ADMIN, {"json": {"name": "plain"}}),
    "GET /profiles/{profile}": (ANY_TEAM, {}),
    "POST /profiles/{profile}/retry": (FLEET, {}),
    "GET /secrets": (ANY_TEAM, {}),
    "POST /secrets": (MANAGERS, OF_SHOP | {"json": {"values": {"pin": "1234"}}}),
    "POST /secrets/rekey": (ADMIN, {}),
    "PUT /secrets/{secret}": (MANAGERS, OF_SHOP | {"json": {"value": "1234"}}),
    "POST /jobs/{job}/metrics/{metric}": (MANAGERS, {"json": {"value": 1}}),
    "GET /jobs/{job}/autoscale": (READERS, {}),
    "GET /metric-sources": (ANY_TEAM, {}),
    "PUT /metric-sources/{source}": (ADMIN, {"json": {"url": "http://127.0.0.1:9"}}),
    "DELETE /metric-sources/{source}": (ADMIN, {}),
    "GET /capacity": (READERS, OF_SHOP),
    "POST /capacity/what-if": (READERS, OF_SHOP | {"json": {"cores": 4, "memory": "8Gi"}}),
    "POST /rebalance": (FLEET, {}),
    "GET /power/limits": (ANY_TEAM, {}),
    "POST /power/limits": (ADMIN, {"json": {"level": "rack", "name": "r1", "watts": 900}}),
    "POST /power/readings": (FLEET, {"json": {"watts": {"metal": 90}}}),
    "GET /destinations": (ANY_TEAM, {}),
    "POST /destinations/{destination}/test": (ADMIN, {}),
    "PUT /destinations/{destination}": (ADMIN, {"json": {"url": "json://127.0.0.1:9"}}),
    "GET /notifications": (ANY_TEAM, {}),
    "POST /notifications": (MANAGERS, {"json": NEWS}),
    "DELETE /destinations/{destination}": (ADMIN, {}),
    "GET /tokens": (ADMIN, {}),
    "POST /tokens": (ADMIN, {"json": {"role": "reader"}}),
    "DELETE /tokens/{token_id}": (ADMIN, {}),
    "DELETE /notifications/{notification}": (MANAGERS, {}),
    "DELETE /secrets/{secret}": (MANAGERS, OF_SHOP),
    "DELETE /profiles/{profile}": (ADMIN, {}),
    "DELETE /entitlements/{entitlement}": (ADMIN, {}),
    "DELETE /jobs/{job}": (MANAGERS, {}),
}
HAVE_DRY_RUNS = [
    *(f"POST /jobs/{{job}}/{verb}" for verb in ("revert", "scale", "restart", "replace", "stop")),
    "DELETE /jobs/{job}",
    "POST /hosts/{host}/fence",
    "POST /drain",
    "POST /failover/release",
]
# A dry run is for those who may run the command itself.
ROUTES = {route.replace(" ", " /dry-run"): ROUTES[route] for route in HAVE_DRY_RUNS} | ROUTES
ROUTES["POST /dry-run/drain"] = (FLEET, {"json": {"hosts": ["metal"]}})


@pytest.fixture(scope="module")
def region(new_module_stack):
    from opentwine.schemas.inventory import HostFacts

    stack = new_module_stack(hosts=0)
    with Client(stack.env["TW_URL"], stack.env["TW_TOKEN"]) as admin:
        admin.hosts.add([HostFacts(name="metal", kind="inventory", cpu_milli=8000, memory=2**34)])
        for team in ("shop", "rival"):
            admin.entitlements.apply({"name": team})
        admin.secrets.set("pin", "1234", entitlement="shop")
        admin.jobs.apply(JOB)
        admin.jobs.wait("till", timeout=120)
        tokens = {who: admin.tokens.create(**scope).token for who, scope in TOKENS.items()}
    clients = {who: stack.http_as(token) for who, token in tokens.items()}
    clients |= {"nobody": stack.http_as(None), "forger": stack.http_as("twt_0_0")}
    yield clients
    for client in clients.values():
        client.close()


def test_every_route_has_an_expectation(region):
    paths = region["admin"].get("/openapi.json").json()["paths"]
    routes = {
        f"{method.upper()} {path.removeprefix('/api/v1')}"
        for path, methods in paths.items()
        for method in methods
        if not path.startswith("/api/v1/agent/")
    }
    assert routes == set(ROUTES)


@pytest.mark.parametrize(
    ("path", "trace"),
    [
        ("jobs", "till"),
        ("rollouts", "till"),
        ("events", "till"),
        ("events?job=till", "till"),
        ("events?text=secret", "pin"),
        ("hosts/metal", "till"),
        ("discovery/traefik", "till"),
        ("secrets", "pin"),
        ("entitlements", "shop"),
    ],
)
def test_a_list_shows_a_team_nothing_of_another(region, path, trace):
    assert trace in region["owner"].get(f"/api/v1/{path}").text
    assert trace not in region["stranger"].get(f"/api/v1/{path}").raise_for_status().text


def test_a_team_cannot_take_over_the_name_of_another_teams_job(region):
    spec = JOB | {"entitlement": "rival"}
    for path, body in [("jobs", {"spec": spec}), ("documents/plan", {"documents": [spec]})]:
        assert region["stranger"].post(f"/api/v1/{path}", json=body).status_code == 403
    assert region["admin"].get("/api/v1/jobs/till").json()["entitlement"] == "shop"


def test_each_route_serves_its_roles_and_no_other(region):
    wrong = []
    for route, (allowed, request) in ROUTES.items():
        method, path = route.split()
        # Those who must be refused go first, while there is still something to refuse them.
        for who in sorted(region, key=lambda who: who in allowed):
            reply = region[who].request(method, f"/api/v1{path}".format(**PATH_VALUES), **request)
            expected = (200, 404, 409) if who in allowed else (403,) if who in TOKENS else (401,)
            if reply.status_code not in expected:
                wrong.append(f"{route} as {who}: {reply.status_code} {reply.text[:200]}")
            elif reply.is_error:
                assert set(reply.json()["error"]) == {"code", "message"}
    assert not wrong, "\n".join(wrong)
