"""The PostgreSQL and the Temporal of a dev stack's region, or of one of its shards."""

from pathlib import Path

from ...store.db import migrate
from .claims import Claims
from .postgres import Postgres
from .processes import Processes
from .state import State
from .temporal import Temporal

_DATABASE = "opentwine"


class Stores:
    def __init__(
        self, folder: Path, state: State, processes: Processes, claims: Claims, shard: str = ""
    ) -> None:
        postgres, temporal = (
            f"{kind}-{shard}" if shard else kind for kind in ("postgres", "temporal")
        )
        ports, ui = state.ports, f"{temporal}/ui"
        for name in (postgres, temporal, ui):
            ports[name] = claims.port(ports.get(name))
        self.postgres = Postgres(
            processes, folder / postgres, ports[postgres], state.database_password, name=postgres
        )
        self.temporal = Temporal(processes, folder / temporal, ports[temporal], ports[ui], temporal)
        self.starters = {postgres: self.postgres.start, temporal: self.temporal.start}
        self.database_url = self.postgres.url(_DATABASE)
        self.ui_url = f"http://127.0.0.1:{ports[ui]}"

    def prepare_database(self) -> None:
        self.postgres.start()
        self.postgres.ensure_database(_DATABASE)
        migrate.upgrade(self.database_url)
