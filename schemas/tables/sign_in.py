"""Sign-ins that are not finished."""

from typing import Any

from sqlmodel import SQLModel

from . import columns as c


class UnusedLink(SQLModel, table=True):
    __tablename__ = "sign_in_links"

    code_hash: str = c.key()
    token_id: str = c.required()
    page: str = c.required()
    expires_at: float = c.real()


class IdentifiedPerson(SQLModel, table=True):
    """The provider has identified them, and they have yet to choose a role or enter a code."""

    __tablename__ = "identified_people"

    ticket_hash: str = c.key()
    person: dict[str, Any] = c.mapping()
    expires_at: float = c.real()
