"""Column shorthands. Defaults are set in the database too, since bulk SQL bypasses the models.

Every time is seconds since the epoch by PostgreSQL's clock, the one clock that all processes share.
"""

import json
from typing import Any

from sqlalchemy import BigInteger, Column, Double, Identity, Text, text
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlmodel import Field

NOW = "extract(epoch FROM clock_timestamp())"


def _with_default(value: Any, sql: str, column_type: Any = None, **options: Any) -> Any:
    if column_type is not None:
        options["sa_type"] = column_type
    return Field(default=value, sa_column_kwargs={"server_default": text(sql)}, **options)


def words(default: str = "", **options: Any) -> Any:
    return _with_default(default, f"'{default}'", Text, **options)


def flag(default: bool = False) -> Any:
    return _with_default(default, str(default).lower())


def number(default: int = 0, **options: Any) -> Any:
    return _with_default(default, str(default), BigInteger, **options)


def real(default: float = 0) -> Any:
    return _with_default(default, str(default), Double)


def time_of_insert() -> Any:
    return _with_default(None, NOW, Double, nullable=False)


def random_text() -> Any:
    return _with_default(None, "gen_random_uuid()::text", Text, nullable=False)


def required(column_type: Any = Text, **options: Any) -> Any:
    return Field(sa_type=column_type, **options)


def optional(column_type: Any = Text, **options: Any) -> Any:
    return Field(default=None, sa_type=column_type, **options)


def key(column_type: Any = Text) -> Any:
    return required(column_type, primary_key=True, sa_column_kwargs={"autoincrement": False})


def serial_key() -> Any:
    return Field(default=None, sa_column=Column(BigInteger, Identity(), primary_key=True))


def mapping() -> Any:
    default = text(f"'{json.dumps({})}'")
    return Field(
        default_factory=dict, sa_column=Column(JSONB, nullable=False, server_default=default)
    )


def optional_mapping() -> Any:
    return Field(default=None, sa_column=Column(JSONB(none_as_null=True)))


def array(item_type: Any = Text) -> Any:
    column: Column[Any] = Column(ARRAY(item_type), nullable=False, server_default=text("'{}'"))
    return Field(default_factory=list, sa_column=column)
