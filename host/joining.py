"""Finding the host's token: given, kept from an earlier join, or made by joining now."""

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
    kept = settings.folder / TOKEN_FILE
    if not kept.exists():
        draft = kept.with_suffix(".pending")
        if not draft.exists():
            write_atomically(draft, f"twt_{secrets.token_hex(6)}_{secrets.token_hex(24)}".encode())
        token = draft.read_text().strip()
        link = ServerLink(http, settings.urls, settings.join_token)
        await _join(link, Join(host=settings.facts.name, token=token))
        write_atomically(kept, f"{token}\n".encode())
        draft.unlink()
        log.info("%s has joined; its token is in %s", settings.facts.name, kept)
    return replace(settings, token=kept.read_text().strip())


async def _join(link: ServerLink, request: Join) -> None:
    complaint = ""
    while True:
        try:
            await link.call(JOIN_PATH, request, Joined)
        except Unavailable as error:
            if str(error) != complaint:
                complaint = str(error)
                log.warning("cannot join yet: %s", complaint)
            await asyncio.sleep(_PAUSE)
        except Refusal as error:
            raise Refusal(f"the server refused to let {request.host} join: {error}") from None
        else:
            return
