"""Sign-in links that have not been used."""

from sqlmodel import SQLModel

from . import columns as c


class UnusedLink(SQLModel, table=True):
    __tablename__ = "sign_in_links"

    code_hash: str = c.key()
    token_id: str = c.required()
    page: str = c.required()
    expires_at: float = c.real()
