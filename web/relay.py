"""Sends requests from the API to an agent."""

from collections.abc import AsyncGenerator

from ..schemas.messages.relay import Answer, Ask
from ..store.broker import relay
from .context import Services


def ask_agent(services: Services, host: str, what: Ask) -> AsyncGenerator[Answer, None]:
    return relay.ask(services.database, services.notifications, host, what)
