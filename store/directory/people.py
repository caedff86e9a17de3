"""Turns a person whom the provider has identified into a token with their name, which expires."""

import secrets

from ...schemas.access import Caller
from ...schemas.errors import Conflict, Unauthenticated
from ...schemas.people import Grant, Person
from ...schemas.tables.control import Token
from ...schemas.tables.sign_in import IdentifiedPerson
from ..db import Transaction
from . import tokens

# How long a person has for each half of signing in: at the provider, and then here.
TIME_TO_SIGN_IN = 600


def remember(tx: Transaction, person: Person) -> str:
    """Returns a ticket with which their browser can finish signing in, once, on any server."""
    tx.execute("DELETE FROM identified_people WHERE expires_at < %(now)s", now=tx.now)
    ticket = secrets.token_hex(24)
    row = IdentifiedPerson(
        ticket_hash=tokens.hash_secret(ticket),
        person=person.model_dump(),
        expires_at=tx.now + TIME_TO_SIGN_IN,
    )
    tx.insert(IdentifiedPerson, [row])
    return ticket


def recall(tx: Transaction, ticket: str) -> Person:
    row = tx.get(IdentifiedPerson, tokens.hash_secret(ticket), lock=True)
    if row is None or row.expires_at <= tx.now:
        raise Unauthenticated("this sign-in is over or has expired: start again")
    return Person.model_validate(row.person)


def sign_in(
    tx: Transaction, ticket: str, grant: Grant, lifetime: float, terminal: str | None
) -> str:
    """Returns the new token's id.

    `terminal` is the hash of the secret that `tw login` has made. A browser's token has no secret.
    """
    person = recall(tx, ticket)
    person.require(grant)
    tx.delete(IdentifiedPerson, [{"ticket_hash": tokens.hash_secret(ticket)}])
    token = Token(
        id=terminal[:12] if terminal else secrets.token_hex(6),
        secret_hash=terminal or "",
        name=person.name,
        subject=person.subject,
        role=grant.role,
        entitlement=grant.entitlement,
        expires_at=tx.now + lifetime,
    )
    if not tx.insert(Token, [token], "ON CONFLICT DO NOTHING RETURNING id"):
        raise Conflict("this link has been used: run `tw login` again")
    where = "a terminal" if terminal else "a browser"
    tx.record(
        "person.signed_in",
        f"signed {where} in as {grant}, with the token {token.id} (subject {person.subject})",
        author=person.name,
        entitlement=grant.entitlement,
    )
    return token.id


def end_session(tx: Transaction, caller: Caller) -> None:
    """Revokes the token only if it was made for a browser, and so has no other use."""
    token = tx.get(Token, caller.token_id)
    if token and not token.secret_hash:
        tokens.revoke_token(tx, token.id, caller.name)
