"""The agent's connection to a broker that dies at a bad moment."""

import asyncio
from contextlib import aclosing

import pytest

from opentwine.host.broker_link import BrokerLink
from opentwine.host.link import HttpClient, ServerLink
from opentwine.schemas.errors import Unavailable


@pytest.mark.parametrize("last_words", [b"", b"HTTP/1.1 101 Switching Protocols\r\nUpgra"])
async def test_a_broker_that_dies_during_the_handshake_is_unavailable(last_words):
    async def die(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(last_words)
        writer.close()

    async with await asyncio.start_server(die, "127.0.0.1", 0) as broker:
        url = f"http://127.0.0.1:{broker.sockets[0].getsockname()[1]}"
        link = BrokerLink(url, on_message=print, on_close=lambda: None)
        async with aclosing(HttpClient([url], None)) as http:
            with pytest.raises(Unavailable, match=url):
                await link.open(ServerLink(http, [url], "token"))
