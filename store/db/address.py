"""Turns a database's URL into libpq's connection parameters."""

import re
from typing import Any

import psycopg
import sqlalchemy
import sqlalchemy.exc
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from ...schemas.errors import BadInput

_URL = re.compile(r"([\w+]+://(?:[^:/]*(?::[^@]*)?@)?)([^/?]*)(.*)", re.DOTALL)
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
    # Of several hosts, this finds the primary. A single host is refused while it is a standby.
    "target_session_attrs": "read-write",
}
_MALFORMED = "the database's URL must look like postgresql://USER@HOST/NAME"


def connection_parameters(url: str) -> dict[str, Any]:
    """libpq reads the hosts, since there may be several, and SQLAlchemy reads the rest.

    Unlike libpq, SQLAlchemy accepts a password with an unescaped `/` or `%`.
    """
    parts = _URL.fullmatch(url)
    if parts is None:
        raise BadInput(_MALFORMED)
    try:
        hosts = conninfo_to_dict(f"postgresql://{parts[2]}")
        rest = sqlalchemy.make_url(parts[1] + parts[3])
        given = PGDialect_psycopg().create_connect_args(rest)[1]  # type: ignore[no-untyped-call]
    except (psycopg.ProgrammingError, sqlalchemy.exc.ArgumentError, ValueError):
        # The error's own text could show the password.
        raise BadInput(_MALFORMED) from None
    if isinstance(options := given.get("options"), tuple):
        given["options"] = " ".join(options)
    parameters = {**_DEFAULTS, **hosts, **given}
    if not re.fullmatch("[0-9,]*", str(parameters.get("port", ""))):
        raise BadInput(_MALFORMED)
    try:
        make_conninfo(**parameters)
    except psycopg.ProgrammingError as error:
        raise BadInput(f"the database's URL has an {str(error).strip()}") from None
    return parameters
