"""What a real server and a real broker do with bodies, and with clients that are slow or silent."""

import asyncio
import json
import threading

import grpc
import httpx
import pytest
from aiohttp import ClientSession, WSMsgType
from fastapi import FastAPI

from opentwine.formats.json_size import MAX_VALUES
from opentwine.schemas.messages.agent_api import JOIN_PATH
from opentwine.schemas.messages.agent_socket import SOCKET_PATH
from opentwine.schemas.messages.streams import AGENT_PATH, CLIENT_PATH
from opentwine.schemas.units import KIB, MIB
from opentwine.web import agents, api, bodies
from opentwine.web.app import describer
from opentwine.web.gateway.policy import SERVICE
from opentwine.workers.http_connection import SLOWEST_RATE
from support.control_plane import ControlPlane

ROUTES = {
    route.name: (min(route.methods), prefix + route.path.replace("{", "").replace("}", ""))
    for router, prefix in [(agents.router, ""), *((m.router, "/api/v1") for m in api._MODULES)]
    for route in router.routes
    if route.body_field
}
WRONG = f"twt_{'0' * 12}_{'0' * 48}"
UPGRADE = "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
KEY = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"


@pytest.fixture(scope="module")
def plane(new_database, claims, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    timeouts = {"request_timeout": "5s", "idle_timeout": "5s"}
    with (
        new_database() as url,
        ControlPlane(folder, claims, database_url=url, **timeouts) as made,
    ):
        made.start("server", "broker")
        made.admin = made.token("admin")
        made.url = f"http://127.0.0.1:{made.ports['server']}"
        yield made
        assert "Traceback" not in made.log("server") + made.log("broker")


def head(method, path, token=None, length=0, more=""):
    more += f"Authorization: Bearer {token}\r\n" if token else ""
    more += f"Content-Type: application/json\r\nContent-Length: {length}\r\n" if length else ""
    return f"{method} {path} HTTP/1.1\r\nHost: tw\r\n{more}\r\n".encode()


async def first_status(plane, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", plane.ports["server"])
    try:
        writer.write(request)
        return int((await reader.readline()).split()[1])
    finally:
        writer.close()


async def test_every_route_refuses_a_wrong_token_before_any_of_the_body_is_sent(plane):
    for method, path in [*ROUTES.values(), ("POST", JOIN_PATH)]:
        for token in (None, WRONG):
            assert await first_status(plane, head(method, path, token, 15_000_000)) == 401, path
    reply = httpx.post(f"{plane.url}/api/v1/jobs", content=b"[]," * MIB, trust_env=False)
    assert reply.json()["error"]["code"] == "unauthenticated"
    assert reply.headers["WWW-Authenticate"] == "Bearer"


async def test_each_route_asks_for_a_body_up_to_its_own_limit(plane):
    assert ROUTES.keys() >= bodies.MEDIUM_ROUTES | bodies.LARGE_ROUTES
    for name, token, most in [
        ("scale_job", plane.admin, 64 * KIB),
        ("apply_job", plane.admin, 4 * MIB),
        ("import_hosts", plane.admin, 16 * MIB),
        ("join", plane.token("join"), 64 * KIB),
    ]:
        method, path = ROUTES.get(name, ("POST", JOIN_PATH))
        for length, status in [(most, 100), (most + 1, 413)]:
            request = head(method, path, token, length, "Expect: 100-continue\r\n")
            assert await first_status(plane, request) == status, name


def post(plane, path, content):
    headers = {"Authorization": f"Bearer {plane.admin}", "Content-Type": "application/json"}
    url = f"{plane.url}/api/v1/{path}"
    return httpx.post(url, content=content, headers=headers, trust_env=False, timeout=60)


def test_a_body_that_does_not_announce_its_size_has_the_same_limit(plane):
    reply = post(plane, "jobs/web/scale", iter([b" " * 40 * KIB] * 2))
    assert reply.status_code == 413 and "larger than 64Ki" in reply.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_with_too_many_values_is_refused_unparsed(plane, encoding):
    """In UTF-16, one byte of the first string's letter looks like a closing quote."""
    text = '{"\u2200": 1, "hosts": [' + "[]," * MAX_VALUES + "this is not JSON"
    reply = post(plane, "hosts", text.encode(encoding))
    assert reply.status_code == 422 and "more than 300,000 values" in reply.text


def test_json_with_huge_numbers_is_refused_unparsed(plane):
    reply = post(plane, "hosts", '{"hosts": [' + f"{'9' * 4000}," * 3500 + "this is not JSON")
    assert reply.status_code == 422 and "more than 100 digits" in reply.text


async def test_the_api_is_described_once_and_not_in_the_event_loop():
    app, release, calls = FastAPI(), threading.Event(), []
    app.openapi = lambda: calls.append(1) or {"the loop went on": release.wait(10)}
    describe = describer(app)
    asyncio.get_running_loop().call_soon(release.set)
    replies = [await describe(), *await asyncio.gather(describe(), describe())]
    assert [json.loads(each.body) for each in replies] == [{"the loop went on": True}] * 3
    assert calls == [1]


def test_a_large_body_with_very_many_mistakes_is_answered_with_the_first(plane):
    hosts = [{"name": f"many-{number}"} for number in range(5000)]
    reply = post(plane, "hosts", json.dumps({"hosts": hosts + [{"name": "\ud800"}] * 5000}))
    message = reply.json()["error"]["message"]
    assert message.startswith("body.hosts.5000.name: ") and "5001" not in message
    assert post(plane, "hosts", json.dumps({"hosts": hosts})).json()["added"] == 5000


def test_the_sign_in_form_is_read_without_a_bearer_token(plane):
    reply = httpx.post(f"{plane.url}/sign-in", data={"token": plane.admin}, trust_env=False)
    assert reply.status_code == 303 and reply.cookies


def test_commas_in_a_text_are_not_values(plane):
    job = {"kind": "job", "name": "a", "command": ["a"], "files": {"a": {"text": ",[" * 200_000}}}
    assert post(plane, "documents/check", json.dumps({"documents": [job]})).status_code == 200


async def until_closed(port, sent, drip=b""):
    """Returns all that the listener has said. `drip` is sent again and again meanwhile."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    said = b""
    try:
        async with asyncio.timeout(60):
            while not reader.at_eof():
                try:
                    said += await asyncio.wait_for(reader.read(KIB), 0.2)
                except TimeoutError:
                    writer.write(drip)
    except ConnectionError:
        pass
    writer.close()
    return said


async def slow_call(plane, token):
    """A call to the gateway whose request never comes."""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{plane.ports['gateway']}") as channel:
        metadata = [("authorization", f"Bearer {token}")]
        call = channel.stream_unary(f"{SERVICE}GetSystemInfo")(metadata=metadata, timeout=60)
        return await call.details()


async def test_slow_and_idle_connections_are_closed_on_every_listener(plane):
    health = head("GET", "/healthz")
    scale = "/api/v1/jobs/web/scale"
    anywhere = {
        "nothing": (b"", b"", b""),
        "empty lines": (b"", b"\r\n", b""),
        "half a head": (health[:-2], b"", b"TW_REQUEST_TIMEOUT"),
        "an endless head": (health[:-2], b"A: b\r\n", b""),
        "a huge head": ((health[:-2] + b"A: ").ljust(64 * KIB + 1, b"b"), b"", b" 431 "),
        "idle after a request": (health, b"", b" 200 "),
        "empty lines after a request": (health, b"\r\n", b" 200 "),
        "half a second request": (health + health[:-2], b"", b" 200 "),
        "a socket with no token": (head("GET", SOCKET_PATH, None, 0, UPGRADE + KEY), b"", b"token"),
        "a socket to nowhere": (head("GET", "/nowhere", None, 0, UPGRADE + KEY), b"", b" 404 "),
        "a socket with no key": (head("GET", SOCKET_PATH, None, 0, UPGRADE), b"", b" 400 "),
    }
    on_server = {
        "half a body": (head("POST", scale, plane.admin, 100) + b"{", b"", b" 408 "),
        "a slow body": (head("POST", scale, plane.admin, 10_000), b" ", b""),
        "a slow form": (head("POST", "/sign-in", None, 10_000), b" ", b""),
        "a refused body": (head("POST", scale, None, 2**40), b" " * 4 * SLOWEST_RATE, b" 401 "),
        "a stream with no key": (head("GET", CLIENT_PATH, None, 0, UPGRADE), b"", b" 400 "),
        "a stream with no token": (head("GET", CLIENT_PATH, None, 0, UPGRADE + KEY), b"", b"token"),
        "an agent's stream": (head("GET", AGENT_PATH, None, 0, UPGRADE + KEY), b"", b" 401 "),
    }
    greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
    on_gateway = {"nothing": (b"", b"", b""), "idle": (greeting, b"", b"")}
    cases = {"server": anywhere | on_server, "broker": anywhere, "gateway": on_gateway}

    async def check(listener, name, sent, drip, expected):
        try:
            assert expected in await until_closed(plane.ports[listener], sent, drip), name
        except TimeoutError:
            pytest.fail(f"the {listener} has not closed the connection: {name}")

    async def check_call(token, expected):
        assert expected in await slow_call(plane, token)

    await asyncio.gather(
        *(check(where, name, *case) for where in cases for name, case in cases[where].items()),
        check_call(WRONG, "not known here"),
        check_call(plane.admin, "TW_REQUEST_TIMEOUT"),
        check_steady_upload(plane),
        check_long_poll(plane),
    )


async def check_steady_upload(plane):
    """It lasts longer than the time-out, and is fast enough to go on."""

    async def pieces():
        for _ in range(12):
            yield b" " * 4 * SLOWEST_RATE
            await asyncio.sleep(0.5)
        yield b'{"hosts": [{"name": "steady"}]}'

    headers = {"Authorization": f"Bearer {plane.admin}", "Content-Type": "application/json"}
    async with httpx.AsyncClient(trust_env=False, headers=headers, timeout=60) as http:
        reply = await http.post(f"{plane.url}/api/v1/hosts", content=pieces())
    assert reply.json()["added"] == 1


async def check_long_poll(plane):
    """The server's own waiting does not count against the client."""
    url = f"{plane.url}{ROUTES['poll'][1]}"
    headers = {"Authorization": f"Bearer {plane.token('host', host='old')}"}
    async with httpx.AsyncClient(trust_env=False, headers=headers, timeout=7) as http:
        with pytest.raises(httpx.ReadTimeout):
            await http.post(url, json={"host": "old"})


@pytest.mark.parametrize("listener", ["server", "broker"])
async def test_an_agents_socket_checks_the_token_first_and_counts_values(plane, listener):
    async def failure(token, message):
        url = f"http://127.0.0.1:{plane.ports[listener]}{SOCKET_PATH}"
        headers = {"Authorization": f"Bearer {token}"}
        async with ClientSession() as session, session.ws_connect(url, headers=headers) as socket:
            if message:
                await socket.send_str(message)
            frame = await socket.receive(60)
            assert frame.type == WSMsgType.TEXT
            return frame.json()["failure"]["message"]

    assert "not known here" in await failure(WRONG, "")
    token = plane.token("host", host=listener)
    assert "more than 300,000 values" in await failure(token, "[]," * MAX_VALUES)
