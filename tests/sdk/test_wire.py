"""TLS and logins of the built-in controllers, against servers on loopback."""

import contextlib
import ssl

import pytest
from aiohttp import web

from opentwine.formats.documents import parse_job
from opentwine.schemas.controller import Controller as Settings
from opentwine.sdk.controllers import builtin_controller
from opentwine.sdk.controllers.credentials import Credentials
from opentwine.sdk.controllers.wire import NoAnswer, Wire
from opentwine.sdk.testing import make_request, make_task
from support.certificates import Authority

AUTHORITY = Authority()
SECRETS = AUTHORITY.secrets() | {
    "token": "s3cret\n",
    "other-token": "other",
    "two-lines": "s3cret\nmore",
    "other-ca": Authority("Other").pem,
    "other-key": AUTHORITY.issue("other")[1],
    "bundle": f"# Főtanúsítvány\n{AUTHORITY.pem}",
}
TLS, AUTH = {"ca": "ca", "cert": "cert", "key": "key"}, {"token": "token"}


def credentials(tls=TLS, auth=AUTH):
    settings = Settings(builtin="probe", http="/", port="api", tls=tls, auth=auth)
    return Credentials.of(settings, SECRETS)


@pytest.fixture
async def serve(tmp_path, claims):
    """Starts a server that wants the token, and returns it as a task."""

    async def answer(request):
        if request.headers.get("Authorization") != "Bearer s3cret":
            return web.Response(status=401)
        return web.json_response({"0": ["a"]} if request.query else {"primary": True})

    async with contextlib.AsyncExitStack() as stack:

        async def start(secure=True):
            ca, server = AUTHORITY.files(tmp_path, "127.0.0.1", "db-0.host-1")
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
            context.load_cert_chain(server)
            context.verify_mode = ssl.CERT_REQUIRED
            runner, port = web.ServerRunner(web.Server(answer)), claims.port()
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            site = web.TCPSite(runner, "127.0.0.1", port, ssl_context=context if secure else None)
            await site.start()
            return make_task(0, ports={"api": port})

        yield start


async def status(wire, task):
    return (await wire.http(task, "api", "GET", "/", None, 30))[0]


@pytest.mark.parametrize(
    "more", [{}, {"server_name": "db-${task.index}.${host.name}"}, {"ca": "bundle"}]
)
async def test_a_task_is_reached_with_the_right_credentials(serve, more):
    assert await status(Wire(credentials(TLS | more)), await serve()) == 200


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"tls": None}, "set controller.tls"),
        ({"tls": {}}, "not accepted.*controller.tls.ca"),
        ({"tls": TLS | {"ca": "other-ca"}}, "not accepted.*controller.tls.ca"),
        ({"tls": TLS | {"server_name": "db"}}, "mismatch.*controller.tls.server_name"),
        ({"tls": {"ca": "ca"}}, "client certificate"),
        ({"tls": TLS | {"ca": "token"}}, "the secret token is not a certificate"),
        ({"tls": TLS | {"key": "other-key"}}, "cert and other-key are not a certificate and its"),
        ({"auth": None}, "wants a login"),
        ({"auth": {"token": "other-token"}}, "refuses the login"),
        ({"auth": {"token": "two-lines"}}, "one word"),
    ],
)
async def test_a_failure_names_its_cause_and_no_value(serve, wrong, cause):
    with pytest.raises(NoAnswer, match=cause) as failure:
        await status(Wire(credentials(**wrong)), await serve())
    assert "s3cret" not in str(failure.value)


async def test_a_task_is_asked_as_its_own_revision_says_and_then_as_the_newest_does(serve):
    plain, secure, before = await serve(secure=False), await serve(), credentials(tls=None)
    with pytest.raises(NoAnswer, match="does not speak TLS"):
        await status(Wire(credentials()), plain)
    turning_on = Wire(credentials(), {1: before})
    assert [await status(turning_on, task) for task in (plain, secure)] == [200, 200]
    with pytest.raises(NoAnswer, match="does not speak TLS"):
        await status(turning_on, plain.model_copy(update={"revision": 2}))


async def respond(task, **settings):
    spec = parse_job(
        {"name": "db", "command": ["db"], "ports": {"api": "auto"}, "controller": settings}
    )
    wire = Wire(Credentials.of(spec.controller, SECRETS))
    return await builtin_controller(spec, None, wire, [task]).respond(make_request([task], [0]))


@pytest.mark.parametrize(
    ("builtin", "path", "last"), [("probe", "/safe", [0]), ("shards", "/map?all=1", None)]
)
async def test_the_controllers_that_ask_over_http_use_the_credentials(serve, builtin, path, last):
    task, settings = await serve(), {"builtin": builtin, "http": path, "port": "api", "tls": TLS}
    response = await respond(task, **settings, auth=AUTH)
    assert (response.ack, response.last) == (["restart-0"], last)
    response = await respond(task, **settings)
    assert response.ack == [] and "wants a login" in response.reason


@pytest.mark.parametrize("builtin", ["etcd", "zookeeper", "patroni"])
async def test_a_controller_says_why_it_cannot_reach_its_service(serve, claims, builtin):
    closed = make_task(0, ports={"api": claims.port()})
    for task, tls, cause in (
        (closed, None, "Connection refused"),
        (await serve(), TLS | {"ca": "other-ca"}, "certificate is not accepted"),
    ):
        response = await respond(task, builtin=builtin, tls=tls)
        assert response.ack == [] and cause in response.reason
