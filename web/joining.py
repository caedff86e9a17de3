"""The one route that takes a join token."""

from typing import Annotated

from fastapi import APIRouter, Header

from ..schemas.messages.agent_api import JOIN_PATH, Join, Joined
from ..store.broker import first_tokens
from .context import ServicesDep

router = APIRouter(include_in_schema=False)


@router.post(JOIN_PATH)
async def join(
    services: ServicesDep, body: Join, authorization: Annotated[str, Header()] = ""
) -> Joined:
    await services.run(first_tokens.join, authorization.partition(" ")[2], body)
    return Joined(host=body.host)
