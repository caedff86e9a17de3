"""Limits on the rate of requests."""

import time
from collections import Counter

import httpx
import pytest
from fastapi import FastAPI, Request

from opentwine.schemas.errors import Unauthenticated
from opentwine.schemas.settings import Settings
from opentwine.sdk.client import Client
from opentwine.web import limits
from opentwine.web.errors import handle_errors


@pytest.fixture
async def post(monkeypatch):
    """To a server that takes a burst of 10 requests, and whose clock stands still."""
    monkeypatch.setattr(limits, "time", type("Clock", (), {"monotonic": lambda: 1000.0}))
    app = FastAPI()
    handle_errors(app)
    settings = Settings(database_url="", requests_per_second=2)
    app.add_middleware(limits.Limits, settings, Counter())

    @app.post("/")
    async def take(request: Request, body: list[int]):
        if "good" not in request.headers["authorization"]:
            raise Unauthenticated("no")

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://tw") as http:
        yield lambda token: http.post(
            "/",
            content=b"[]",
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )


async def test_a_token_that_sends_too_much_is_told_when_to_return_and_hinders_no_other(post):
    replies = [await post("good-1") for _ in range(11)]
    assert [reply.status_code for reply in replies] == [200] * 10 + [429]
    assert replies[-1].headers["Retry-After"] == "1"
    assert (await post("good-2")).status_code == 200


async def test_wrong_tokens_share_their_addresss_allowance(post):
    await post("good")
    assert [(await post(f"bad-{n}")).status_code for n in range(11)] == [401] * 10 + [429]
    assert (await post("good")).status_code == 200


def test_an_allowance_refills_and_quiet_callers_are_forgotten():
    allowances = limits.Allowances(per_second=4)
    for _ in range(20):
        allowances.charge("busy", 100)
    assert (allowances.wait("busy", 100), allowances.wait("busy", 100.25)) == (0.25, 0)
    allowances.charge("other", 200), allowances.charge("other", 300)
    assert "busy" not in allowances


def test_the_client_sends_a_change_again_after_the_pause_it_was_asked_for(monkeypatch):
    pauses = []
    replies = [
        httpx.Response(429, headers={"Retry-After": "2"}),
        httpx.Response(200, json={"kind": "region", "name": "west"}),
    ]
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: replies.pop(0))
    with Client("http://127.0.0.1:1", "token") as client:
        assert client.regions.remove("west").name == "west"
    assert pauses == [2]
