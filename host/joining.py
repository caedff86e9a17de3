"""Finds the host's token in the settings or the agent's folder, or gets one by joining."""

import asyncio
import logging
import secrets
from dataclasses import replace

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import JOIN_PATH, Join, Joined
from .folder import TOKEN_FILE, AgentFolder
from .link import HttpClient, ServerLink
from .settings import AgentSettings

log = logging.getLogger("opentwine.agent")

_PAUSE = 1.0


async def with_token(
    settings: AgentSettings, folder: AgentFolder, http: HttpClient
) -> AgentSettings:
    if settings.token and not settings.join_token:
        return settings
    saved = folder.root / TOKEN_FILE
    if not (token := folder.saved_token()):
        if not settings.join_token:
            raise Refusal(f"{saved} cannot be read: join this host again, with --join-token")
        pending = saved.with_suffix(".pending")
        token = folder.read_private(pending).decode().strip() if pending.exists() else ""
        if not token:
            token = f"twt_{secrets.token_hex(6)}_{secrets.token_hex(24)}"
            folder.write_private(pending, token.encode())
        link = ServerLink(http, settings.urls, settings.join_token)
        await _join(link, Join(host=settings.facts.name, token=token))
        folder.write_private(saved, f"{token}\n".encode())
        pending.unlink()
        log.info("%s has joined; its token is in %s", settings.facts.name, saved)
    return replace(settings, token=token)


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
