"""Tokens, without their secrets."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.tokens import TokenView
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..directory.tokens import IS_LIVE

_TOKENS = f"SELECT {', '.join(TokenView.model_fields)} FROM tokens"


def list_tokens(
    tx: Transaction,
    caller: Caller,
    *,
    role: str | None = None,
    ended: bool = False,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[TokenView]:
    """By id. `ended` adds those that were revoked or have expired."""
    caller.require_admin("list tokens")
    where = Where(now=tx.now).given("role = {}", role).given("id > {}", after)
    where.when(not ended, IS_LIVE)
    return select_page(tx, TokenView, _TOKENS, where, "id", limit, lambda token: token.id)


def get_token(tx: Transaction, caller: Caller, token_id: str) -> TokenView:
    if token_id != caller.token_id:
        caller.require_admin("look at other tokens")
    for token in tx.select(TokenView, f"{_TOKENS} WHERE id = %(id)s", id=token_id):
        return token
    raise NotFound(f"there is no token with the id {token_id}")
