"""Creates, renames and drops whole databases. `server` is the URL of any other database there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.sql import SQL, Identifier

from ...schemas.errors import Unavailable


@contextmanager
def _connect(server: str) -> Iterator[psycopg.Connection[Any]]:
    try:
        with psycopg.connect(server, autocommit=True, connect_timeout=5) as connection:
            yield connection
    except psycopg.OperationalError as error:
        raise Unavailable(f"PostgreSQL: {str(error).splitlines()[0]}") from None


def create(server: str, name: str) -> None:
    """Leaves an existing one alone."""
    with _connect(server) as connection:
        if not connection.execute("SELECT FROM pg_database WHERE datname = %s", [name]).rowcount:
            connection.execute(SQL("CREATE DATABASE {}").format(Identifier(name)))


def drop(server: str, name: str) -> None:
    with _connect(server) as connection:
        connection.execute(SQL("DROP DATABASE IF EXISTS {}").format(Identifier(name)))


def rename(server: str, names: Mapping[str, str]) -> None:
    """Renames all of them, in order, or none."""
    with _connect(server) as connection, connection.transaction():
        for old, new in names.items():
            statement = SQL("ALTER DATABASE {} RENAME TO {}")
            connection.execute(statement.format(Identifier(old), Identifier(new)))
