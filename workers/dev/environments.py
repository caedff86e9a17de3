"""The variables that each of a dev stack's processes starts with."""

import os

from pydantic import ValidationError

from ...schemas.errors import BadInput
from ...schemas.settings import Settings
from .tools import search_path

_DEV_DEFAULTS = {
    "TW_HEARTBEAT_INTERVAL": "1s",
    "TW_SUSPECT_AFTER": "5s",
    "TW_LOST_AFTER": "10s",
    "TW_KEEP_PROFILE_FOR": "3s",
    "TW_OWNERS_TURN": "10s",
    "TW_AUTOSCALE_INTERVAL": "2s",
    "TW_AUTOSCALE_WARM_UP": "3s",
    "TW_REBALANCE_INTERVAL": "1h",
}
# A shell that is set up for another installation must not point the stack's parts at it.
_NOT_INHERITED = ("TW_URL", "TW_TOKEN", "TW_TEMPORAL_", "TW_TLS_", "TW_AGENT_", "TW_SHARD")


def plain_environment() -> dict[str, str]:
    """The caller's, without our own variables. Hosts start from this."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("TW_")}
    unproxied = ",".join(filter(None, ["127.0.0.1", env.get("no_proxy") or env.get("NO_PROXY")]))
    return env | {
        "PATH": search_path(),
        "PYTHONUNBUFFERED": "1",
        "NO_PROXY": unproxied,
        "no_proxy": unproxied,
    }


def control_plane_environment() -> dict[str, str]:
    """For servers and schedulers: the caller's settings over the dev defaults."""
    try:
        Settings(database_url="")
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        raise BadInput(f"TW_{str(first['loc'][0]).upper()}: {cause}") from None
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TW_") and value and not name.startswith(_NOT_INHERITED)
    }
    return plain_environment() | _DEV_DEFAULTS | inherited
