"""Brings a database to this release's schema, with Alembic."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from ...schemas.errors import Conflict
from .database import Database

_MIGRATION_LOCK = 7_700_001
# Alembic keeps the connection that it migrates in a global.
_ALEMBIC = threading.Lock()


def _config() -> Config:
    config = Config()
    folder = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


def _is_current(database: Database) -> bool:
    scripts = ScriptDirectory.from_config(_config())
    with database.transaction() as tx:
        found = MigrationContext.configure(tx.connection).get_current_revision()
    if found and found not in {script.revision for script in scripts.walk_revisions()}:
        raise Conflict(f"the database (schema {found}) was written by a newer OpenTwine")
    return found == scripts.get_current_head()


def upgrade(url: str) -> None:
    """Safe to run from several processes at once."""
    database = Database(url, connections=1)
    try:
        if not _is_current(database):
            with _ALEMBIC, database.transaction() as tx:
                tx.execute("SELECT pg_advisory_xact_lock(%(lock)s)", lock=_MIGRATION_LOCK)
                config = _config()
                config.attributes["connection"] = tx.connection
                command.upgrade(config, "head")
    finally:
        database.close()


def require_current(database: Database) -> None:
    if not _is_current(database):
        raise Conflict("the database's schema is older than this release: run `tw migrate`")
