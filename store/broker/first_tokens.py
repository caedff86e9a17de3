"""Issues the tokens that no admin creates: the first admin's, and a joining host's."""

import hmac

from ...schemas.errors import BadInput, Conflict
from ...schemas.messages.agent_api import Join
from ...schemas.tables.control import Token
from ...schemas.tables.fleet import Host
from ..db import Transaction
from ..directory import tokens
from . import hosts


def an_admin(tx: Transaction) -> str | None:
    """The name of an admin token that is valid, if there is one."""
    name: str | None = tx.value(
        f"SELECT name FROM tokens WHERE role = 'admin' AND {tokens.IS_LIVE}", now=tx.now
    )
    return name


def bootstrap(tx: Transaction, name: str, author: str, *, again: bool) -> str:
    tx.lock("first admin token")
    admin = an_admin(tx)
    if admin and not again:
        raise Conflict(
            f"there is an admin token already ({admin}). If it is lost, add --again, "
            "and revoke the old one with `tw token revoke`"
        )
    return tokens.create_token(tx, role="admin", name=name, author=author)


def join(tx: Transaction, bearer: str, request: Join) -> None:
    """Registers the token that the agent has generated as its host's token. Safe to repeat."""
    inviter = tokens.authenticate(tx, bearer, joining=True)
    parts = tokens.FORM.fullmatch(request.token)
    if parts is None:
        raise BadInput("the host's new token is malformed")
    token_id, secret_hash = parts[1], tokens.hash_secret(parts[2])
    tx.lock(f"name of host {request.host}")
    if known := tx.get(Token, token_id):
        if known.host == request.host and hmac.compare_digest(known.secret_hash, secret_hash):
            return
        raise Conflict("its new token is in use: delete token.pending in the agent's folder")
    _require_free(tx, request.host)
    tx.insert(
        Token,
        [
            Token(
                id=token_id,
                secret_hash=secret_hash,
                name=request.host,
                role="host",
                host=request.host,
            )
        ],
    )
    tx.record("host.joined", f"{request.host} joined", author=inviter.name, host=request.host)


def _require_free(tx: Transaction, name: str) -> None:
    host = tx.get(Host, name)
    in_use = (
        host and (host.agent_id or host.kind != "real") and not hosts.may_change_agent(tx, host)
    )
    has_token = tx.value(
        f"SELECT true FROM tokens WHERE host = %(name)s AND {tokens.IS_LIVE}", name=name, now=tx.now
    )
    if in_use or has_token:
        raise Conflict(
            f"the name {name} is taken. Choose another with --name. If this machine replaces that "
            f"host, an admin must first run `tw host fence {name}` and revoke its token"
        )
