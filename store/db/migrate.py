"""Brings a database to this release's schema, with Alembic."""

import logging
import threading
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Literal

import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from ...schemas.errors import Conflict, Unavailable
from .database import Database, title_of
from .transaction import REGION

log = logging.getLogger(__name__)

_MIGRATION_LOCK = 7_700_001
# Alembic keeps the connection that it migrates in a global.
_ALEMBIC = threading.Lock()


def _config() -> Config:
    config = Config()
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


@cache
def _revisions() -> list[str]:
    """The newest comes first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def _is_current(connection: sqlalchemy.Connection, store: str) -> bool:
    found = MigrationContext.configure(connection).get_current_revision()
    if found and found not in _revisions():
        raise Conflict(f"{title_of(store)} (schema {found}) was written by a newer OpenTwine")
    return found == _revisions()[0]


def _require_current(connection: sqlalchemy.Connection, store: str) -> None:
    if not _is_current(connection, store):
        raise Conflict(f"{title_of(store)} has a schema older than this release: run `tw migrate`")


def upgrade(url: str, store: str = REGION) -> None:
    """Safe to run from several processes at once."""
    with (
        closing(Database(url, connections=1, store=store)) as database,
        database.transaction() as tx,
    ):
        tx.execute("SELECT pg_advisory_xact_lock(%(lock)s)", lock=_MIGRATION_LOCK)
        if not _is_current(tx.connection, store):
            config = _config()
            config.attributes["connection"] = tx.connection
            with _ALEMBIC:
                command.upgrade(config, "head")


def schema_of(database: Database) -> Literal["empty", "old", "current"]:
    """Raises `Conflict` if it is a newer release's."""
    with database.transaction() as tx:
        if _is_current(tx.connection, database.store):
            return "current"
        return (
            "old" if MigrationContext.configure(tx.connection).get_current_revision() else "empty"
        )


def require_current(database: Database) -> None:
    with database.transaction() as tx:
        _require_current(tx.connection, database.store)


def check_when_reached(database: Database) -> None:
    """For a shard's database, which may be down now. With the wrong schema it counts as down."""
    passed, complaint = False, ""

    def check(connection: sqlalchemy.Connection) -> None:
        nonlocal passed, complaint
        if passed:
            return
        try:
            _require_current(connection, database.store)
        except Conflict as error:
            connection.close()
            if complaint != str(error):
                log.error("%s", error)
            complaint = str(error)
            raise Unavailable(complaint) from None
        connection.rollback()
        passed = True

    sqlalchemy.event.listen(database.engine, "engine_connect", check)
