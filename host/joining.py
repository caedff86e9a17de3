"""Finds the host's token in the settings or the agent's folder, or gets one by joining."""

import asyncio
import logging
import secrets
from dataclasses import replace

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import JOIN_PATH, Join, Joined
from .folder import write_atomically
from .link import HttpClient, ServerLink
from .settings import TOKEN_FILE, AgentSettings

log = logging.getLogger("opentwine.agent")

_PAUSE = 1.0


async def with_token(settings: AgentSettings, http: HttpClient) -> AgentSettings:
    if settings.token and not settings.join_token:
        return settings
    saved = settings.folder / TOKEN_FILE
    if not saved.exists():
        pending = saved.with_suffix(".pending")
        if not pending.exists():
            write_atomically(
                pending, f"twt_{secrets.token_hex(6)}_{secrets.token_hex(24)}".encode()
            )
        token = pending.read_text().strip()
        link = ServerLink(http, settings.urls, settings.join_token)
        await _join(link, Join(host=settings.facts.name, token=token))
        write_atomically(saved, f"{token}\n".encode())
        pending.unlink()
        log.info("%s has joined; its token is in %s", settings.facts.name, saved)
    return replace(settings, token=saved.read_text().strip())


async def _join(link: ServerLink, request: Join) -> None:
    last_error = ""
    while True:
        try:
            await link.call(JOIN_PATH, request, Joined)
        except Unavailable as error:
            if str(error) != last_error:
                last_error = str(error)
                log.warning("cannot join yet: %s", last_error)
            await asyncio.sleep(_PAUSE)
        except Refusal as error:
            raise Refusal(f"the server refused to let {request.host} join: {error}") from None
        else:
            return
