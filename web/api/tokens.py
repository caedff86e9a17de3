"""Tokens."""

from typing import Annotated

from fastapi import APIRouter, Query

from ...schemas.access import Caller, Role
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.tokens import CreateToken, NewToken, TokenView
from ...store.db import Transaction
from ...store.directory import tokens
from ...store.views import tokens as views
from .common import PAGED, AfterName, Limit, SessionDep

router = APIRouter(tags=["tokens"])


@router.get("/whoami")
async def whoami(session: SessionDep) -> TokenView:
    return await session.read(views.get_token, session.caller.token_id)


@router.get("/tokens", responses=PAGED)
async def list_tokens(
    session: SessionDep,
    role: Role | None = None,
    ended: Annotated[bool, Query(description="Add revoked and expired ones.")] = False,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[TokenView]:
    return await session.page(views.list_tokens, role=role, ended=ended, after=after, limit=limit)


@router.post("/tokens")
async def create_token(session: SessionDep, body: CreateToken) -> NewToken:
    """The reply has the only copy of the token."""
    session.caller.require_admin("create tokens")
    return await session.change(_create, body)


@router.delete("/tokens/{token_id}")
async def revoke_token(session: SessionDep, token_id: str) -> TokenView:
    """For admins. A person may also revoke the token that they signed in with."""
    is_own = token_id == session.caller.token_id
    if not (is_own and (await session.read(views.get_token, token_id)).subject):
        session.caller.require_admin("revoke tokens")
    await session.services.run(tokens.revoke_token, token_id, session.caller.name)
    return await session.read(views.get_token, token_id)


def _create(tx: Transaction, caller: Caller, body: CreateToken) -> NewToken:
    token = tokens.create_token(
        tx,
        role=body.role,
        name=body.name,
        entitlement=body.entitlement,
        host=body.host,
        lifetime=body.expires_in,
        author=caller.name,
    )
    return NewToken(**dict(views.get_token(tx, caller, token.split("_")[1])), token=token)
