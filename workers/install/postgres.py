"""The embedded PostgreSQL. It has no TCP port, only a socket in a private folder."""

import shutil
import time
from pathlib import Path

from ...schemas.errors import Conflict
from ...store.db import databases
from ..dev.tools import POSTGRES
from .layout import USER, Layout
from .steps import SERVICE_PATH, read, run

_NAME = "opentwine"


def exists(layout: Layout) -> bool:
    """Raises `Conflict` if this release's PostgreSQL cannot open it."""
    found, major = read(layout.postgres / "data/PG_VERSION"), POSTGRES.version.partition(".")[0]
    if found and found.strip() != major:
        raise Conflict(
            f"{layout.postgres} was made by PostgreSQL {found.strip()}, and this release embeds "
            f"{major}: run `systemctl start opentwine-backup`, stop opentwine-postgres, move that "
            "folder away, and install with --restore"
        )
    return bool(found)


def initialize(layout: Layout) -> None:
    # It is built under another name, so that an interrupted installation does no harm.
    draft = layout.postgres / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    options = ["--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--no-locale"]
    run(
        layout.tools / "bin/initdb",
        *(f"--pgdata={draft}", f"--username={USER}", "--data-checksums", *options),
        env={"PATH": SERVICE_PATH, "TZ": "UTC"},
        user=USER,
        group=USER,
        extra_groups=[],
    )
    draft.rename(layout.postgres / "data")


def create_database(layout: Layout) -> None:
    databases.create(layout.database_url("postgres"), _NAME)


def load_backup(layout: Layout, dump: Path) -> None:
    """Loads it beside the region's database, so that a damaged file harms nothing."""
    server = layout.database_url("postgres")
    databases.drop(server, "restored")
    databases.create(server, "restored")
    program = (layout.tools / "bin/postgres").resolve().with_name("pg_restore")
    options = ["--single-transaction", "--no-owner", "--no-privileges"]
    run(program, *options, f"--dbname={layout.database_url('restored')}", dump)


def switch_to_backup(layout: Layout) -> str:
    aside = time.strftime("replaced_%Y%m%d_%H%M%S", time.gmtime())
    databases.rename(layout.database_url("postgres"), {_NAME: aside, "restored": _NAME})
    return f"the former database is kept as {aside}"
