"""Works out what `control.env` should hold: what it has, what was asked for, and the defaults."""

import difflib
import secrets
from collections.abc import Mapping
from pathlib import Path

from ...schemas.errors import BadInput
from ...schemas.settings import Settings
from ...schemas.units import check_name
from ...store.db.address import connection_parameters
from ..settings import read_settings
from . import env_files, temporal
from .layout import EMBEDDED_TEMPORAL, Layout

# The processes read these too, but not through `Settings`.
_OTHER_NAMES = ("TW_SHARD", "TW_LOG_FORMAT", "TW_LOG_LEVEL", "TW_DEBUG", "TW_CA_FILE")
# The word that asks for the embedded PostgreSQL or Temporal.
EMBEDDED = "embedded"


def wanted(layout: Layout, changes: Mapping[str, str], *, first: bool) -> dict[str, str]:
    """After the first installation, a setting that is left out keeps its built-in default."""
    if problems := misspelled({name: value for name, value in changes.items() if value}):
        raise BadInput("; ".join(problems))
    for name in ("TW_SECRET_KEY", "TW_DATABASE_URL"):
        if changes.get(name) == "":
            raise BadInput(f"{name} cannot be removed: give it a value")
    before = env_files.values_in(layout.control_env)
    embedded = temporal.client_settings(layout.temporal_tls)
    server = changes.get("TW_TEMPORAL_SERVER")
    if server and server != EMBEDDED_TEMPORAL == before.get("TW_TEMPORAL_SERVER"):
        before = {name: value for name, value in before.items() if "TW_TEMPORAL_TLS" not in name}
    values = env_files.with_changes(before, changes)

    key = before.get("TW_SECRET_KEY")
    if key and key not in (values["TW_SECRET_KEY"], values.get("TW_OLD_SECRET_KEY")):
        raise BadInput(
            "a new TW_SECRET_KEY could not read the stored secrets: also set TW_OLD_SECRET_KEY to "
            "the present one, and then run `tw secret rekey`"
        )
    if values.setdefault("TW_DATABASE_URL", EMBEDDED) == EMBEDDED:
        values["TW_DATABASE_URL"] = layout.database_url()
    values.setdefault("TW_SECRET_KEY", secrets.token_hex(32))
    if first:
        values.setdefault("TW_TEMPORAL_SERVER", EMBEDDED)
        values.setdefault("TW_TEMPORAL_NAMESPACE", temporal.NAMESPACE)
        values.setdefault("TW_LISTEN", "0.0.0.0:7700")
        values.setdefault("TW_GATEWAY_LISTEN", "0.0.0.0:7701")
        if not values.keys() & {"TW_TLS_CERT", "TW_TLS_KEY", "TW_ALLOW_PLAINTEXT"}:
            values["TW_TLS_CERT"] = str(layout.tls / "server.crt")
            values["TW_TLS_KEY"] = str(layout.tls / "server.key")
    if values.get("TW_TEMPORAL_SERVER") in (EMBEDDED, EMBEDDED_TEMPORAL):
        foreign = ("TW_TEMPORAL_API_KEY", "TW_TEMPORAL_TLS_SERVER_NAME")
        values = env_files.with_changes(values, embedded | dict.fromkeys(foreign, ""))
    return values


def parse(values: Mapping[str, str]) -> Settings:
    with env_files.as_environment(values):
        settings = read_settings()
    if not settings.database_url.startswith(
        ("postgresql://", "postgres://", "postgresql+psycopg:")
    ):
        raise BadInput("the database's URL must look like postgresql://USER@HOST/NAME")
    for url in (settings.database_url, *settings.shard_databases.values()):
        connection_parameters(url)
    for name in ("TW_TEMPORAL_SERVER", "TW_LISTEN", "TW_GATEWAY_LISTEN"):
        address = getattr(settings, name[3:].lower())
        _, colon, port = address.rpartition(":")
        if "/" in address or not (colon and port.isdecimal() and 0 < int(port) < 2**16):
            raise BadInput(f"{name} must look like HOST:PORT, not {address}")
    try:
        check_name(values.get("TW_SHARD", "shard-1"))
    except ValueError as error:
        raise BadInput(f"TW_SHARD: {error}") from None
    return settings


def misspelled(values: Mapping[str, str]) -> list[str]:
    known = [*(f"TW_{name.upper()}" for name in Settings.model_fields), *_OTHER_NAMES]
    return [
        f"{name} is not a setting of the control plane"
        + "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(name, known, 1))
        for name in values
        if name.startswith("TW_") and name not in known
    ]


def files_named(settings: Settings) -> dict[str, Path]:
    return {f"TW_{name.upper()}": value for name, value in settings if isinstance(value, Path)}
