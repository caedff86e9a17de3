"""Queries to a real Prometheus, and to servers that only stand where one should."""

import asyncio
import math

import pytest

from opentwine.activities import prometheus
from support.prometheus import empty_prometheus


@pytest.fixture(scope="module")
def url(tmp_path_factory, claims):
    with empty_prometheus(tmp_path_factory.mktemp("prometheus"), claims.port()) as started:
        yield started


async def ask(url, query="1"):
    async with prometheus.new_client() as http:
        return await prometheus.query(http, "main", url, query)


async def test_a_scalar_or_one_series_is_a_reading(url):
    assert (await ask(url, "40 + 2")).value == 42
    assert (await ask(url, 'label_replace(vector(7), "a", "x&query=1#", "", "")')).value == 7
    assert math.isnan((await ask(url, "vector(0) / 0")).value)


@pytest.mark.parametrize(
    ("query", "why"),
    [
        ("no_such_metric", "matches no series"),
        ('vector(1) or label_replace(vector(2), "a", "b", "", "")', "gives 2 series"),
        ("up[5m]", "must give one number"),
        ("sum(", "main refused the query"),
    ],
)
async def test_any_other_answer_says_what_is_wrong(url, query, why):
    assert why in await ask(url, query)


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ("307 Moved\r\nLocation: {url}/api/v1/query\r\n\r\n", "(HTTP 307)"),
        ("200 OK\r\n\r\n<html>", "did not answer as Prometheus does"),
        ("200 OK\r\n\r\n[]", "did not answer as Prometheus does"),
        pytest.param("200 OK\r\n\r\n" + " " * 2**21, "over 1 MiB", id="long"),
        (None, "did not answer within"),
    ],
)
async def test_a_wrong_server_is_not_followed_read_or_waited_for(url, monkeypatch, reply, why):
    async def serve(reader, writer):
        await reader.readuntil(b"timeout=")
        if reply:
            writer.write(f"HTTP/1.0 {reply.format(url=url)}".encode())
            writer.write_eof()
        await reader.read()
        writer.close()

    if reply is None:
        monkeypatch.setattr(prometheus, "TIMEOUT", 0.2)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        assert why in await ask(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")


async def test_the_reason_for_an_absent_server_hides_its_password(claims):
    why = await ask(f"http://tw:hunter2@127.0.0.1:{claims.port()}")
    assert why == "main cannot be reached (ConnectError)"
