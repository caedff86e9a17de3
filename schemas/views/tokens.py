"""Tokens."""

from datetime import datetime

from pydantic import Field

from ..access import Role
from ..base import Message, Spec
from ..units import Name, Text, Timeout


class CreateToken(Spec):
    role: Role
    name: Text | None = Field(
        default=None,
        pattern=r"^[^\x00-\x1f\x7f]{1,100}$",
        description="Shown as the author of changes.",
    )
    entitlement: Name | None = None
    host: Name | None = None
    expires_in: Timeout | None = None


class TokenView(Message):
    id: str
    name: str
    role: str
    entitlement: str | None
    host: str | None
    # The identity provider's id of the person, if the token came from signing in.
    subject: str | None = None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class NewToken(TokenView):
    # Shown only this once.
    token: str
