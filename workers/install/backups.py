"""Dumps of the region's databases. `opentwine-backup.service` runs this module every night."""

import os
import shutil
import time
from pathlib import Path

from psycopg.conninfo import make_conninfo

from ...schemas.errors import Unavailable
from ...schemas.settings import DatabaseSettings
from ...store.db.address import connection_parameters
from ..process import as_program
from ..settings import read_settings
from .layout import Layout
from .steps import SERVICE_PATH, run

KEEP_DAYS = 14


def urls_of(settings: DatabaseSettings) -> dict[str, str]:
    """Each database, by the name of its folder. No shard's name has an underscore."""
    shards = {f"shard_{name}": url for name, url in settings.shard_databases.items()}
    return {"region": settings.database_url, **shards}


def system_pg_dump() -> Path | None:
    found = shutil.which("pg_dump", path=SERVICE_PATH)
    return Path(found) if found else None


def find_pg_dump(layout: Layout, url: str) -> Path:
    """It must be no older than the server, so the system's is preferred for one's own database."""
    fetched = (layout.tools / "bin/postgres").resolve().with_name("pg_dump")
    return fetched if url == layout.database_url() else system_pg_dump() or fetched


def dumps_in(folder: Path) -> list[Path]:
    """The oldest comes first."""
    return sorted(folder.glob("????-??-??T??????Z.dump"))


def dump(program: Path, url: str, folder: Path) -> Path:
    """Old dumps are deleted only once a new one is whole."""
    folder.mkdir(0o700, exist_ok=True)
    file = folder / time.strftime("%Y-%m-%dT%H%M%SZ.dump", time.gmtime())
    partial = folder / "partial"
    # The password goes in the environment, because every user can read a command line.
    address = connection_parameters(url)
    password = {"PGPASSWORD": str(address.pop("password"))} if "password" in address else {}
    options = ["--format=custom", "--no-password", f"--dbname={make_conninfo('', **address)}"]
    try:
        run(program, *options, f"--file={partial}", env=os.environ | password, umask=0o077)
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)
    for old in dumps_in(folder):
        if old.stat().st_mtime < time.time() - KEEP_DAYS * 86_400:
            old.unlink()
    return file


def main() -> None:
    layout, failures = Layout(), []
    for name, url in urls_of(read_settings()).items():
        try:
            print("wrote", dump(find_pg_dump(layout, url), url, layout.backups / name), flush=True)
        except Unavailable as error:
            failures.append(f"{name}: {error}")
    if failures:
        raise Unavailable("not backed up: " + "; ".join(failures))


if __name__ == "__main__":
    as_program(main)
