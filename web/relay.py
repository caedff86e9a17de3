"""Sends requests from the API to an agent."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..schemas.errors import Conflict
from ..schemas.messages.relay import Answer, Ask
from ..store.broker import relay
from .context import Services


def ask_agent(services: Services, host: str, what: Ask) -> AsyncGenerator[Answer, None]:
    return relay.ask(services.database, services.notifications, host, what)


async def read_from_agent(services: Services, host: str, what: Ask, most_bytes: int) -> bytes:
    """The start of the answer's output. Raises `Conflict` if the agent reports an error."""
    output = b""
    async with aclosing(ask_agent(services, host, what)) as answers:
        async for answer in answers:
            if answer.error:
                raise Conflict(answer.error)
            output += b"".join(base64.b64decode(chunk.data) for chunk in answer.chunks)
            output = output[:most_bytes]
    return output
