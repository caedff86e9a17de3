"""Bearer tokens, `twt_ID_SECRET`. Only a hash of the secret is stored."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Collection
from typing import cast

from ...schemas.access import SYSTEM, Caller, Role
from ...schemas.errors import BadInput, NotFound, Unauthenticated
from ...schemas.tables.control import Token
from ..db import Transaction

REVOKED_CHANNEL = "opentwine_revoked"
_JOIN_LIFETIME, _LONGEST_JOIN = 3600.0, 86_400.0
FORM = re.compile(r"twt_([0-9a-f]{12})_([0-9a-f]{48})")
IS_LIVE = "revoked_at IS NULL AND (expires_at IS NULL OR expires_at > %(now)s)"


def hash_secret(secret: str) -> str:
    # A secret has at least 128 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_token(
    tx: Transaction,
    *,
    role: Role,
    name: str | None = None,
    entitlement: str | None = None,
    host: str | None = None,
    lifetime: float | None = None,
    author: str = SYSTEM.name,
) -> str:
    if (role == "host") != (host is not None):
        raise BadInput("a host's token needs a host, and no other role takes one")
    if entitlement and role in ("admin", "host", "join"):
        raise BadInput(f"the role {role} cannot be limited to an entitlement")
    if role == "join" and (lifetime := lifetime or _JOIN_LIFETIME) > _LONGEST_JOIN:
        raise BadInput("a join token lasts a day at most")
    token_id, secret = secrets.token_hex(6), secrets.token_hex(24)
    token = Token(
        id=token_id,
        secret_hash=hash_secret(secret),
        name=name or f"{host or entitlement or role}-{token_id[:4]}",
        role=role,
        entitlement=entitlement,
        host=host,
        expires_at=tx.now + lifetime if lifetime else None,
    )
    tx.insert(Token, [token])
    tx.record(
        "token.created",
        f"made the {role} token {token.name}",
        author=author,
        entitlement=entitlement,
        host=host,
    )
    return f"twt_{token_id}_{secret}"


def revoke_token(tx: Transaction, token_id: str, author: str) -> None:
    token = tx.get(Token, token_id, lock=True)
    if token is None:
        raise NotFound(f"there is no token with the id {token_id}")
    if token.revoked_at is None:
        token.revoked_at = tx.now
        tx.update(Token, [token])
        tx.notify(REVOKED_CHANNEL, [token_id])
        tx.record("token.revoked", f"revoked the token {token.name}", author=author)


def revoke_older(tx: Transaction, host: str, token_id: str) -> None:
    """A new agent has taken the host's name with this token, so its earlier tokens must end."""
    for older in tx.values(
        "SELECT id FROM tokens WHERE host = %(host)s AND revoked_at IS NULL "
        "AND created_at < (SELECT created_at FROM tokens WHERE id = %(id)s) ORDER BY id",
        host=host,
        id=token_id,
    ):
        revoke_token(tx, older, host)


def authenticate(tx: Transaction, bearer: str, *, joining: bool = False) -> Caller:
    match = FORM.fullmatch(bearer.strip())
    return _verify(tx, match, tx.get(Token, match[1]) if match else None, joining=joining)


def authenticate_all(
    tx: Transaction, bearers: Collection[str]
) -> dict[str, tuple[Caller, float | None] | Unauthenticated]:
    """For each token, its caller and the seconds until it expires, or why it is refused."""
    matches = {bearer: FORM.fullmatch(bearer.strip()) for bearer in bearers}
    ids = [match[1] for match in matches.values() if match]
    rows = {row.id: row for row in tx.rows("SELECT * FROM tokens WHERE id = ANY(%(ids)s)", ids=ids)}
    found: dict[str, tuple[Caller, float | None] | Unauthenticated] = {}
    for bearer, match in matches.items():
        token = rows.get(match[1]) if match else None
        try:
            caller = _verify(tx, match, token, joining=False)
        except Unauthenticated as refusal:
            found[bearer] = refusal
        else:
            found[bearer] = caller, token and token.expires_at and token.expires_at - tx.now
    return found


def _verify(
    tx: Transaction, match: re.Match[str] | None, token: Token | None, *, joining: bool
) -> Caller:
    if not match or not token or not hmac.compare_digest(token.secret_hash, hash_secret(match[2])):
        raise Unauthenticated("the token is not known here")
    if (token.role == "join") != joining:
        wrong = "this is not a join token" if joining else "a join token only lets a host join"
        raise Unauthenticated(f"{wrong}: `tw agent --join-token`")
    return _caller(tx, token)


def caller_by_id(tx: Transaction, token_id: str | None) -> Caller:
    """Looks up the token id that the gateway stamped. Only the control plane has no id."""
    if not token_id:
        return SYSTEM
    token = tx.get(Token, token_id)
    if token is None:
        raise Unauthenticated("the token is not known here")
    return _caller(tx, token)


def _caller(tx: Transaction, token: Token) -> Caller:
    again = ": sign in again" + " with `tw login`" * bool(token.secret_hash)
    remedy = again if token.subject else ""
    if token.revoked_at is not None:
        raise Unauthenticated(f"the token has been revoked{remedy}")
    if token.expires_at is not None and token.expires_at <= tx.now:
        raise Unauthenticated(f"the token has expired{remedy}")
    return Caller(token.id, token.name, cast(Role, token.role), token.entitlement, token.host)
