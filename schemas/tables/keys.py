"""What a change of `TW_SECRET_KEY` needs to know. Keys appear only as fingerprints."""

from sqlmodel import SQLModel

from . import columns as c


class RetiredKey(SQLModel, table=True):
    """Nothing more is encrypted or signed with it."""

    __tablename__ = "retired_keys"

    fingerprint: str = c.key()


class KeyHolder(SQLModel, table=True):
    """A running server or scheduler, and its `TW_SECRET_KEY`."""

    __tablename__ = "key_holders"

    id: str = c.key()
    name: str = c.required()
    fingerprint: str = c.required()
    seen_at: float = c.real()
