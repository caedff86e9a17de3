"""Links that sign one browser in, once, with the rights of the token that asked for them."""

import secrets

from ...schemas.access import Caller
from ...schemas.errors import Unauthenticated
from ...schemas.tables.sign_in import UnusedLink
from ...schemas.views.sign_in import SignInLink
from ..db import Transaction
from . import tokens

LIFETIME = 600.0


def make(tx: Transaction, caller: Caller, page: str) -> SignInLink:
    caller.require_reader()
    tx.execute("DELETE FROM sign_in_links WHERE expires_at < %(now)s", now=tx.now)
    code, expires_at = secrets.token_hex(16), tx.now + LIFETIME
    link = UnusedLink(
        code_hash=tokens.hash_secret(code),
        token_id=caller.token_id,
        page=page,
        expires_at=expires_at,
    )
    tx.insert(UnusedLink, [link])
    tx.record(
        "token.link", "made a sign-in link", author=caller.name, entitlement=caller.entitlement
    )
    return SignInLink.model_validate({"url": f"/sign-in/{code}", "expires_at": expires_at})


def redeem(tx: Transaction, code: str) -> tuple[Caller, str]:
    """Whose link it was, and the page that it leads to."""
    link = tx.row(
        "DELETE FROM sign_in_links WHERE code_hash = %(hash)s AND expires_at > %(now)s "
        "AND token_id != '' RETURNING token_id, page",
        hash=tokens.hash_secret(code),
        now=tx.now,
    )
    if link is None:
        raise Unauthenticated("this link has been used or has expired; `tw ui` makes another")
    return tokens.caller_by_id(tx, link.token_id), link.page
